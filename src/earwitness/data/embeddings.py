"""Embeddings, in memory and as files."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earwitness.data import embedding_files, kaldi
from earwitness.data.destinations import check_archive_destination
from earwitness.data.file_kinds import EMBEDDINGS
from earwitness.data.labels import canonical_name
from earwitness.runtime.arrays import Flags, Integers
from earwitness.runtime.errors import ModelError, first_few
from earwitness.runtime.files import PathLike

if TYPE_CHECKING:
    from earwitness.data.kaldi.matrices import Encoding

FORMAT_VERSION = 1
_SUFFIXES = (".npz", ".parquet")
_FINGERPRINTS = ("extractor", "detector")
_NUMBERS = ("seconds", "covariances", "variances", "counts", "fit", "narrow", "genuine")
OPTIONAL_ARRAYS = (*embedding_files.TEXT[1:], *_NUMBERS, "hashes")


class Embeddings:
    """A table of embeddings with a row for each recording, as a file holds it.

    Only ids and vectors are required. The page on formats lists the optional arrays, such as `seconds`, `speakers`
    and `covariances`. Each is a keyword argument and an attribute under its name in the file, and is None if absent.

    Args:
        ids: A distinct name (N,) for each row.
        vectors: The embeddings (N, D). A model's subsystems lie side by side.
        seconds: The duration (N,) of each recording's speech. Zero marks a recording that has none.
        speakers: Each row's speaker (N,), or an empty string where that is unknown.
        extractor: The fingerprint of the extractor that made the vectors, if earwitness did.
        detector: The fingerprint of the spoof detector that gave `genuine`, if `extractor` does not cover it.
        origin: What to call the table in messages.
        **arrays: Other optional arrays, each with N rows.

    Attributes:
        arrays: The optional arrays that the table has, by name.

    Raises:
        ModelError: An array has the wrong shape or values that are not finite, or an id is repeated.
    """

    def __init__(
        self,
        ids: ArrayLike,
        vectors: ArrayLike,
        seconds: ArrayLike | None = None,
        speakers: ArrayLike | None = None,
        *,
        extractor: str | None = None,
        detector: str | None = None,
        origin: str = "the embeddings",
        **arrays: Any,
    ) -> None:
        if unknown := sorted(arrays.keys() - OPTIONAL_ARRAYS):
            raise ModelError(f"{origin}: embeddings have no array named {first_few(unknown)}")
        given = {"ids": ids, "vectors": vectors, "seconds": seconds, "speakers": speakers} | arrays
        self.arrays = _checked({name: array for name, array in given.items() if array is not None}, origin)
        self.ids, self.vectors = self.arrays.pop("ids"), self.arrays.pop("vectors")
        self.extractor, self.detector, self.origin = extractor, detector, origin

    def __getattr__(self, name: str) -> Any:
        return self.arrays.get(name) if name in OPTIONAL_ARRAYS else object.__getattribute__(self, name)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, name: str) -> Embeddings:
        """Return a table of the one row with this id, or raise `ModelError` if there is none."""
        if not len(rows := np.flatnonzero(self.ids == name)):
            raise ModelError(f"{self.origin}: has no embedding with the id {name}")
        return self.take(rows)

    def labels(self, name: str) -> NDArray[np.str_]:
        """Return an optional array of text (N,), such as `speakers`. If it is absent, every label is empty."""
        return self.arrays[name] if name in self.arrays else np.full(len(self), "")

    @cached_property
    def has_speech(self) -> Flags:
        """Which rows (N,) have speech. Other tools write zeros for a recording that they could not embed."""
        return np.asarray(self.vectors.any(axis=1) & (self.arrays.get("seconds", 1) > 0))

    @property
    def original_rows(self) -> Integers:
        """For each row (N,), the row that `originals` names as its source, or else the row itself."""
        names = np.where(self.labels("originals") == "", self.ids, self.labels("originals"))
        order = np.argsort(self.ids)
        rows = order[np.minimum(self.ids.searchsorted(names, sorter=order), len(self) - 1)]
        if unknown := np.unique(names[(self.ids[rows] != names) | (rows[rows] != rows)]).tolist():
            raise ModelError(f"{self.origin}: these originals are missing, or versions too: {first_few(unknown)}")
        return rows

    def replace(self, **changes: Any) -> Embeddings:
        """Return a table with some of the constructor's arguments changed. None removes an optional array."""
        arguments: dict[str, Any] = self._columns() | self._fingerprints() | {"origin": self.origin}
        return Embeddings(**arguments | changes)

    def take(self, rows: Integers | slice) -> Embeddings:
        """Return a table of these rows."""
        return self.replace(**{name: array[rows] for name, array in self._columns().items()})

    @staticmethod
    def joined(parts: Sequence[Embeddings]) -> Embeddings:
        """Put tables of one model end to end, keeping the optional arrays that all of them have, and any hashes."""
        if len(parts) == 1:
            return parts[0]
        if any("hashes" in part.arrays for part in parts):
            parts = [part.replace(hashes=part.arrays.get("hashes", [()] * len(part))) for part in parts]
        columns = {name: [getattr(part, name) for part in parts] for name in parts[0]._columns()}
        shared = {name: np.concatenate(rows) for name, rows in columns.items() if all(r is not None for r in rows)}
        return parts[0].replace(**dict.fromkeys(columns) | shared)

    def save(self, path: PathLike, encoding: "Encoding" = "binary", *, force: bool = False) -> None:  # noqa: UP037
        """Write the table, whole or not at all, to a file that only its owner can read.

        Args:
            path: A file whose name ends in `.npz`, `.parquet`, `.ark` or `.scp`. Kaldi's formats keep only the ids
                and the vectors.
            encoding: For Kaldi's formats, `binary`, `text` or `compressed`.
            force: Whether to replace a file that holds something other than embeddings.

        Raises:
            EarwitnessError: The name has another ending, or the file cannot be written or is of another kind.
        """
        check_embeddings_destination(path, force=force)
        arrays = {"ids": self.ids, **self.arrays, "format_version": FORMAT_VERSION, "embeddings": self.vectors}
        arrays |= self._fingerprints()
        if (suffix := Path(path).suffix.lower()) in kaldi.SUFFIXES:
            embedding_files.write_kaldi(path, arrays, encoding)
        else:
            (embedding_files.write_npz if suffix == ".npz" else embedding_files.write_parquet)(path, arrays)

    def _fingerprints(self) -> dict[str, str]:
        return {name: value for name in _FINGERPRINTS if (value := getattr(self, name))}

    def _columns(self) -> dict[str, Any]:
        return {"ids": self.ids, "vectors": self.vectors} | self.arrays


def ragged(rows: Iterable[ArrayLike]) -> NDArray[np.object_]:
    """Return an array (N,) whose elements are arrays of 32-bit hashes, which may differ in length."""
    return np.fromiter((np.asarray(row, np.uint32) for row in rows), object)


def _checked_hashes(rows: Any, origin: str) -> NDArray[np.object_]:
    """Return `ragged(rows)`, or raise `ModelError` unless every row is a list of hashes."""
    with suppress(TypeError, ValueError):
        arrays = [np.asarray(row) for row in rows]
        if all(row.ndim == 1 and (row.dtype == np.uint32 or not len(row)) for row in arrays):
            return ragged(arrays)
    raise ModelError(f"{origin}: the hashes are not a list of unsigned 32-bit integers for each recording")


def _checked(arrays: dict[str, Any], origin: str) -> dict[str, Any]:
    """Validate a table's arrays.

    Labels become text, speakers' names get their canonical spelling, and one variance serves all of a row's dimensions.
    """
    for name, given in arrays.items():
        arrays[name] = array = _checked_hashes(given, origin) if name == "hashes" else np.asarray(given)
        if name == "hashes":
            continue
        if name in embedding_files.TEXT:
            arrays[name] = array.astype(str, copy=False)
        elif array.dtype.kind not in "fiub" or not np.isfinite(array).all():
            raise ModelError(f"{origin}: the {name} hold values that are not finite numbers")
        elif name in ("seconds", "counts", "variances") and (array < 0).any():
            raise ModelError(f"{origin}: some {name} are below zero")
    if "speakers" in arrays and not "".join(speakers := arrays["speakers"].ravel().tolist()).isascii():
        arrays["speakers"] = np.array(list(map(canonical_name, speakers))).reshape(arrays["speakers"].shape)
    if arrays["vectors"].ndim != 2 or not arrays["vectors"].size:
        raise ModelError(f"{origin}: the vectors have shape {arrays['vectors'].shape}, not (recordings, size)")
    count, size = arrays["vectors"].shape
    if "variances" in arrays and arrays["variances"].shape in ((count,), (count, 1)):
        arrays["variances"] = np.repeat(arrays["variances"].reshape(count, 1), size, axis=1)
    shapes = {"vectors": (count, size), "variances": (count, size), "covariances": (count, size, size)}
    for name, array in arrays.items():
        if array.shape != shapes.get(name, (count, *array.shape[-1:]) if name in ("counts", "fit") else (count,)):
            raise ModelError(f"{origin}: has {count} vectors, but {name} of shape {array.shape}")
    names, repeats = np.unique(arrays["ids"], return_counts=True)
    if len(names) < count:
        raise ModelError(f"{origin}: these ids stand twice: {first_few(names[repeats > 1].tolist())}")
    return arrays


def as_embeddings(data: object) -> Embeddings | None:
    """Return the embeddings that `data` is or names, or None if it is audio."""
    return read_embeddings(data) if isinstance(data, Embeddings) or is_embeddings_file(data) else None


def is_embeddings_file(data: object) -> TypeGuard[PathLike]:
    """Return True if `data` names a file of embeddings. A Kaldi archive is one if it starts with a vector."""
    suffix = Path(data).suffix.lower() if isinstance(data, str | Path) else ""
    if suffix in kaldi.SUFFIXES and isinstance(data, str | Path):
        from earwitness.data.kaldi.archives import holds_vectors

        return holds_vectors(data)
    return suffix in _SUFFIXES


def check_embeddings_destination(path: PathLike, inputs: Iterable[PathLike | None] = (), force: bool = False) -> None:
    """Raise `EarwitnessError` unless `path` has the ending of a format, and embeddings may be written there."""
    if Path(path).suffix.lower() not in _SUFFIXES + kaldi.SUFFIXES:
        raise ModelError(f"{path}: the name of an embeddings file must end in .npz, .parquet, .ark or .scp")
    check_archive_destination(path, inputs, kind=EMBEDDINGS, force=force)


def read_embeddings(path: PathLike | Embeddings) -> Embeddings:
    """Read embeddings, whichever tool wrote them.

    Args:
        path: An `.npz` or Parquet file with `ids` and `embeddings`, or a Kaldi `.ark` or `.scp` of vectors. A table
            that is already in memory is returned as it is.

    Returns:
        The table, with whichever optional arrays the file has.

    Raises:
        EarwitnessError: The file is missing, damaged, too large, or in a newer format.
    """
    if isinstance(path, Embeddings):
        return path
    known = ["ids", "embeddings", "durations", "format_version", *_FINGERPRINTS, *OPTIONAL_ARRAYS]
    if (suffix := Path(path).suffix.lower()) in kaldi.SUFFIXES:
        arrays = embedding_files.read_kaldi(path)
    else:
        read = embedding_files.read_parquet if suffix == ".parquet" else embedding_files.read_npz_table
        arrays = read(path, known)
    if (version := str(arrays.pop("format_version", FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise ModelError(f"{path}: is in format {version:.20}, which needs a newer earwitness")
    if missing := [name for name in ("ids", "embeddings") if name not in arrays]:
        raise ModelError(f"{path}: has no array named {' or '.join(missing)}")
    arrays |= {name: str(arrays[name]) for name in _FINGERPRINTS if name in arrays}
    vectors, arrays["seconds"] = arrays.pop("embeddings"), arrays.get("seconds", arrays.pop("durations", None))
    return Embeddings(vectors=vectors, **arrays, origin=str(path))
