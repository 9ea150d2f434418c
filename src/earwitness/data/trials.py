"""Read trial lists, enrolment lists and ASVspoof protocols."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import polars as pl

from earwitness.data.recording import BONA_FIDE_WORDS
from earwitness.data.tables import COMMENT, Table, decode, plain_heading, read_bytes, read_table
from earwitness.runtime.arrays import Flags, Integers
from earwitness.runtime.errors import ListError
from earwitness.runtime.files import PathLike

MODEL_HEADINGS = ("model", "modelid", "enroll", "enrol", "enrollment", "enrolment", "enrollid", "enrolid", "spk")
TEST_HEADINGS = ("test", "testid", "segment", "segmentid", "probe", "filename")
KEY_HEADINGS = ("key", "label", "targettype", "type", "asvlabel", "cmlabel")

KEY = pl.Enum(["target", "nontarget", "spoof", "bonafide"])
_KEY_WORDS = {
    **dict.fromkeys(["target", "tgt", "genuine", "true", "1"], "target"),
    **dict.fromkeys(["nontarget", "non-target", "non_target", "imp", "impostor", "imposter"], "nontarget"),
    **dict.fromkeys(["false", "0"], "nontarget"),
    **dict.fromkeys(["bonafide", "human"], "bonafide"),
    "spoof": "spoof",
}


@dataclass(frozen=True, eq=False)
class Trials:
    """This class holds the pairs of a model and a test to be scored, in order.

    Attributes:
        table: A Polars data frame with the columns `model`, `test` and, if known, `key` and `attack`.
        origin: The path or description that error messages use for the trials.
    """

    table: pl.DataFrame
    origin: str = "the trials"

    def __len__(self) -> int:
        return len(self.table)

    def bona_fide(self) -> Trials:
        """Select the target and non-target trials, and raise a `ListError` unless there are some of both."""
        if "key" not in self.table.columns or not {"target", "nontarget"} <= set(self.table["key"].unique()):
            raise ListError(f"{self.origin}: needs trials marked target and trials marked nontarget")
        return Trials(self.table.filter(pl.col("key").is_in(["target", "nontarget"])), self.origin)

    @property
    def is_target(self) -> Flags:
        """Return a mask of shape (N,) that is True for the target trials."""
        return (self.table["key"] == "target").to_numpy()


TrialsLike: TypeAlias = Trials | PathLike | Iterable[Sequence[object]]
EnrolmentLike: TypeAlias = PathLike | Mapping[str, str | Iterable[str]]


def read_trials(source: TrialsLike) -> Trials:
    """Read a trial list with lines of `model test [key [attack]]`.

    The layouts of Kaldi, VoxCeleb, NIST and ASVspoof are recognised, with or without a header.

    Args:
        source: The path of a list, or tuples of `(model, test)`, `(model, test, key)` or
            `(model, test, key, attack)`. A `Trials` object is returned unchanged.

    Returns:
        The trials in their original order. Keys become `target`, `nontarget`, `spoof` or `bonafide`.

    Raises:
        ListError: If the list is unreadable or malformed, or a key is not recognised.
    """
    if isinstance(source, Trials):
        return source
    if isinstance(source, str | os.PathLike):
        table = read_table(source, MODEL_HEADINGS + TEST_HEADINGS + KEY_HEADINGS, min_headings=2)
    else:
        table = _from_tuples(source)
    if len(table.columns) < 2:
        raise ListError(f"{table.path}: each trial needs a model and a test, separated by blanks or commas")

    labels, others = split_labels(table)
    model, test = table.named(*MODEL_HEADINGS), table.named(*TEST_HEADINGS)
    if model is None or test is None:
        if len(others) < 2:
            raise ListError(f"{table.path}: each trial needs a model and a test besides its key")
        model, test, *rest = others[:1] + others[2:] if len(others) > 2 and holds_genders(others[1]) else others
    else:
        rest = [] if (side := table.named("side", "channel")) is None else [side]
    columns = {"model": table.required(model, "model"), "test": with_side(table.required(test, "test"), rest)}
    return Trials(pl.DataFrame(columns | labels), str(table.path))


def holds_genders(column: pl.Series) -> bool:
    """Return True if a column's first 1,000 values are all genders."""
    return column.head(1000).str.to_lowercase().is_in(["f", "m", "female", "male"]).fill_null(False).all()


def with_side(tests: pl.Series, following: Sequence[pl.Series]) -> pl.Series:
    """Append the side of a call to each test id, as `segment:a` or `segment:b`, if both sides occur.

    NIST's lists give the side in the column after the test, which is the first of `following`.
    """
    if following and following[0][0] in ("a", "b", "A", "B"):
        sides = following[0].str.to_lowercase()
        if set(sides.unique()) == {"a", "b"}:
            return tests + ":" + sides
    return tests


def _from_tuples(source: Iterable[Sequence[object]]) -> Table:
    """Build a table of text from trials that are given in memory."""
    rows = source.rows() if isinstance(source, pl.DataFrame) else list(source)
    if any(isinstance(row, str) for row in rows) or {len(row) for row in rows} not in ({2}, {3}, {4}):
        raise ListError("trials must be tuples of one length: (model, test), with a key, or with a key and an attack")
    columns = {str(at): list(map(str, column)) for at, column in enumerate(zip(*rows, strict=True))}
    frame = pl.DataFrame(columns).with_row_index("line", 1)
    return Table("the trials", frame, ["model", "test", "key", "attack"][: len(columns)], "\t")


def distinct(column: pl.Series) -> tuple[list[str], Integers]:
    """Return the distinct ids in sorted order, and each row's index among them."""
    names = column.unique().sort()
    return names.to_list(), column.cast(pl.Enum(names)).to_physical().to_numpy().astype(np.intp)


def split_labels(table: Table) -> tuple[dict[str, pl.Series], list[pl.Series]]:
    """Separate a table's labels from its other columns.

    The labels are whichever of `key` and `attack` the table has. `attack` is null except for spoofs.
    """
    column = table.named(*KEY_HEADINGS)
    if column is None:
        column = _guess_key(table)
    if column is None:
        return {}, table.columns
    meanings = {word: _KEY_WORDS.get(word.lower()) for word in _words(table.required(column, "key"))}
    key = pl.concat([part.replace_strict(meanings, return_dtype=KEY) for part in column.get_chunks()])
    table.raise_for(key.is_null(), column, "the key {} is not target, nontarget or spoof")
    others = [other for other in table.columns if other.name != column.name]
    if not (spoofed := key == "spoof").any():
        return {"key": key}, others
    attack = table.named("attack") if table.names else _guess_attack(others, spoofed)
    if attack is None:
        return {"key": key}, others
    others = [other for other in others if other.name != attack.name]
    return {"key": key, "attack": attack.set(~spoofed, None)}, others


def _words(column: pl.Series) -> set[str]:
    """Return a column's distinct values. It goes by chunks, since `unique` would first copy the whole column."""
    return {word for part in column.get_chunks() for word in part.unique()}


def _guess_attack(columns: list[pl.Series], spoofed: pl.Series) -> pl.Series | None:
    """Find the attack column: the last one that says bona fide for all the real speech and for none of the spoofs.

    If there are only spoofs, it is the last column of codes such as `A01`.
    """

    def means_bona_fide(words: pl.Series) -> pl.Series:
        return words.unique().str.to_lowercase().is_in(BONA_FIDE_WORDS)

    likely = (column for column in reversed(columns) if means_bona_fide(column.filter(~spoofed).head(100)).all())
    if spoofed.all():
        coded = (column for column in reversed(columns[2:]) if column.head(100).str.contains(r"^[AS]\d+$").all())
        return next(coded, None)
    return next((column for column in likely if not means_bona_fide(column.filter(spoofed)).any()), None)


def _guess_key(table: Table) -> pl.Series | None:
    """Find the key column of a table whose headings do not name one, or return None.

    A column of words is preferred to one of digits, which may be ids. A key of digits must be the first column, as
    in VoxCeleb, or the last.
    """
    columns = table.columns
    words = {
        at: {str(word).lower() for word in _words(column)}
        for at, column in enumerate(columns)
        if any(str(word).lower() in _KEY_WORDS for word in column.gather([0, -1]))
    }
    meanings = {at: {_KEY_WORDS.get(word) for word in found if word not in "01"} for at, found in words.items()}
    for wanted in ({"target", "nontarget"}, {"bonafide", "spoof"}):
        if candidates := [at for at, found in meanings.items() if found & wanted]:
            return columns[min(reversed(candidates), key=lambda at: None in meanings[at])]
    digits = [at for at in (0, len(columns) - 1) if len(columns) > 2 and words.get(at, {""}) <= {"0", "1"}]
    if len(digits) > 1:
        raise ListError(f"{table.path}: either the first or the last column may be the key; add a header row")
    return columns[digits[0]] if digits else None


def read_protocol(path: PathLike) -> dict[str, tuple[str, str | None, str | None]]:
    """Return each id's speaker, gender and attack from an ASVspoof detection protocol.

    Its lines start with `speaker id`.
    """
    table = read_table(path, ())
    labels, others = split_labels(table)
    if "key" not in labels or len(others) < 2:
        raise ListError(f"{path}: expected lines of `speaker id ... bonafide|spoof`")
    nothing = pl.Series([None] * len(others[0]), dtype=pl.String)
    genders = next((column.str.to_lowercase() for column in others[2:] if holds_genders(column)), nothing)
    attacks = labels.get("attack", nothing).fill_null("spoof").set(labels["key"] != "spoof", None)
    return dict(zip(others[1], zip(others[0], genders, attacks, strict=True), strict=True))


def read_enrolment(source: EnrolmentLike) -> dict[str, list[str]]:
    """Return each model's recording ids, from lines of `model id id ...` or from a mapping.

    A model may span several lines, and a repeated id counts once.
    """
    if isinstance(source, Mapping):
        rows = [[name, *([ids] if isinstance(ids, str) else ids)] for name, ids in source.items()]
        where = ["the enrolment"] * len(rows)
    else:
        lines = decode(read_bytes(source), source).splitlines()
        numbered = [(at, _fields(line)) for at, line in enumerate(lines, 1) if not re.match(COMMENT, line)]
        numbered = [(at, fields) for at, fields in numbered if fields]
        header = (at for at, (_, fields) in enumerate(numbered[:10]) if plain_heading(fields[0]) in MODEL_HEADINGS)
        numbered = numbered[next((at + 1 for at in header if _is_header(numbered[at][1])), 0) :]
        rows, where = [fields for _, fields in numbered], [f"{source}, line {at}" for at, _ in numbered]

    if all(len(row) > 2 and row[1] in ("f", "m") for row in rows) and not isinstance(source, Mapping):
        rows = [[row[0], *row[2:]] for row in rows]  # NIST's older lists give the gender next
    models: dict[str, dict[str, None]] = {}
    for place, (name, *ids) in zip(where, rows, strict=True):
        if not ids:
            raise ListError(f"{place}: the model {name!r} has no recordings")
        models.setdefault(str(name), {}).update(dict.fromkeys(map(str, ids)))
    if not models:
        raise ListError(f"{'the enrolment' if isinstance(source, Mapping) else source}: is empty")
    return {name: list(ids) for name, ids in models.items()}


def _fields(line: str) -> list[str]:
    """Split a line of an enrolment list into its fields.

    An id may contain spaces if it is quoted or the line has tabs. After a single tab, commas may separate the ids.
    """
    fields = line.split("\t") if "\t" in line.strip() else re.findall(r'"[^"]*"|[^\s,;]+', line)
    if "\t" in line.strip() and len(fields) == 2 and '"' not in fields[1]:
        fields = [fields[0], *fields[1].split(",")]
    return [name for field in fields if (name := field.strip().strip('"'))]


def _is_header(fields: list[str]) -> bool:
    """Return True if the second field is a heading for recording ids."""
    known = (*TEST_HEADINGS, "id", "ids", "recording", "recordings", "utterance", "utterances", "file", "path")
    return len(fields) > 1 and plain_heading(fields[1]) in known
