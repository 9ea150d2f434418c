"""Read and write HTK parameter files, as specified in the HTK Book's chapter on speech input and output."""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import FormatError
from earwitness.runtime.files import PathLike, atomic_write

SUFFIXES = frozenset({".htk", ".mfc", ".mfcc", ".fbk", ".fea", ".plp"})
_HEADER = "iiHH"
_TICK = 1e-7  # seconds
_USER, _FLOAT_KINDS = 9, {1, 2, 3, 4, 6, 7, 8, 9, 11}  # the others hold samples or integers
_DELTAS, _COMPRESSED, _CHECKSUM = 0o400, 0o2000, 0o10000


class Header(NamedTuple):
    """An HTK header gives the number, period, size and kind of a file's frames.

    `order` is NumPy's character for the byte order. HTK writes big-endian files unless it is configured otherwise.
    `ticks` is the frame period in units of 100 ns.
    """

    order: str
    rows: int
    ticks: int
    row_bytes: int
    kind: int

    @property
    def frame_seconds(self) -> float:
        return self.ticks * _TICK

    @property
    def has_deltas(self) -> bool:
        return bool(self.kind & _DELTAS)


def read_header(path: PathLike) -> Header | None:
    """Return the file's HTK header, or None if it has none that matches its size exactly.

    HTK has no magic number, so this match is how its files are recognised.
    """
    try:
        if not Path(path).is_file():
            return None
        with Path(path).open("rb") as file:
            start, size = file.read(12), file.seek(0, 2)
    except OSError:
        return None
    for order in "><" if len(start) == 12 else "":
        _, rows, ticks, row_bytes, kind = header = Header(order, *struct.unpack(order + _HEADER, start))
        fits = size == 12 + rows * row_bytes + 2 * bool(kind & _CHECKSUM)
        unit, least = (2, 4) if kind & _COMPRESSED else (4, 0)
        if fits and rows >= least and ticks > 0 and row_bytes and not row_bytes % unit and kind & 0o77 in _FLOAT_KINDS:
            return header
    return None


def read_htk(path: PathLike) -> Floats:
    """Read the frames (T, D) of an HTK file.

    A compressed file has a row of float scales A and a row of offsets B, then 16-bit codes x that decode as

        (x + B) / A
    """
    if (header := read_header(path)) is None:
        raise FormatError(f"{path}: is not a file of HTK features, or is not as long as its header claims")
    order, rows, _, row_bytes, kind = header
    if not kind & _COMPRESSED:
        return np.fromfile(path, f"{order}f4", rows * row_bytes // 4, offset=12).reshape(rows, row_bytes // 4)
    scales, offsets = np.fromfile(path, f"{order}f4", row_bytes, offset=12).reshape(2, -1)
    codes = np.fromfile(path, f"{order}i2", (rows - 4) * len(scales), offset=12 + 4 * row_bytes)
    with np.errstate(all="ignore"):
        return (codes.reshape(rows - 4, len(scales)) + offsets) / scales


def write_htk(path: PathLike, frames: Floats, frame_seconds: float) -> None:
    """Write frames (T, D) as the HTK kind USER, since the columns are not in the order of HTK's standard kinds."""
    with atomic_write(path, private=True) as file:
        file.write(struct.pack(f">{_HEADER}", len(frames), round(frame_seconds / _TICK), 4 * frames.shape[1], _USER))
        file.write(frames.astype(">f4").tobytes())
