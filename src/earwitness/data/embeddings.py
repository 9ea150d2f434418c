"""Embeddings, in memory and as files."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from earwitness.data import embedding_files, kaldi
from earwitness.data.destinations import check_destination
from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.errors import ModelError, first_few
from earwitness.runtime.files import PathLike

if TYPE_CHECKING:
    from earwitness.data.kaldi.matrices import Encoding

FORMAT_VERSION = 1
_OWN = (".npz", ".parquet")


@dataclass(frozen=True, eq=False)
class Embeddings:
    """One row a recording. A model's streams lie side by side in ``vectors``.

    ids          (N,)
    vectors      (N, D)
    seconds      (N,)        seconds of speech; 0 marks a recording that has none
    speakers     (N,)        empty where unknown, as are sessions and genders
    attacks      (N,)        empty for bona fide speech
    genuine      (N,)        the detector's log-likelihood ratio, of bona fide against spoof
    narrow       (N,)        whether the speech lacks the model's band above the telephone's
    covariances  (N, D, D)   each vector's posterior covariance, if it was asked for
    variances    (N, D)      the diagonal of one, from an extractor that gives its own; (N,) serves every dimension
    originals    (N,)        for a truncated or noisy version of another row, that row's id; otherwise empty
    conditions   (N,)        for such a version, a name for what was done to it
    counts       (N, C)      frames in each UBM component, from which the model makes the covariances again
    fit          (N, S)      mean log-likelihood of a frame under each stream's UBM
    extractor                fingerprint of the front ends and extractors that made the vectors
    """

    ids: NDArray[np.str_]
    vectors: Floats
    seconds: Floats | None = None
    speakers: NDArray[np.str_] | None = None
    covariances: Floats | None = None
    counts: Floats | None = None
    fit: Floats | None = None
    sessions: NDArray[np.str_] | None = None
    genders: NDArray[np.str_] | None = None
    narrow: NDArray[np.bool_] | None = None
    attacks: NDArray[np.str_] | None = None
    genuine: Floats | None = None
    variances: Floats | None = None
    originals: NDArray[np.str_] | None = None
    conditions: NDArray[np.str_] | None = None
    extractor: str | None = None
    origin: str = "the embeddings"

    def __post_init__(self) -> None:
        for name, array in self._rows().items():
            array = np.asarray(array)
            if name in embedding_files.TEXT:
                array = array.astype(str, copy=False)
            elif array.dtype.kind not in "fiub" or not np.isfinite(array).all():
                raise ModelError(f"{self.origin}: the {name} hold values that are not finite numbers")
            elif name in ("seconds", "counts", "variances") and (array < 0).any():
                raise ModelError(f"{self.origin}: some {name} are below zero")
            object.__setattr__(self, name, array)
        if self.vectors.ndim != 2 or not self.vectors.size:
            raise ModelError(f"{self.origin}: the vectors have shape {self.vectors.shape}, not (recordings, size)")
        count, size = self.vectors.shape
        if self.variances is not None and self.variances.shape in ((count,), (count, 1)):
            object.__setattr__(self, "variances", np.repeat(self.variances.reshape(count, 1), size, axis=1))
        shapes = {"vectors": (count, size), "variances": (count, size), "covariances": (count, size, size)}
        shapes |= {name: (count, *np.shape(getattr(self, name))[-1:]) for name in ("counts", "fit")}
        for name, array in self._rows().items():
            if array.shape != shapes.get(name, (count,)):
                raise ModelError(f"{self.origin}: has {count} vectors, but {name} of shape {array.shape}")
        names, repeats = np.unique(self.ids, return_counts=True)
        if len(names) < count:
            raise ModelError(f"{self.origin}: these ids stand twice: {first_few(names[repeats > 1].tolist())}")

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, name: str) -> "Embeddings":
        """The row of this id."""
        if not len(rows := np.flatnonzero(self.ids == name)):
            raise ModelError(f"{self.origin}: has no embedding with the id {name}")
        return self.take(rows)

    @cached_property
    def has_speech(self) -> NDArray[np.bool_]:
        """Zeros are what tools write for a recording that they could not embed."""
        return np.asarray(self.vectors.any(axis=1) & (True if self.seconds is None else self.seconds > 0))

    @property
    def original_rows(self) -> Integers:
        """The row of which each is a version, or else its own."""
        if self.originals is None:
            return np.arange(len(self))
        names, order = np.where(self.originals == "", self.ids, self.originals), np.argsort(self.ids)
        rows = order[np.minimum(self.ids.searchsorted(names, sorter=order), len(self) - 1)]
        if len(strange := np.unique(names[(self.ids[rows] != names) | (rows[rows] != rows)])):
            raise ModelError(
                f"{self.origin}: these originals are missing, or versions too: {first_few(strange.tolist())}"
            )
        return rows

    def _rows(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if not isinstance(value, str | None)}

    def take(self, rows: Integers | slice) -> "Embeddings":
        return replace(self, **{name: array[rows] for name, array in self._rows().items()})

    @classmethod
    def joined(cls, parts: Sequence["Embeddings"]) -> "Embeddings":
        """One after another. They must be from one model, and keep the arrays that they all have."""
        if len(parts) == 1:
            return parts[0]
        each_has = ({name: [getattr(part, name) for part in parts] for name in parts[0]._rows()}).items()
        arrays: dict[str, Any] = {
            name: None if any(x is None for x in own) else np.concatenate(own) for name, own in each_has
        }
        return replace(parts[0], **arrays)

    def save(self, path: PathLike, encoding: "Encoding" = "binary") -> None:
        """In the format that the name says. Kaldi's keep the vectors alone, and take an ``encoding``."""
        check_embeddings_destination(path)
        arrays = (
            self._rows()
            | {"format_version": FORMAT_VERSION}
            | ({"extractor": self.extractor} if self.extractor else {})
        )
        arrays["embeddings"] = arrays.pop("vectors")
        if (suffix := Path(path).suffix.lower()) in kaldi.SUFFIXES:
            embedding_files.write_kaldi(path, arrays, encoding)
        else:
            (embedding_files.write_npz if suffix == ".npz" else embedding_files.write_parquet)(path, arrays)


def is_embeddings_file(data: object) -> TypeGuard[PathLike]:
    """A Kaldi archive or list is one if it starts with a vector."""
    suffix = Path(data).suffix.lower() if isinstance(data, str | Path) else ""
    if suffix in kaldi.SUFFIXES and isinstance(data, str | Path):
        from earwitness.data.kaldi.archives import holds_vectors

        return holds_vectors(data)
    return suffix in _OWN


def check_embeddings_destination(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> None:
    if Path(path).suffix.lower() not in _OWN + kaldi.SUFFIXES:
        raise ModelError(f"{path}: the name of an embeddings file must end in .npz, .parquet, .ark or .scp")
    for each in {Path(path), kaldi.archive_of(path)}:
        check_destination(each, list(inputs))


def read_embeddings(path: PathLike | Embeddings) -> Embeddings:
    """Read a Kaldi archive of vectors, or an .npz or Parquet file with ``ids`` and ``embeddings``, whoever wrote it."""
    if isinstance(path, Embeddings):
        return path
    known = [
        "embeddings",
        "durations",
        "format_version",
        *(f.name for f in fields(Embeddings) if f.name not in ("vectors", "origin")),
    ]
    if (suffix := Path(path).suffix.lower()) in kaldi.SUFFIXES:
        arrays = embedding_files.read_kaldi(path)
    else:
        arrays = (embedding_files.read_parquet if suffix == ".parquet" else embedding_files.read_npz)(path, known)
    if (version := str(arrays.pop("format_version", FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise ModelError(f"{path}: is in format {version:.20}, which needs a newer earwitness")
    if missing := [name for name in ("ids", "embeddings") if name not in arrays]:
        raise ModelError(f"{path}: has no array named {' or '.join(missing)}")
    extractor = str(arrays.pop("extractor")) if "extractor" in arrays else None
    vectors, arrays["seconds"] = arrays.pop("embeddings"), arrays.get("seconds", arrays.pop("durations", None))
    return Embeddings(vectors=vectors, **arrays, extractor=extractor, origin=str(path))
