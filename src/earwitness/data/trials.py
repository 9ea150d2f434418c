"""Read trial lists, enrolment lists and ASVspoof protocols."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from earwitness.data.labels import canonical_name, spoof_label
from earwitness.data.manifest import ID_HEADINGS, PATH_HEADINGS, SPEAKER_HEADINGS
from earwitness.data.recording import BONA_FIDE_WORDS
from earwitness.data.tables import COMMENT, RaggedTable, Table, numbered_lines, read_ragged, read_table
from earwitness.runtime.arrays import Flags, Integers
from earwitness.runtime.errors import ListError
from earwitness.runtime.files import PathLike

MODEL_HEADINGS = ("model", "modelid", "enroll", "enrol", "enrollment", "enrolment", "enrollid", "enrolid", "spk")
TEST_HEADINGS = ("test", "testid", "segment", "segmentid", "probe", "filename")
KEY_HEADINGS = ("key", "label", "targettype", "type", "asvlabel", "cmlabel")
_TRIAL_HEADINGS = MODEL_HEADINGS + TEST_HEADINGS + KEY_HEADINGS + SPEAKER_HEADINGS + ID_HEADINGS + PATH_HEADINGS
_ENROLLED_HEADINGS = ("model", "modelid", *SPEAKER_HEADINGS, *MODEL_HEADINGS, "name", "person")
_PLURAL_HEADINGS = ("ids", "recordings", "utterances", "utts", "segments", "files", "paths")
_RECORDING_HEADINGS = (*ID_HEADINGS, "recording", "recordingid", *_PLURAL_HEADINGS, *TEST_HEADINGS, *PATH_HEADINGS)
_SUBSETS = ("eval", "progress", "hidden", "hidden_track", "hidden_track_1", "hidden_track_2")  # of ASVspoof 2021

KEY = pl.Enum(["target", "nontarget", "spoof", "bonafide"])
_KEY_WORDS = {
    **dict.fromkeys(["target", "tgt", "genuine", "true", "1"], "target"),
    **dict.fromkeys(["nontarget", "non-target", "non_target", "imp", "impostor", "imposter"], "nontarget"),
    **dict.fromkeys(["false", "0"], "nontarget"),
    **dict.fromkeys(["bonafide", "bona-fide", "bona_fide", "human"], "bonafide"),
    "spoof": "spoof",
}


@dataclass(frozen=True, eq=False)
class Trials:
    """This class holds the pairs of a model and a test to be scored, in order.

    Attributes:
        table: A Polars data frame with the columns `model`, `test` and, if known, `key` and `attack`. An ASVspoof
            2021 key also has `subset`, unless all its trials are in `eval`.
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


type TrialsLike = Trials | PathLike | Iterable[Sequence[object]]
type EnrolmentLike = PathLike | Mapping[str, str | Iterable[str]]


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
        table = read_table(source, _TRIAL_HEADINGS, min_headings=2)
    else:
        table = _from_tuples(source)
    if len(table.columns) < 2:
        raise ListError(f"{table.path}: each trial needs a model and a test, separated by blanks or commas")

    labels, others = split_labels(table)
    model, test = named_pair(table, others)
    if model is None and test is None:
        model, test = table.named(*SPEAKER_HEADINGS), table.named(*ID_HEADINGS, *PATH_HEADINGS)
    if model is None or test is None:
        if len(others) < 2:
            raise ListError(f"{table.path}: each trial needs a model and a test besides its key")
        model, test, *rest = others[:1] + others[2:] if len(others) > 2 and holds_genders(others[1]) else others
    else:
        rest = [] if (side := table.named("side", "channel")) is None else [side]
    columns = {"model": table.required(model, "model"), "test": with_side(table.required(test, "test"), rest)}
    return Trials(pl.DataFrame(columns | labels), str(table.path))


def named_pair(table: Table, others: Sequence[pl.Series]) -> tuple[pl.Series | None, pl.Series | None]:
    """Return the columns of models and of tests by their headings. If only one is named, the other is looked for.

    It is in the column of speakers or of ids, if there is one, and otherwise in the first of the `others` that remains.
    """
    model, test = table.named(*MODEL_HEADINGS), table.named(*TEST_HEADINGS)
    if (named := test if model is None else model) is None or (model is not None and test is not None):
        return model, test
    found = table.named(*SPEAKER_HEADINGS) if model is None else table.named(*ID_HEADINGS, *PATH_HEADINGS)
    if found is None:
        rest = [column for column in others if column.name != named.name]
        found = next((column for column in rest if len(rest) == 1 or not holds_genders(column)), None)
    return (found, test) if model is None else (model, found)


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
    columns = (list(map(str, column)) for column in zip(*rows, strict=True))
    named = dict(zip(("model", "test", "key", "attack"), columns, strict=False))
    return Table.of("the trials", range(1, len(rows) + 1), named)


def distinct(column: pl.Series) -> tuple[list[str], Integers]:
    """Return the distinct ids in sorted order, and each row's index among them."""
    names = column.unique().sort()
    return names.to_list(), column.cast(pl.Enum(names)).to_physical().to_numpy().astype(np.intp)


def key_of(word: str) -> str | None:
    """Return the key that a word stands for, such as `nontarget` for `imp` or `spoof` for `fake`, or None."""
    return _KEY_WORDS.get(word.lower()) or spoof_label(word)


def keys_of(column: pl.Series) -> pl.Series:
    """Return the key that each word of a column stands for, with null for a word that is not known."""
    words = pl.Enum(list(_words(column)))
    keys = pl.Series([key_of(word) for word in words.categories], dtype=KEY)
    return pl.concat([keys.gather(part.cast(words).to_physical()) for part in column.get_chunks()])


def split_labels(table: Table, of_recordings: bool = False) -> tuple[dict[str, pl.Series], list[pl.Series]]:
    """Separate a table's labels from its other columns.

    The labels are whichever of `key`, `attack` and `subset` the table has. `attack` is null except for spoofs. Words
    such as `real` and `fake` may be ids, so they mark an unnamed column as the key only in a list `of_recordings`.
    """
    column = table.named(*KEY_HEADINGS)
    if column is None:
        column = _guess_key(table, key_of if of_recordings else _KEY_WORDS.get)
    if column is None:
        return {}, table.columns
    key = keys_of(table.required(column, "key"))
    table.raise_for(key.is_null(), column, "the key {} is not target, nontarget, bonafide or spoof")
    others, labels = [other for other in table.columns if other.name != column.name], {"key": key}
    if (spoofed := key == "spoof").any():
        attack = table.named("attack") if table.names else _guess_attack(others, spoofed)
        if attack is not None:
            others = [other for other in others if other.name != attack.name]
            labels["attack"] = attack.set(~spoofed, None)
    return labels | subset_column(table), others


def subset_column(table: Table) -> dict[str, pl.Series]:
    """Return the column of ASVspoof 2021's subsets under the name `subset`, or nothing if all rows are in `eval`."""
    for column in [table.named("subset", "phase")] if table.names else table.columns[6:]:
        if column is not None and column[0] in _SUBSETS and (column != "eval").any():
            return {"subset": table.required(column, "subset")}
    return {}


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


def _guess_key(table: Table, meaning: Callable[[str], str | None]) -> pl.Series | None:
    """Find the key column of a table whose headings do not name one, or return None.

    A column of words is preferred to one of digits, which may be ids. A key of digits must be the first column, as
    in VoxCeleb, or the last.
    """
    columns = table.columns
    words = {
        at: {str(word).lower() for word in _words(column)}
        for at, column in enumerate(columns)
        if any(meaning(str(word).lower()) for word in column.gather([0, -1]))
    }
    meanings = {at: {meaning(word) for word in found if word not in "01"} for at, found in words.items()}
    for wanted in ({"target", "nontarget"}, {"bonafide", "spoof"}):
        if candidates := [at for at, found in meanings.items() if found & wanted]:
            return columns[min(reversed(candidates), key=lambda at: None in meanings[at])]
    digits = [at for at in (0, len(columns) - 1) if len(columns) > 2 and words.get(at, {""}) <= {"0", "1"}]
    if len(digits) > 1:
        raise ListError(f"{table.path}: either the first or the last column may be the key; add a header row")
    return columns[digits[0]] if digits else None


def read_protocol(path: PathLike) -> dict[str, tuple[str, str | None, str | None, str | None]]:
    """Return each id's speaker, gender, attack and subset from an ASVspoof detection protocol.

    Its lines start with `speaker id`.
    """
    table = read_table(path, ())
    labels, others = split_labels(table, of_recordings=True)
    if "key" not in labels or len(others) < 2:
        raise ListError(f"{path}: expected lines of `speaker id ... bonafide|spoof`")
    nothing = pl.Series([None] * len(others[0]), dtype=pl.String)
    genders = next((column.str.to_lowercase() for column in others[2:] if holds_genders(column)), nothing)
    attacks = labels.get("attack", nothing).fill_null("spoof").set(labels["key"] != "spoof", None)
    subsets = labels.get("subset", nothing)
    return dict(zip(others[1], zip(others[0], genders, attacks, subsets, strict=True), strict=True))


def read_enrolment(source: EnrolmentLike) -> dict[str, list[str]]:
    """Return each model's recording ids, from lines of `model id id ...`, a table with a header, or a mapping.

    A model may span several lines, and a repeated id counts once. Spellings of a model's name that have one
    `canonical_name` share their recordings.
    """
    if isinstance(source, Mapping):
        origin = "the enrolment"
        rows = [(origin, [name, *([ids] if isinstance(ids, str) else ids)]) for name, ids in source.items()]
    else:
        origin, rows = str(source), [(f"{source}, line {line}", row) for line, row in _enrolment_rows(source)]
    if not rows:
        raise ListError(f"{origin}: is empty")
    models: dict[str, dict[str, None]] = {}
    for place, (name, *ids) in rows:
        if not ids:
            raise ListError(f"{place}: the model {name!r} has no recordings")
        models.setdefault(canonical_name(str(name)), {}).update(dict.fromkeys(map(str, ids)))
    return {name: list(models[canonical_name(name)]) for name in dict.fromkeys(str(row[0]) for _, row in rows)}


def _enrolment_rows(path: PathLike) -> list[tuple[int, list[str]]]:
    """Return the rows of an enrolment list as a model followed by its ids, each after its line number."""
    lines = [line for _, line in numbered_lines(path)]
    numbered_ids = tuple(f"{name}1" for name in _RECORDING_HEADINGS)
    if table := read_ragged(lines, path, _ENROLLED_HEADINGS + _RECORDING_HEADINGS + numbered_ids):
        return _by_header(table, path)
    rows = [(at, row) for at, line in enumerate(lines, 1) if not re.match(COMMENT, line) and (row := _fields(line))]
    if all(len(row) > 2 and row[1] in ("f", "m") for _, row in rows):  # NIST's older lists give the gender next
        return [(at, [row[0], *row[2:]]) for at, row in rows]
    return rows


def _by_header(table: RaggedTable, path: PathLike) -> list[tuple[int, list[str]]]:
    """Select the model and the ids from each row of an enrolment list that has a header.

    Ids may fill several columns, as `id1` and `id2`, and may run on past the last. A field holds several ids if its
    heading is a plural, or as it would in a list with no header.
    """
    names, stems = table.names, [name.rstrip("0123456789") for name in table.names]
    model = next((names.index(name) for name in _ENROLLED_HEADINGS if name in names), None)
    heading = next((name for name in _RECORDING_HEADINGS if name in stems), None)
    if model is None or (heading is None and len(names) != 2):
        raise ListError(f"{path}: the header of an enrolment list needs the columns model and id")
    columns = [at for at, stem in enumerate(stems) if stem == heading] or [1 - model]
    side = next((names.index(name) for name in ("side", "channel") if name in names), None)
    has_lists = heading in _PLURAL_HEADINGS or table.separator == " "
    between = r"[\s,;]+" if has_lists else r"\s*,\s*" if (table.separator, len(names)) == ("\t", 2) else "\0"
    rows = [(line, row + [""] * (len(names) - len(row))) for line, row in table.rows]
    has_sides = side is not None and {row[side].lower() for _, row in rows} == {"a", "b"}
    selected = []
    for line, row in rows:
        if any(beyond := row[len(names) :]) and columns[-1] != len(names) - 1:
            raise ListError(f"{path}, line {line}: has more than {len(names)} fields")
        if not row[model]:
            raise ListError(f"{path}, line {line}: has no model")
        ids = [name for field in (*(row[at] for at in columns), *beyond) for name in re.split(between, field) if name]
        suffix = f":{row[side].lower()}" if side is not None and has_sides else ""
        selected.append((line, [row[model], *(name + suffix for name in ids)]))
    return selected


def _fields(line: str) -> list[str]:
    """Split a line of an enrolment list into its fields.

    An id may contain spaces if it is quoted or the line has tabs. After a single tab, commas may separate the ids.
    """
    fields = line.split("\t") if "\t" in line.strip() else re.findall(r'"[^"]*"|[^\s,;]+', line)
    if "\t" in line.strip() and len(fields) == 2 and '"' not in fields[1]:
        fields = [fields[0], *fields[1].split(",")]
    return [name for field in fields if (name := field.strip().strip('"'))]
