"""Embeddings, in memory and as ``.npz`` files."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from earwitness.arrays import Floats, Integers
from earwitness.errors import ModelError, first_few
from earwitness.io.atomic import PathLike, atomic_write

FORMAT_VERSION = 1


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
    extractor: str | None = None
    origin: str = "the embeddings"

    def __post_init__(self) -> None:
        for name, array in self._rows().items():
            array = np.asarray(array)
            if name in ("ids", "speakers", "sessions", "genders", "attacks"):
                array = array.astype(str, copy=False)
            elif array.dtype.kind not in "fiub" or not np.isfinite(array).all():
                raise ModelError(f"{self.origin}: the {name} hold values that are not finite numbers")
            elif name in ("seconds", "counts") and (array < 0).any():
                raise ModelError(f"{self.origin}: some {name} are below zero")
            object.__setattr__(self, name, array)
        if self.vectors.ndim != 2 or not self.vectors.size:
            raise ModelError(f"{self.origin}: the vectors have shape {self.vectors.shape}, not (recordings, size)")
        count, size = self.vectors.shape
        shapes = {"vectors": (count, size), "covariances": (count, size, size)}
        shapes |= {name: (count, *np.shape(getattr(self, name))[-1:]) for name in ("counts", "fit")}
        for name, array in self._rows().items():
            if array.shape != shapes.get(name, (count,)):
                raise ModelError(f"{self.origin}: has {count} vectors, but {name} of shape {array.shape}")
        names, repeats = np.unique(self.ids, return_counts=True)
        if len(names) < count:
            raise ModelError(f"{self.origin}: these ids stand twice: {first_few(names[repeats > 1].tolist())}")

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def has_speech(self) -> NDArray[np.bool_]:
        return np.ones(len(self), bool) if self.seconds is None else self.seconds > 0

    def _rows(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if not isinstance(value, str | None)}

    def take(self, rows: Integers | slice) -> "Embeddings":
        return replace(self, **{name: array[rows] for name, array in self._rows().items()})

    @classmethod
    def joined(cls, parts: Sequence["Embeddings"]) -> "Embeddings":
        """One after another. They must be from one model, with the same arrays."""
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in parts[0]._rows()
        }
        return replace(parts[0], **arrays)

    def save(self, path: PathLike) -> None:
        check_embeddings_name(path)
        arrays = self._rows()
        arrays["embeddings"] = arrays.pop("vectors")
        if self.extractor is not None:
            arrays["extractor"] = self.extractor
        with atomic_write(path) as file:
            np.savez(file, format_version=FORMAT_VERSION, **arrays)


def is_embeddings_file(data: object) -> TypeGuard[PathLike]:
    return isinstance(data, str | Path) and Path(data).suffix.lower() == ".npz"


def check_embeddings_name(path: PathLike) -> None:
    if not is_embeddings_file(Path(path)):
        raise ModelError(f"{path}: the name of an embeddings file must end in .npz")


def read_embeddings(path: PathLike | Embeddings) -> Embeddings:
    """Read an ``.npz`` file that has ``ids`` and ``embeddings``, whoever wrote it."""
    if isinstance(path, Embeddings):
        return path
    known = [
        "embeddings",
        "format_version",
        *(f.name for f in fields(Embeddings) if f.name not in ("vectors", "origin")),
    ]
    try:
        with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in known if name in archive}
        version = int(arrays.pop("format_version", FORMAT_VERSION))
    except OSError as error:
        raise ModelError(f"{path}: {str(error.strerror or error).lower()}") from error
    except (ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise ModelError(f"{path}: is not a whole .npz file of numbers and text ({error})") from error
    if version > FORMAT_VERSION:
        raise ModelError(f"{path}: is in format {version}, which needs a newer earwitness")
    if missing := [name for name in ("ids", "embeddings") if name not in arrays]:
        raise ModelError(f"{path}: has no array named {' or '.join(missing)}")
    extractor = str(arrays.pop("extractor")) if "extractor" in arrays else None
    vectors = arrays.pop("embeddings")
    return Embeddings(vectors=vectors, **arrays, extractor=extractor, origin=str(path))
