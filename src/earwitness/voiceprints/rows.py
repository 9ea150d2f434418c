"""Convert between tables of embeddings and the rows that a store or an export holds."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from earwitness.data.embeddings import Embeddings
from earwitness.features.hashes import Hashes
from earwitness.model.model import Model
from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.errors import StoreError

_NUMBERS, _HASHES = "<f4", "<u4"


class Fingerprints(NamedTuple):
    """These fingerprints say what made some voiceprints, and so which models can score them.

    Attributes:
        extractor: The extractor's fingerprint. It is None for foreign embeddings, and in a version 1 store.
        model: The parameter fingerprint of the model as it was trained, before any recalibration or adaptation.
    """

    extractor: str | None
    model: str

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(model.provenance.extractor, model.lineage[0])

    def fit(self, model: Model) -> bool:
        """Return True if the model has this extractor or, where that is unknown, descends from this model.

        Equal sizes are not enough, since two foreign encoders of one size give vectors that cannot be compared.
        """
        return self.extractor == model.provenance.extractor if self.extractor else self.model in model.lineage

    def check(self, model: Model, origin: object) -> None:
        """Raise `StoreError` unless the model can score the voiceprints in `origin`."""
        if not self.fit(model):
            fault = "has another extractor" if self.extractor else "is not known to descend from it"
            raise StoreError(
                f"{origin}: its voiceprints were made by the model {self.model}, and {model.origin} {fault}; use that "
                "model or one calibrated or adapted from it, or run migrate, or enrol again into another store"
            )


class Row(NamedTuple):
    """A row is one enrolled recording of the speaker `name`.

    The arrays are those of `Embeddings`, as little-endian float32. `hashes` are unsigned 32-bit integers, likewise.
    `audio` is the recording as a WavPack file, if it is kept.
    """

    name: str
    seconds: float
    narrow: bool
    genuine: float | None
    vector: bytes
    fit: bytes
    counts: bytes | None
    variances: bytes | None
    hashes: bytes | None = None
    audio: bytes | None = None


def rows_of(names: Iterable[str], table: Embeddings) -> Iterator[Row]:
    """Yield a row for each embedding, given the name of each one's speaker."""
    arrays, absent = {"vector": table.vectors} | table.arrays, [None] * len(table)
    columns: list[Iterable[Any]] = [names]
    columns += [arrays[name].tolist() if name in arrays else absent for name in ("seconds", "narrow", "genuine")]
    columns += [
        to_blobs(arrays[name]) if name in arrays else absent for name in ("vector", "fit", "counts", "variances")
    ]
    columns.append(
        [row.astype(_HASHES).tobytes() or None for row in arrays["hashes"]] if "hashes" in arrays else absent
    )
    return (Row(*values) for values in zip(*columns, strict=True))


def table_of(rows: Sequence[Row], origin: str) -> Embeddings:
    """Return the rows as embeddings, with the optional arrays that all of them have, but without hashes.

    A recording that no spoof detector checked has a ratio of 0.
    """
    _, seconds, narrow, genuine, vectors, fit, counts, variances, *_ = zip(*rows, strict=True)
    return Embeddings(
        np.arange(len(rows)).astype(str),
        from_blobs(vectors, origin),
        np.array(seconds),
        counts=None if None in counts else from_blobs(counts, origin),
        variances=None if None in variances else from_blobs(variances, origin),
        fit=from_blobs(fit, origin),
        narrow=np.array(narrow, bool),
        genuine=np.array([llr or 0.0 for llr in genuine]),
        origin=origin,
    )


def hashes_from(blobs: Iterable[bytes | None], origin: str) -> Hashes:
    """Put recordings' hashes end to end, or raise `StoreError` if any blob is not a whole number of them."""
    present = [blob for blob in blobs if blob is not None]
    if not all(isinstance(blob, bytes) and len(blob) % 4 == 0 for blob in present):
        raise StoreError(f"{origin}: a voiceprint is damaged")
    return np.frombuffer(b"".join(present), _HASHES)


def speakers_of(rows: Sequence[Row]) -> tuple[list[str], Integers]:
    """Return the speakers' names in order of appearance, and each row's index among them."""
    places: dict[str, int] = {}
    model_index = np.array([places.setdefault(row.name, len(places)) for row in rows])
    return list(places), model_index


def to_blobs(array: Floats) -> Iterator[bytes]:
    return (row.tobytes() for row in array.astype(_NUMBERS, copy=False))


def from_blobs(blobs: Sequence[bytes], origin: str) -> Floats:
    """Stack blobs of one length as the rows of a matrix, or raise `StoreError` if they are anything else."""
    if {type(blob) for blob in blobs} != {bytes} or len(sizes := set(map(len, blobs))) > 1 or sizes.pop() % 4:
        raise StoreError(f"{origin}: a voiceprint is damaged")
    return np.frombuffer(b"".join(blobs), _NUMBERS).reshape(len(blobs), -1)
