"""Recognise the kinds of file that earwitness writes, by their content.

These checks decide whether an output may replace a file. They read only its start or its index, and they err towards
refusing: a file that is damaged or unreadable is of no kind.
"""

import csv
import gzip
import re
import zipfile
import zlib
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from earwitness.audio.htk import read_header
from earwitness.data.embedding_files import read_npz
from earwitness.data.kaldi import is_kaldi
from earwitness.runtime.errors import EarwitnessError
from earwitness.runtime.files import PathLike

MODEL_FORMAT = "earwitness-model"
EXPORT_FORMAT = "earwitness-voiceprints"
_SAMPLED_BYTES, _SAMPLED_ARRAYS = 1 << 16, 3
# Scores are written as floats, which tells them from numeric ids and from a key of ones and zeros.
_SCORE = re.compile(r"[-+]?(\d+\.\d+(e[-+]?\d+)?|\d+e[-+]?\d+|inf)")
_PAGE_START = (
    rb'<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n.*\n<title>(.+ study|Speaker .+)</title>\n<style>'
)


class FileKind(NamedTuple):
    """A kind of file has a `name` for messages, and a `test` of a file's content."""

    name: str
    test: Callable[[Path], object]

    def describes(self, path: PathLike) -> bool:
        """Return True if the file is of this kind."""
        try:
            return bool(self.test(Path(path)))
        except EarwitnessError, OSError, EOFError, csv.Error, zipfile.BadZipFile, zlib.error:
            return False


def points_into(listing: Path, archive: Path) -> bool:
    """Return True if every entry of a Kaldi scp lies in this archive, which need not exist any longer."""
    from earwitness.data.kaldi.archives import entries_of

    try:
        files = {entry.path for _, entry in entries_of(listing)}
    except EarwitnessError:
        return False
    # A list that was moved together with its archive still has the absolute path of the old folder.
    moved = {file for file in files if file.is_absolute() and file.name == archive.name and not file.exists()}
    return all(file.resolve() == archive.resolve() or (file in moved and archive.exists()) for file in files)


def _start(path: Path) -> bytes:
    """Return the first bytes of a file, decompressed if it is in gzip's format."""
    with path.open("rb") as file:
        if not (start := file.read(_SAMPLED_BYTES)).startswith(b"\x1f\x8b"):
            return start
    with gzip.open(path) as file:
        return file.read(_SAMPLED_BYTES)


def _starts_with(pattern: bytes) -> Callable[[Path], object]:
    return lambda path: re.match(pattern, _start(path))


def _is_model(path: Path) -> bool:
    import safetensors

    try:
        with safetensors.safe_open(path, "np") as file:
            return (file.metadata() or {}).get("format") == MODEL_FORMAT
    except safetensors.SafetensorError:
        return False


def _is_export(path: Path) -> bool:
    return str(read_npz(path, ["format"]).get("format")) == EXPORT_FORMAT


def _kaldi_shapes(path: Path) -> set[tuple[int, ...]]:
    """Return the shapes of the first arrays of an ark or an scp, or none if it is a list of recordings."""
    from earwitness.data.kaldi.archives import entries_of, holds_arrays

    if not (is_kaldi(path) and holds_arrays(path)):
        return set()
    return {entry.read().shape for _, entry in islice(entries_of(path), _SAMPLED_ARRAYS)}


def _is_embeddings(path: Path) -> bool:
    """Return True for an `.npz` or Parquet table of ids and embeddings, or for Kaldi vectors of one length."""
    if (start := _start(path)).startswith(b"PK\3\4"):
        with zipfile.ZipFile(path) as archive:
            return {"ids.npy", "embeddings.npy"} <= set(archive.namelist())
    if start.startswith(b"PAR1"):
        import polars as pl

        try:
            with path.open("rb") as file:
                return {"id", "embedding"} <= {name.lower().removesuffix("s") for name in pl.read_parquet_schema(file)}
        except pl.exceptions.PolarsError, pl.exceptions.PanicException:
            return False
    return [len(shape) for shape in _kaldi_shapes(path)] == [1]


def _is_features(path: Path) -> bool:
    return read_header(path) is not None or {len(shape) for shape in _kaldi_shapes(path)} == {2}


def _is_scores(path: Path) -> bool:
    """Return True if every line is a score with one or two ids, under no header or under one that names scores."""
    lines = (start := _start(path)).decode("utf-8-sig", "replace").splitlines()
    lines = list(filter(None, lines[:-1] if len(start) == _SAMPLED_BYTES else lines))
    for separator in "\t, ":
        rows = list(csv.reader(lines, delimiter=separator))
        if len(widths := set(map(len, rows))) != 1:
            continue
        has_header = rows[0][-1].lower() in ("score", "cm-score", "sasv-score")
        columns = [-1] if has_header or widths == {2} else [-1, 0] if widths == {3} else []
        if any(all(_SCORE.fullmatch(row[column]) for row in rows[has_header:]) for column in columns):
            return True
    return False


MODEL = FileKind("a model", _is_model)
EXPORT = FileKind("an export of voiceprints", _is_export)
EMBEDDINGS = FileKind("embeddings", _is_embeddings)
FEATURES = FileKind("features", _is_features)
SCORES = FileKind("scores", _is_scores)
REPORT = FileKind("a report", _starts_with(_PAGE_START))
STUDY_TABLES = FileKind("a study's tables", _starts_with(rb"(Duration|Noise|Spoofing) study\n\n"))
STUDY_RESULTS = FileKind("a study's results", _starts_with(rb"group,targets,nontargets,|task,system,attack,trials,"))
STUDY_POINTS = FileKind("a study's scatter plot", _starts_with(rb"id,attack,x,y,system\n"))
KINDS = (MODEL, EXPORT, EMBEDDINGS, FEATURES, SCORES, REPORT, STUDY_TABLES, STUDY_RESULTS, STUDY_POINTS)
