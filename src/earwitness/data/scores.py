"""Read and write score files, and join scores to their key."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from earwitness.data.destinations import check_destination
from earwitness.data.file_kinds import SCORES
from earwitness.data.manifest import ID_HEADINGS
from earwitness.data.tables import Table, escape_formulas, format_suffix, plain_heading, read_table, unescape_formulas
from earwitness.data.trials import (
    KEY,
    KEY_HEADINGS,
    MODEL_HEADINGS,
    TEST_HEADINGS,
    Trials,
    named_pair,
    split_labels,
    with_side,
)
from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.errors import ListError, first_few
from earwitness.runtime.files import PathLike, atomic_write
from earwitness.runtime.threads import map_shards

type Layout = Literal["plain", "voxsrc", "asvspoof5"]

SCORE_HEADINGS = ("score", "llr", "sasvscore", "cmscore")
_PAIR = ["model", "test"]
_SPREADSHEET_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_SASV_HEADINGS = {
    "model": "spk",
    "test": "filename",
    "spoof_llr": "cm-score",
    "speaker_llr": "asv-score",
    "score": "sasv-score",
}


@dataclass(frozen=True, eq=False)
class Scores:
    """This class holds the scores of trials, or a spoof detector's scores of recordings.

    Attributes:
        table: A Polars data frame with the column `score` and, where known, `model`, `test`, `key` and `attack`.
            A detector scores recordings rather than trials, so its table has `test` but no `model`. Joint scores
            also have their two parts, `speaker_llr` and `spoof_llr`.
        origin: The path or description that error messages use for the scores.
    """

    table: pl.DataFrame
    origin: str = "the scores"

    def __len__(self) -> int:
        return len(self.table)

    @property
    def values(self) -> Floats:
        """Return the scores as an array of shape (N,), in the table's order."""
        return self.table["score"].to_numpy()

    @property
    def ids(self) -> list[str]:
        """Return the names of the id columns that the table has, out of `model` and `test`."""
        return [name for name in _PAIR if name in self.table.columns]

    def save(self, path: PathLike, layout: Layout = "plain", *, force: bool = False) -> None:
        """Write the scores to a text file, rounded to six decimals.

        Fields are separated by commas in a .csv file, and by tabs in a .tsv file. In both, an id that a spreadsheet
        would run as a formula gets an apostrophe in front, which `read_scores` removes. Other files have blanks, or
        tabs if an id has a blank, comma, semicolon or quotation mark in it.

        Args:
            path: The file to write. It is compressed if its name ends in `.gz`.
            layout: `"plain"` writes `model test score` or `id score` with no header. `"voxsrc"` and `"asvspoof5"`
                write what those challenges' scoring tools read.
            force: Whether to replace a file that holds something other than scores.

        Raises:
            ListError: If the scores lack the ids that the layout needs.
            EarwitnessError: If the file cannot be written, or is of another kind.
        """
        check_destination(path, kind=SCORES, force=force)
        names = [pl.Series(dtype=pl.String), *(self.table[side].unique() for side in self.ids)]
        distinct_ids = pl.concat(names).to_frame("id")
        is_awkward = distinct_ids["id"].str.contains(r'[\s,;"]').any()
        table = self._in_layout(layout, path).with_columns(pl.col(pl.Float64).round(6))
        separator = _SPREADSHEET_SEPARATORS.get(format_suffix(path))
        if separator and not escape_formulas(distinct_ids).equals(distinct_ids):
            table = escape_formulas(table)
        # Some spreadsheets split a .csv file at semicolons too, and would then run what follows one.
        quoting: Literal["non_numeric", "necessary"] = "non_numeric" if separator == "," else "necessary"
        with atomic_write(path) as file:
            table.write_csv(
                file,
                include_header=layout == "asvspoof5",
                separator=separator or ("\t" if is_awkward or layout == "asvspoof5" else " "),
                quote_style=quoting if is_awkward else "never",
                null_value="-",
                compression="gzip" if Path(path).suffix.lower() == ".gz" else "uncompressed",
                check_extension=False,
            )

    def _in_layout(self, layout: Layout, path: PathLike) -> pl.DataFrame:
        """Return the columns that a layout has, in its order and under its headings."""
        match layout, self.ids:
            case "plain", _:
                return self.table.select(*self.ids, "score")
            case "voxsrc", ["model", "test"]:
                return self.table.select("score", *_PAIR)
            case "asvspoof5", ["test"]:
                return self.table.select(pl.col("test").alias("filename"), pl.col("score").alias("cm-score"))
            case "asvspoof5", ["model", "test"]:
                absent = {name: pl.lit(None, pl.Float64) for name in _SASV_HEADINGS if name not in self.table.columns}
                return self.table.with_columns(**absent).select(list(_SASV_HEADINGS)).rename(_SASV_HEADINGS)
        raise ListError(f"{path}: these scores cannot be written in the layout {layout!r}")

    def with_key(self, key: Trials) -> Scores:
        """Label the scores by joining them to a key on their ids. The two may be in different orders.

        Args:
            key: Labelled trials, as `read_trials` returns them.

        Returns:
            The scores in their original order, with the key's `key` and `attack` columns.

        Raises:
            ListError: If either side has trials that the other lacks, if a repeated trial has conflicting scores
                or labels, or if the ids or the labels are missing.
        """
        if "key" not in key.table.columns:
            raise ListError(f"{key.origin}: has no column that says which trials are targets")
        if not (ids := self.ids):
            raise ListError(f"{self.origin}: has no model and test ids to join with {key.origin}")
        labels = key.table
        if ids != _PAIR:
            spoof_or_bona_fide = pl.when(pl.col("key") == "spoof").then("key").otherwise(pl.lit("bonafide", KEY))
            labels = labels.drop("model", strict=False).with_columns(key=spoof_or_bona_fide)
        # Selecting from a long table would copy its columns into one piece each, so they are fetched one by one.
        scored, listed = ([table[name] for name in ids] for table in (self.table, labels))
        kept = [*scored, self.table["score"]]
        key_columns = pl.DataFrame([column for column in labels if column.name not in ids])
        if all(map(pl.Series.equals, scored, listed, strict=True)):
            joined = Scores(pl.DataFrame([*kept, *key_columns]), self.origin)
            check_repeated_trials(joined, key.origin)
            return joined

        # Joining on integers takes a fraction of the memory that joining on millions of names does.
        (score_codes, score_order), (key_codes, key_order) = _sorted_codes(scored, listed)
        _check_same_keys(listed, key_columns, _repeats(key_codes, key_order), key.origin)
        _check_same_scores(scored, self.table["score"], _repeats(score_codes, score_order), self.origin)
        places = key_codes.searchsorted(score_codes).clip(max=len(key_codes) - 1).astype(np.uint32)
        unlisted = np.sort(score_order[key_codes[places] != score_codes])
        raise_for_rows(_rows(scored, unlisted), f"{key.origin}: lacks trials scored in {self.origin}:")
        unscored = np.r_[True, key_codes[1:] != key_codes[:-1]]
        unscored[places] = False
        raise_for_rows(
            _rows(listed, np.sort(key_order[unscored])), f"{self.origin}: lacks trials listed in {key.origin}:"
        )
        rows = np.empty_like(score_order)
        rows[score_order] = key_order[places]
        return Scores(pl.DataFrame([*kept, *key_columns[rows]]), self.origin)


def check_repeated_trials(scores: Scores, key_origin: str) -> None:
    """Raise a `ListError` if a trial stands twice among labelled scores with different scores or labels.

    Hashes of the ids single out the few rows that may be repeats, and only those are compared.
    """
    if not (ids := [scores.table[name] for name in scores.ids]):
        return
    hashes = ids[0].hash(0).to_numpy(writable=True)
    for column in ids[1:]:
        hashes ^= column.hash(1).to_numpy() * np.uint64(0x9E3779B97F4A7C15)  # so that `a b` and `b a` differ
    ordered = np.sort(hashes)
    if not len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        return
    suspects = scores.table.filter(pl.Series(hashes).is_in(pl.Series(repeated).unique().implode()))
    ids = [suspects[name] for name in scores.ids]
    repeats = _repeats(*_sorted_codes(ids)[0])
    _check_same_keys(ids, suspects.select(pl.col("^key|attack$")), repeats, key_origin)
    _check_same_scores(ids, suspects["score"], repeats, scores.origin)


def _check_same_keys(ids: list[pl.Series], keys: pl.DataFrame, pairs: tuple[Integers, Integers], origin: str) -> None:
    """Raise a `ListError` unless the two rows of each pair have the same labels."""
    first, second = pairs
    differs = (keys[first].hash_rows() != keys[second].hash_rows()).to_numpy()
    raise_for_rows(_rows(ids, first[differs]), f"{origin}: has two different keys for")


def _check_same_scores(ids: list[pl.Series], scores: pl.Series, pairs: tuple[Integers, Integers], origin: str) -> None:
    """Raise a `ListError` unless the two rows of each pair have the same score, but for rounding."""
    first, second = pairs
    differs = ~np.isclose(scores.gather(first).to_numpy(), scores.gather(second).to_numpy(), atol=1e-3)
    raise_for_rows(_rows(ids, first[differs]), f"{origin}: has two different scores for")


def _rows(columns: list[pl.Series], rows: Integers) -> pl.DataFrame:
    return pl.DataFrame([column.gather(rows) if len(rows) else column.clear() for column in columns])


def _sorted_codes(*tables: list[pl.Series]) -> list[tuple[Integers, Integers]]:
    """Encode the rows of each table as integers, such that equal rows have equal codes in every table.

    For each table, this returns the codes in ascending order and the row that each code came from.
    """
    kinds = {column.name: pl.Categorical(pl.Categories.random()) for column in tables[0]}

    def number(coded: list[pl.Series]) -> tuple[Integers, Integers]:
        numbers = np.zeros(len(coded[0]), np.int64)
        for column in coded:
            numbers <<= 32
            numbers += column.to_physical().to_numpy()
        order = np.argsort(numbers).astype(np.uint32)
        numbers.sort()
        return numbers, order

    # Every table is encoded before any is released, since Polars forgets categories that no column uses.
    coded_tables = list(map_shards(lambda table: [column.cast(kinds[column.name]) for column in table], tables))
    return list(map_shards(number, coded_tables))


def _repeats(ordered: Integers, order: Integers) -> tuple[Integers, Integers]:
    """Return the pairs of rows that have the same code, given one table's result from `_sorted_codes`."""
    places = np.flatnonzero(ordered[1:] == ordered[:-1])
    return order[places], order[places + 1]


def raise_for_rows(ids: pl.DataFrame, cause: str) -> None:
    """Raise a `ListError` that names the first few rows of `ids`, unless there are none."""
    if len(ids):
        names = ids.select(pl.concat_str(pl.all(), separator=" ").unique(maintain_order=True))
        raise ListError(f"{cause} {first_few(names.to_series().to_list())}")


def read_scores(path: PathLike, column: str | None = None) -> Scores:
    """Read a score file with lines of `model test score` or `id score`.

    The file may have a header and a column of labels, and may be separated by blanks, tabs, commas or semicolons.

    Args:
        path: The file to read. It is decompressed if its name ends in `.gz`.
        column: The heading of the score column to read, if there are several.

    Returns:
        The scores in the file's order, with any labels that it has.

    Raises:
        ListError: If the file is unreadable or malformed, or its score column is missing or ambiguous.
    """
    headings = MODEL_HEADINGS + TEST_HEADINGS + KEY_HEADINGS + SCORE_HEADINGS + ID_HEADINGS
    table = read_table(path, headings, min_headings=2)
    only_scores = table.names is None and len(table.columns) == 3 and _is_numeric(table.columns[2])
    labels, others = ({}, table.columns) if only_scores and not _has_key_words(table) else split_labels(table)

    score = (
        table.named(plain_heading(column), f"{plain_heading(column)}score") if column else table.named(*SCORE_HEADINGS)
    )
    if score is None:
        if column:
            raise ListError(f"{path}: has no column named {column}")
        score = _guess_score(table, others)
    columns = {"score": table.numbers(table.required(score, "score"), "score")}

    others = [other for other in others if other.name != score.name]
    model, test = named_pair(table, others)
    ids = others if model is None or test is None else [model, test]
    if model is None and (alone := table.named(*ID_HEADINGS, *TEST_HEADINGS)) is not None:
        ids = [alone] if table.named(*TEST_HEADINGS) is None or len(ids) < 2 else ids
    if len(ids) >= 2:
        side = table.named("side", "channel")
        sides = ids[2:] if table.names is None else [] if side is None else [side]
        pair = {"model": table.required(ids[0], "model"), "test": with_side(table.required(ids[1], "test"), sides)}
        columns = pair | columns
    elif ids:
        columns = {"test": table.required(ids[0], "id"), **columns}
    scores = pl.DataFrame(columns | labels)
    return Scores(unescape_formulas(scores) if format_suffix(path) in _SPREADSHEET_SEPARATORS else scores, str(path))


def _is_numeric(column: pl.Series) -> bool:
    """Return True if any of a column's first values is a number."""
    sample = column.head(20).str.replace(",", ".").str.replace("−", "-")
    return sample.cast(pl.Float64, strict=False).is_not_null().any()


def _has_key_words(table: Table) -> bool:
    """Return True if the first row has a label such as `target` or `spoof`."""
    return any(
        column.head(1).str.contains("(?i)^(non-?target|target|bonafide|spoof)$").any() for column in table.columns
    )


def _guess_score(table: Table, columns: list[pl.Series]) -> pl.Series:
    """Choose the score column of a table whose headings do not name one.

    Ids may look like numbers. If only one column has fractions, it is chosen. Otherwise, since ids usually come
    first, a numeric column after the first two is preferred.
    """
    numeric = list(filter(_is_numeric, columns))
    fractional = [column for column in numeric if column.head(100).str.contains(r"[.,]\d").any()]
    if len(fractional) == 1:
        return fractional[0]
    numeric = list(filter(_is_numeric, columns[2:])) or numeric
    if not numeric:
        raise ListError(f"{table.path}: has no column of scores; each line should be `model test score`")
    if len(table.columns) == 2:
        return numeric[-1]
    if len(numeric) > 1:
        raise ListError(f"{table.path}: several columns may be the scores; name one, by its header, with --column")
    return numeric[0]
