"""Hold the results of the spoofing study, and present them as text, CSV and an HTML report."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Self

import polars as pl

from earwitness.data.destinations import prepare_folder
from earwitness.data.file_kinds import REPORT, STUDY_POINTS, STUDY_RESULTS, STUDY_TABLES
from earwitness.data.recording import BONA_FIDE
from earwitness.evaluation import page, plots
from earwitness.evaluation.text import text_table, write_csv
from earwitness.runtime.files import PathLike, atomic_write

# These map each recipe to its column heading.
_JOINT = {"dhanush-ivector": "Joint\ni-vector", "dhanush-jfa": "Joint\nJFA", "dhanush-jfa3": "Joint JFA\n3 subspaces"}
DETECTORS = {"dhanush-gmm": "GMM\ndiagonal", "dhanush-gmm-full": "GMM\nfull", "dhanush-svm": "I-vector\nSVM"} | _JOINT
VERIFIERS = {"dhanush-plda": "Stand-alone\nPLDA", "dhanush-fusion": "Score\nfusion"} | _JOINT
SCATTERS = {"dhanush-plda": VERIFIERS["dhanush-plda"]} | _JOINT
FOR_EMBEDDINGS = ("dhanush-svm", "dhanush-ivector", "dhanush-plda", "dhanush-fusion")
NON_TARGETS = None  # stands for the non-target trials where an attack is expected
FILES = {"tables.txt": STUDY_TABLES, "results.csv": STUDY_RESULTS, "scatter.csv": STUDY_POINTS, "report.html": REPORT}

_TITLE = "Spoofing study"
_TABLES = {
    "detection": ("Detection, bona fide against each attack (the paper's Table 2)", DETECTORS),
    "verification": ("Verification, targets against each attack (the paper's Table 3)", VERIFIERS),
}
_LEGEND = "Figures are EERs in %, on the convex hull. An attack is known if the training data have it."
_MAX_SCATTER_ROWS = 5


@dataclass(frozen=True, eq=False)
class SpoofingStudy:
    """A spoofing study holds the results of `study_spoofing`. Printing it gives its tables.

    Attributes:
        table: A Polars data frame with a row for each `task`, `system` and `attack`, and the columns `group`,
            `trials` and `eer` (a fraction). The group is `known` or `unknown` for an attack, `mean` for a mean over
            attacks, and `bona fide` for the non-targets.
        points: A data frame with the first two LDA dimensions, `x` and `y`, of each recording under each `system`.
    """

    table: pl.DataFrame
    points: pl.DataFrame

    @classmethod
    def of(
        cls, rates: Sequence[tuple[str, str, str | None, int, float]], known: Collection[str], points: pl.DataFrame
    ) -> Self:
        """Tabulate measured EERs, adding their means over the known attacks, the unknown ones and all of them.

        Args:
            rates: Rows of `(task, system, attack, trials, eer)`. The attack is None for the non-targets.
            known: The attacks that the training data contain.
            points: The points for the scatter plots.

        Returns:
            The study.
        """
        schema = {"task": pl.String, "system": pl.String, "attack": pl.String, "trials": pl.Int64, "eer": pl.Float64}
        all_rates = pl.DataFrame(rates, schema, orient="row")
        group = pl.when(pl.col("attack").is_in(list(known))).then(pl.lit("known")).otherwise(pl.lit("unknown"))
        attacks = all_rates.drop_nulls("attack").with_columns(group=group)

        def mean(rows: pl.DataFrame, label: str) -> pl.DataFrame:
            means = rows.group_by("task", "system", maintain_order=True).agg(pl.sum("trials"), pl.mean("eer"))
            return means.with_columns(attack=pl.lit(label), group=pl.lit("mean"))

        parts = []
        for name in ("known", "unknown"):
            parts += [members := attacks.filter(group=name), mean(members, f"Mean, {name}")]
        others = all_rates.filter(pl.col("attack").is_null())
        others = others.with_columns(attack=pl.lit("Non-targets"), group=pl.lit("bona fide"))
        parts += [mean(attacks, "Mean, all"), others]
        return cls(pl.concat(parts, how="diagonal").sort("task", maintain_order=True), points)

    def __str__(self) -> str:
        tables = (f"{caption}\n{text_table(self._cells(task))}" for task, (caption, _) in _TABLES.items())
        return "\n\n".join([_TITLE, _LEGEND, *tables])

    def save(self, folder: PathLike, *, force: bool = False) -> None:
        """Write `tables.txt`, `results.csv`, `scatter.csv` and `report.html`.

        Args:
            folder: The folder to write them in. It is created if necessary.
            force: Whether to replace files of those names that no study wrote.

        Raises:
            EarwitnessError: If a file cannot be written, or is of another kind.
        """
        text, results, points, report = prepare_folder(folder, FILES, force=force)
        with atomic_write(text) as file:
            file.write(f"{self}\n".encode())
        write_csv(results, self.table)
        write_csv(points, self.points)
        page.write_page(report, _TITLE, self._page())

    def _cells(self, task: str) -> list[list[str]]:
        """Format one task's table of EERs, with a row for each attack and a column for each system."""
        rows = self.table.filter(task=task)
        systems = {name: heading for name, heading in _TABLES[task][1].items() if name in rows["system"]}
        body = []
        for (_, attack), attack_rows in rows.group_by("group", "attack", maintain_order=True):
            rates = dict(attack_rows.select("system", "eer").rows())
            body.append([attack, *(f"{100 * rates[name]:.2f}" for name in systems)])
        return [["Attack", *systems.values()], *body]

    def _page(self) -> Iterator[str]:
        """Yield the report's HTML fragments: the tables, then scatter plots that pair known and unknown attacks."""
        yield page.paragraph(_LEGEND)
        for task, (caption, _) in _TABLES.items():
            yield page.heading(caption)
            yield page.table(self._cells(task))
        yield page.heading("The first two LDA dimensions (the paper's Figure 2)")
        groups = (self.table.filter(group=name)["attack"].unique(maintain_order=True) for name in ("known", "unknown"))
        for pair in islice(zip_longest(*groups), _MAX_SCATTER_ROWS):
            attacks = zip(pair, ("known", "unknown"), strict=True)
            labels = {BONA_FIDE: "Bona fide"} | {attack: f"{attack} ({group})" for attack, group in attacks if attack}
            panels = {
                heading.replace("\n", " "): {
                    label: self.points.filter(system=name, attack=attack).select("x", "y").to_numpy()
                    for attack, label in labels.items()
                }
                for name, heading in SCATTERS.items()
                if name in self.points["system"]
            }
            yield page.image(plots.scatters(panels), f"Scatter plots of {', '.join(labels.values())}")
