"""Score files, and joining them to a key."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from earwitness.arrays import Floats
from earwitness.errors import ListError, first_few
from earwitness.io.atomic import PathLike, atomic_write
from earwitness.io.manifest import ID_HEADINGS
from earwitness.io.tables import Table, plain_name, read_table
from earwitness.io.trials import KEY, KEY_HEADINGS, MODEL_HEADINGS, TEST_HEADINGS, Trials, split_labels

SCORE_HEADINGS = ("score", "llr")
_PAIR = ["model", "test"]


@dataclass(frozen=True, eq=False)
class Scores:
    """``table`` has ``score`` and, where they are known, ``model``, ``test``, ``key`` and ``attack``.

    A detector's scores are of recordings and not of trials, so they have a ``test`` but no ``model``.
    """

    table: pl.DataFrame
    origin: str = "the scores"

    def __len__(self) -> int:
        return len(self.table)

    @property
    def values(self) -> Floats:
        return self.table["score"].to_numpy()

    @property
    def ids(self) -> list[str]:
        """The columns that say what was scored."""
        return [name for name in _PAIR if name in self.table.columns]

    def save(self, path: PathLike) -> None:
        """Write ``model test score`` or ``id score``, with no header. Tabs part them if an id would be misread."""
        awkward = self.table.select(pl.col(self.ids).unique().str.contains(r'[\s,;"]').any()).row(0)
        with atomic_write(path) as file:
            self.table.select(*self.ids, pl.col("score").round(6)).write_csv(
                file,
                include_header=False,
                separator="\t" if any(awkward) else " ",
                quote_style="necessary" if any(awkward) else "never",
                compression="gzip" if Path(path).suffix.lower() == ".gz" else "uncompressed",
                check_extension=False,
            )

    def with_key(self, key: Trials) -> "Scores":
        """Join by id, in whatever order the two come. Each must cover the other."""
        if "key" not in key.table.columns:
            raise ListError(f"{key.origin}: has no column that says which trials are targets")
        if not (ids := self.ids):
            raise ListError(f"{self.origin}: has no model and test ids to join with {key.origin}")
        scored, labels = self.table.select(*ids, "score"), key.table
        if ids != _PAIR:
            real = pl.when(pl.col("key") == "spoof").then("key").otherwise(pl.lit("bonafide", KEY))
            labels = labels.drop("model", strict=False).with_columns(key=real)
        if scored.select(ids).equals(labels.select(ids)):
            return Scores(scored.hstack(labels.drop(ids)), self.origin)

        labels = labels.unique(maintain_order=True)
        joined = scored.join(labels, on=ids, how="full", coalesce=True, maintain_order="left_right")
        for faulty, cause in (
            (labels.filter(labels.select(ids).is_duplicated()), f"{key.origin}: has two different keys for"),
            (joined.filter(pl.col("key").is_null()), f"{key.origin}: lacks trials scored in {self.origin}:"),
            (joined.filter(pl.col("score").is_null()), f"{self.origin}: lacks trials listed in {key.origin}:"),
        ):
            refuse_rows(faulty.select(ids), cause)
        return Scores(joined, self.origin)


def refuse_rows(ids: pl.DataFrame, cause: str) -> None:
    """Raise, naming the first few of these rows, if there are any."""
    if len(ids):
        names = ids.select(pl.concat_str(pl.all(), separator=" ").unique(maintain_order=True))
        raise ListError(f"{cause} {first_few(names.to_series().to_list())}")


def read_scores(path: PathLike, column: str | None = None) -> Scores:
    """Read ``model test score`` or ``id score``, with or without a key. ``column`` names one of several scores."""
    headings = MODEL_HEADINGS + TEST_HEADINGS + KEY_HEADINGS + SCORE_HEADINGS + ID_HEADINGS
    table = read_table(path, headings, least_headings=2)
    only_scores = table.names is None and len(table.columns) == 3 and _is_numeric(table.columns[2])
    labels, others = ({}, table.columns) if only_scores and not _has_words(table) else split_labels(table)

    score = table.named(plain_name(column)) if column else table.named(*SCORE_HEADINGS)
    if score is None:
        if column:
            raise ListError(f"{path}: has no column named {column}")
        score = _guess_score(table, others)
    columns = {"score": table.numbers(table.filled(score, "score"), "score")}

    model, test = table.named(*MODEL_HEADINGS), table.named(*TEST_HEADINGS)
    ids = [other for other in others if other.name != score.name] if model is None or test is None else [model, test]
    if model is None and (alone := table.named(*ID_HEADINGS, *TEST_HEADINGS)) is not None:
        ids = [alone] if table.named(*TEST_HEADINGS) is None or len(ids) < 2 else ids
    if len(ids) >= 2:
        columns = {"model": table.filled(ids[0], "model"), "test": table.filled(ids[1], "test"), **columns}
    elif ids:
        columns = {"test": table.filled(ids[0], "id"), **columns}
    return Scores(pl.DataFrame(columns | labels), str(path))


def _is_numeric(column: pl.Series) -> bool:
    sample = column.head(20).str.replace(",", ".").str.replace("−", "-")
    return sample.cast(pl.Float64, strict=False).is_not_null().any()


def _has_words(table: Table) -> bool:
    return any(
        column.head(1).str.contains("(?i)^(non-?target|target|bonafide|spoof)$").any() for column in table.columns
    )


def _guess_score(table: Table, columns: list[pl.Series]) -> pl.Series:
    """Ids come first and may look like numbers, so a numeric column after them wins."""
    numeric = [column for column in columns[2:] if _is_numeric(column)] or [
        column for column in columns[:2] if _is_numeric(column)
    ]
    if not numeric:
        raise ListError(f"{table.path}: has no column of scores; each line should be `model test score`")
    if len(table.columns) == 2:
        return numeric[-1]
    if len(numeric) > 1:
        raise ListError(f"{table.path}: several columns may be the scores; name one, by its header, with --column")
    return numeric[0]
