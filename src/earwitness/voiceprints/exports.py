"""Write and read exported voiceprints: one `.npz` file with a store's rows, and with nothing pickled."""

from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from earwitness.data.embedding_files import read_npz
from earwitness.data.file_kinds import EXPORT_FORMAT
from earwitness.model.model import Model
from earwitness.runtime.errors import DataError, StoreError
from earwitness.runtime.files import PathLike, atomic_write
from earwitness.voiceprints.enrolment import shortfall
from earwitness.voiceprints.names import plain_name
from earwitness.voiceprints.rows import Fingerprints, Row, hashes_from, speakers_of, table_of

FORMAT_VERSION = 1
_BLOBS = ("vector", "fit", "counts", "variances", "hashes", "audio")
# Each array's kind of data type, and its number of dimensions.
_ARRAYS = (
    dict.fromkeys(("format", "extractor", "model"), ("U", 0))
    | dict.fromkeys(("names", "changed"), ("U", 1))
    | {"format_version": ("i", 0), "speaker": ("i", 1), "seconds": ("f", 1), "narrow": ("b", 1), "genuine": ("f", 1)}
    | dict.fromkeys(_BLOBS, ("u", 1))
    | {f"{name}_bytes": ("i", 1) for name in _BLOBS}
)


class Export(NamedTuple):
    """An export holds what made the voiceprints, each speaker's time of the last change, and the recordings."""

    fingerprints: Fingerprints
    changed: Mapping[str, str]
    rows: list[Row]


def write_export(path: PathLike, export: Export) -> None:
    """Write a file that only its owner can read."""
    (extractor, model), changed, rows = export
    names, model_index = speakers_of(rows)
    arrays: dict[str, Any] = {
        "format": EXPORT_FORMAT,
        "format_version": FORMAT_VERSION,
        "extractor": extractor or "",
        "model": model,
        "names": names,
        "changed": [changed[name] for name in names],
        "speaker": model_index,
        "seconds": np.array([row.seconds for row in rows], float),
        "narrow": np.array([row.narrow for row in rows], bool),
        "genuine": np.array([row.genuine for row in rows], float),
    }
    for name in _BLOBS:
        blobs = [getattr(row, name) for row in rows]
        arrays[name] = np.frombuffer(b"".join(filter(None, blobs)), np.uint8)
        arrays[f"{name}_bytes"] = [-1 if blob is None else len(blob) for blob in blobs]
    with atomic_write(path, private=True) as file:
        np.savez(file, **arrays)


def read_export(path: PathLike) -> Export:
    """Read an export and check its layout. `check_rows` checks the numbers, once the model is known."""
    arrays = read_npz(path, _ARRAYS)
    if str(arrays.get("format")) != EXPORT_FORMAT:
        raise StoreError(f"{path}: is not an export of voiceprints")
    if (version := str(arrays.get("format_version", FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise StoreError(f"{path}: is in format {version:.20}, which needs a newer earwitness")
    if not arrays.keys() & {"audio", "audio_bytes"}:  # as in the exports of earlier releases
        arrays |= {"audio": np.zeros(0, np.uint8), "audio_bytes": np.full(np.size(arrays.get("speaker", ())), -1)}
    try:
        for name, layout in _ARRAYS.items():
            if not isinstance(array := arrays.get(name), np.ndarray) or (array.dtype.kind, array.ndim) != layout:
                raise ValueError(f"its array {name} is missing or of the wrong type")
        names = list(map(plain_name, arrays["names"].tolist()))
        if not names or not np.array_equal(np.unique(arrays["speaker"]), np.arange(len(names))):
            raise ValueError("its names and its recordings do not match")
        times = [datetime.fromisoformat(text).astimezone(UTC) for text in arrays["changed"].tolist()]
        changed = {name: time.isoformat(timespec="seconds") for name, time in zip(names, times, strict=True)}
        if len(changed) < len(names):
            raise ValueError("a name stands twice")
        columns = [[names[at] for at in arrays["speaker"]], arrays["seconds"].tolist(), arrays["narrow"].tolist()]
        columns.append(np.where(np.isnan(arrays["genuine"]), np.array(None), arrays["genuine"]).tolist())
        columns += [_split(arrays[name].tobytes(), arrays[f"{name}_bytes"].tolist()) for name in _BLOBS]
        rows = [Row(*values) for values in zip(*columns, strict=True)]
    except (ValueError, OverflowError) as error:
        raise StoreError(f"{path}: is a damaged export of voiceprints ({error})") from error
    return Export(Fingerprints(str(arrays["extractor"]) or None, str(arrays["model"])), changed, rows)


def check_rows(rows: list[Row], model: Model, origin: str) -> None:
    """Refuse rows that enrolment with this model's extractor could not have stored."""
    table, (names, model_index) = table_of(rows, origin), speakers_of(rows)
    hashes_from((row.hashes for row in rows), origin)
    widths = {"fit": {table.fit.shape[1]}}
    for name in ("genuine", "counts", "variances"):  # `table` lacks an array that only some rows have
        if some := [row for row in rows if getattr(row, name) is not None]:
            widths[name] = set((table if len(some) == len(rows) else table_of(some, origin)).arrays[name].shape[1:])
    expected = {"fit": len(model.extractors), "counts": sum(e.uncertainty_size for e in model.extractors)}
    is_misshapen = any(widths.get(name, {width}) != {width} for name, width in expected.items())
    if not table.has_speech.all() or (is_misshapen and all(extractor.takes_audio for extractor in model.extractors)):
        raise StoreError(f"{origin}: a voiceprint is damaged")
    for name, seconds in zip(names, np.bincount(model_index, table.seconds), strict=True):
        if cause := shortfall(f"{origin}: {name}", seconds, model.recipe.decision):
            raise DataError(cause)


def _split(data: bytes, sizes: list[int]) -> list[bytes | None]:
    """Cut bytes into blobs of these sizes, where a negative size stands for None."""
    ends = list(accumulate(max(size, 0) for size in sizes))
    if ends[-1:] != [len(data)]:
        raise ValueError("an array is not of its stated length")
    return [None if size < 0 else data[end - size : end] for size, end in zip(sizes, ends, strict=True)]
