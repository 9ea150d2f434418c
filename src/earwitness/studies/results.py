"""Hold the results of a duration or noise study, and present them as text, CSV and an HTML report."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import numpy as np
import polars as pl

from earwitness.data.destinations import prepare_folder
from earwitness.data.file_kinds import REPORT, STUDY_RESULTS, STUDY_TABLES
from earwitness.evaluation import page, plots
from earwitness.evaluation.metrics import Costs
from earwitness.evaluation.resampling import interval
from earwitness.evaluation.text import text_table
from earwitness.runtime.arrays import Floats
from earwitness.runtime.files import PathLike, atomic_write
from earwitness.studies.conditions import Conditions
from earwitness.studies.systems import TABLES, StudiedSystem

_GROUPS = {"pooled": "All speakers", "f": "Female speakers", "m": "Male speakers"}
_AVERAGE = "average"
_VALUE_AND_INTERVAL = ("", "_low", "_high")  # suffixes of a metric's columns

FILES = {"tables.txt": STUDY_TABLES, "results.csv": STUDY_RESULTS, "report.html": REPORT}


@dataclass(frozen=True, eq=False)
class Study:
    """A study holds the results of `study_duration` or `study_noise`. Printing it gives its tables.

    Attributes:
        title: The title of the study.
        axis: The name of the quantity that varies between conditions.
        costs: The prior and costs behind minDCF.
        resamples: The number of bootstrap draws behind the intervals.
        table: A Polars data frame with a row for each `group`, `condition` and `system`. The metrics are `eer`
            (a fraction) and `min_dcf`. Each has a 95% interval, in columns that end in `_low` and `_high`. Columns
            that end in `_change_low` and `_change_high` give the interval of the paired change from the row's
            `reference` system.
    """

    title: str
    axis: str
    costs: Costs
    resamples: int
    table: pl.DataFrame

    @classmethod
    def of(
        cls,
        conditions: Conditions,
        systems: list[StudiedSystem],
        sizes: Mapping[str, tuple[int, ...]],
        figures: Floats,
        costs: Costs,
    ) -> Self:
        """Tabulate measured metrics, adding their intervals and their average over the conditions.

        Args:
            conditions: The conditions that were tested.
            systems: The systems that were compared.
            sizes: The numbers of target and non-target trials in each group.
            figures: EER and minDCF, of shape (1 + draws, groups, conditions, systems, 2). The first entry is for
                the actual trials, and the others are for the bootstrap draws.
            costs: The prior and costs behind minDCF.

        Returns:
            The study.
        """
        figures = np.concatenate([figures, figures.mean(axis=2, keepdims=True)], axis=2)
        changes = figures - figures[:, :, :, [systems.index(system.reference) for system in systems]]
        rows = product(sizes, [*conditions.labels, _AVERAGE], systems)
        table = pl.DataFrame(
            [
                (group, *sizes[group], label, _full_name(system), _full_name(system.reference))
                for group, label, system in rows
            ],
            ["group", "targets", "nontargets", "condition", "system", "reference"],
            orient="row",
        )
        bounds, change_bounds = (
            np.stack([interval(values[1:, at]) for at in range(len(sizes))], axis=1) for values in (figures, changes)
        )
        suffixes = (*_VALUE_AND_INTERVAL, "_change_low", "_change_high")
        named = {
            metric + suffix: values[..., at].ravel()
            for at, metric in enumerate(("eer", "min_dcf"))
            for suffix, values in zip(suffixes, (figures[0], *bounds, *change_bounds), strict=True)
        }
        return cls(conditions.title, conditions.axis, costs, len(figures) - 1, table.hstack(pl.DataFrame(named)))

    def __str__(self) -> str:
        parts = [self.title, self._legend]
        for group, heading in self._groups():
            parts.append(f"{heading}\n{'=' * len(heading)}")
            parts += [
                f"{caption}\n{text_table(self._cells(group, metric, systems))}"
                for caption, metric, systems in self._tables()
            ]
        return "\n\n".join(parts)

    def save(self, folder: PathLike, *, force: bool = False) -> None:
        """Write `tables.txt`, `results.csv` and `report.html`.

        Args:
            folder: The folder to write them in. It is created if necessary.
            force: Whether to replace files of those names that no study wrote.

        Raises:
            EarwitnessError: If a file cannot be written, or is of another kind.
        """
        text, results, report = prepare_folder(folder, FILES, force=force)
        with atomic_write(text) as file:
            file.write(f"{self}\n".encode())
        with atomic_write(results) as file:
            self.table.write_csv(file, float_precision=6)
        page.write_page(report, self.title, self._page())

    def _page(self) -> Iterator[str]:
        """Yield the report's HTML fragments: a table and a plot for each group, set of systems and metric."""
        yield page.paragraph(self._legend)
        for group, heading in self._groups():
            yield page.heading(heading)
            for caption, metric, systems in self._tables():
                yield page.heading(caption, 3)
                yield page.table(self._cells(group, metric, systems))
                rows, scale = self._rows(group), 100 if metric == "eer" else 1
                labels = [label for label in rows if label != _AVERAGE]
                columns, lines = [metric + suffix for suffix in _VALUE_AND_INTERVAL], {}
                for name in map(_full_name, systems):
                    lines[name] = scale * np.array([[rows[label][name][key] for label in labels] for key in columns])
                yield page.image(plots.trends(lines, labels, self.axis, caption.partition(":")[0]), caption)

    @property
    def _legend(self) -> str:
        return (
            f"Under each figure is its 95% interval, from {self.resamples:,} draws of the speakers.\n"
            "On the same draws, < marks a system as clearly better than its reference and > as clearly worse.\n"
            "The reference is RS for RS with uncertainty, and PLDA for all else."
        )

    def _groups(self) -> Iterator[tuple[str, str]]:
        """Yield each group's name and heading."""
        sizes = self.table.select("group", "targets", "nontargets").unique(maintain_order=True)
        for group, targets, others in sizes.rows():
            yield group, f"{_GROUPS[group]}: {targets:,} targets, {others:,} non-targets"

    def _tables(self) -> Iterator[tuple[str, str, list[StudiedSystem]]]:
        """Yield each table's caption, metric and systems."""
        metrics = {"eer": "EER (%)", "min_dcf": f"minDCF (p = {self.costs.prior:g})"}
        present = set(self.table["system"])
        for (name, systems), (metric, label) in product(TABLES.items(), metrics.items()):
            yield f"{label}: {name}", metric, [system for system in systems if _full_name(system) in present]

    def _rows(self, group: str) -> dict[str, dict[str, dict[str, Any]]]:
        """Return a group's rows, indexed by condition and then by system."""
        rows: dict[str, dict[str, dict[str, Any]]] = {}
        for row in self.table.filter(group=group).iter_rows(named=True):
            rows.setdefault(row["condition"], {})[row["system"]] = row
        return rows

    def _cells(self, group: str, metric: str, systems: list[StudiedSystem]) -> list[list[str]]:
        """Format one table, with each value above its interval and marked if it clearly differs from its reference."""

        def cell(row: Mapping[str, Any]) -> str:
            value, low, high = (
                f"{100 * row[metric + end]:.1f}" if metric == "eer" else f"{row[metric + end]:.2f}"
                for end in _VALUE_AND_INTERVAL
            )
            mark = "< " if row[f"{metric}_change_high"] < 0 else "> " if row[f"{metric}_change_low"] > 0 else ""
            return f"{mark}{value}\n{low}-{high}"

        body = (
            [label, *(cell(row[_full_name(system)]) for system in systems)] for label, row in self._rows(group).items()
        )
        return [[self.axis, *(system.name for system in systems)], *body]


def _full_name(contender: StudiedSystem) -> str:
    return contender.name.replace("\n", " ")
