"""A study's figures, as a table, text, CSV and an HTML report."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from earwitness.evaluation import page, plots
from earwitness.evaluation.metrics import Costs
from earwitness.evaluation.resampling import interval
from earwitness.evaluation.text import text_table
from earwitness.runtime.arrays import Floats
from earwitness.runtime.files import PathLike, atomic_write
from earwitness.studies.conditions import Conditions
from earwitness.studies.systems import TABLES, Contender

_GROUPS = {"pooled": "All speakers", "f": "Female speakers", "m": "Male speakers"}
_AVERAGE = "average"


@dataclass(frozen=True, eq=False)
class Study:
    """``table`` has a row for each group, condition and system.

    Its columns ``eer`` (a fraction) and ``min_dcf`` each have a 95% interval, ``_low`` and ``_high``, and one
    for the paired change from the row's ``reference`` system, ``_change_low`` and ``_change_high``.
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
        systems: list[Contender],
        sizes: Mapping[str, tuple[int, ...]],
        figures: Floats,
        costs: Costs,
    ) -> Self:
        """``figures`` is (1 + draws, groups, conditions, systems, 2), with the trials as they are first."""
        figures = np.concatenate([figures, figures.mean(axis=2, keepdims=True)], axis=2)
        changes = figures - figures[:, :, :, [systems.index(each.reference) for each in systems]]
        rows = product(sizes, [*conditions.labels, _AVERAGE], systems)
        table = pl.DataFrame(
            [(group, *sizes[group], label, _flat(each), _flat(each.reference)) for group, label, each in rows],
            ["group", "targets", "nontargets", "condition", "system", "reference"],
            orient="row",
        )
        ends = [np.stack([interval(every[1:, at]) for at in range(len(sizes))], axis=1) for every in (figures, changes)]
        columns = zip(
            ("", "_low", "_high", "_change_low", "_change_high"), (figures[0], *ends[0], *ends[1]), strict=True
        )
        named = {
            metric + suffix: values[..., at].ravel()
            for (at, metric), (suffix, values) in product(enumerate(("eer", "min_dcf")), columns)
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

    def save(self, folder: PathLike) -> None:
        """Write ``tables.txt``, ``results.csv`` and ``report.html``."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        with atomic_write(Path(folder, "tables.txt")) as file:
            file.write(f"{self}\n".encode())
        with atomic_write(Path(folder, "results.csv")) as file:
            self.table.write_csv(file, float_precision=6)
        page.write_page(Path(folder, "report.html"), self.title, self._page())

    def _page(self) -> Iterator[str]:
        yield page.paragraph(self._legend)
        for group, heading in self._groups():
            yield page.heading(heading)
            for caption, metric, systems in self._tables():
                yield page.heading(caption, 3)
                yield page.table(self._cells(group, metric, systems))
                rows, scale = self._rows(group), 100 if metric == "eer" else 1
                labels = [label for label in rows if label != _AVERAGE]
                lines = {
                    _flat(each): scale
                    * np.array(
                        [[rows[label][_flat(each)][metric + end] for label in labels] for end in ("", "_low", "_high")]
                    )
                    for each in systems
                }
                yield page.image(plots.trends(lines, labels, self.axis, caption.partition(":")[0]), caption)

    @property
    def _legend(self) -> str:
        return (
            f"Under each figure is its 95% interval, from {self.resamples:,} draws of the speakers.\n"
            "On the same draws, < marks a system as clearly better than its reference and > as clearly worse.\n"
            "The reference is RS for RS with uncertainty, and PLDA for all else."
        )

    def _groups(self) -> Iterator[tuple[str, str]]:
        for group, targets, others in (
            self.table.select("group", "targets", "nontargets").unique(maintain_order=True).rows()
        ):
            yield group, f"{_GROUPS[group]}: {targets:,} targets, {others:,} non-targets"

    def _tables(self) -> Iterator[tuple[str, str, list[Contender]]]:
        metrics = {"eer": "EER (%)", "min_dcf": f"minDCF (p = {self.costs.prior:g})"}
        present = set(self.table["system"])
        for (name, systems), (metric, label) in product(TABLES.items(), metrics.items()):
            yield f"{label}: {name}", metric, [each for each in systems if _flat(each) in present]

    def _rows(self, group: str) -> dict[str, dict[str, dict[str, Any]]]:
        """By condition, then by system."""
        rows: dict[str, dict[str, dict[str, Any]]] = {}
        for row in self.table.filter(group=group).iter_rows(named=True):
            rows.setdefault(row["condition"], {})[row["system"]] = row
        return rows

    def _cells(self, group: str, metric: str, systems: list[Contender]) -> list[list[str]]:
        def cell(row: Mapping[str, Any]) -> str:
            value, low, high = (
                f"{100 * row[metric + end]:.1f}" if metric == "eer" else f"{row[metric + end]:.2f}"
                for end in ("", "_low", "_high")
            )
            mark = "< " if row[f"{metric}_change_high"] < 0 else "> " if row[f"{metric}_change_low"] > 0 else ""
            return f"{mark}{value}\n{low}-{high}"

        body = ([label, *(cell(row[_flat(each)]) for each in systems)] for label, row in self._rows(group).items())
        return [[self.axis, *(each.name for each in systems)], *body]


def _flat(contender: Contender) -> str:
    return contender.name.replace("\n", " ")
