"""Decode and encode Kaldi's vectors and matrices in text, binary and compressed form.

Every size in a header is checked against the length of the file first, so a false one allocates no memory.
"""

import io
import os
import struct
from typing import Any, BinaryIO, Literal

import numpy as np

from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import FormatError

type Encoding = Literal["binary", "text", "compressed"]

BINARY_MARK = b"\0B"
MAX_VALUES = 1 << 30
_LONGEST_LINE = 1 << 24
_PLAIN = {b"FV": ("<f4", 1), b"DV": ("<f8", 1), b"FM": ("<f4", 2), b"DM": ("<f8", 2)}
_EVEN_STEPS = {b"CM2": "<u2", b"CM3": "u1"}
_KNOTS = (0, 64, 192, 255)  # the bytes that stand for a column's minimum, quartiles and maximum


def is_binary(file: BinaryIO) -> bool:
    """Return True if binary content starts here, and if so move past its marker."""
    if (mark := file.read(2)) != BINARY_MARK:
        file.seek(-len(mark), os.SEEK_CUR)
    return mark == BINARY_MARK


def read_token(file: BinaryIO, longest: int = 4096) -> bytes:
    """Read the next word and consume the one blank after it. At the end of the file, the word is empty."""
    while (byte := file.read(1)).isspace():
        pass
    start, ahead = file.tell() - len(byte), byte + file.read(longest)
    word = ahead.split(maxsplit=1)[0] if ahead else b""
    if len(word) > longest:
        raise FormatError("is not in Kaldi's format")
    file.seek(start + min(len(word) + 1, len(ahead)))
    return word


def read_array(file: BinaryIO, binary: bool | None = None, skip: bool = False) -> Floats:
    """Read the vector or matrix that starts at the file's position.

    With `skip`, the values of a binary array are not read, and only the result's shape is meaningful.
    """
    if not (is_binary(file) if binary is None else binary):
        return _read_text(file)
    kind = read_token(file, 8)
    if kind in _PLAIN:
        dtype, dimensions = _PLAIN[kind]
        header = _unpack(file, "bi" * dimensions)
        if set(header[::2]) != {4}:
            raise FormatError("has a damaged size")
        return _values(file, np.dtype(dtype), header[1::2], skip)
    if kind != b"CM" and kind not in _EVEN_STEPS:
        raise FormatError("holds something other than a vector or a matrix of floats")
    low, span, rows, columns = _unpack(file, "ffii")
    if not abs(low) + abs(span) < 1e38:
        raise FormatError("has a damaged range")
    if kind in _EVEN_STEPS:
        steps = _values(file, np.dtype(_EVEN_STEPS[kind]), (rows, columns), skip)
        return steps if skip else low + steps * np.float32(span / np.iinfo(steps.dtype).max)
    quartiles = low + _values(file, np.dtype("<u2"), (columns, 4), False) * (span / 65535)
    codes = _values(file, np.dtype("u1"), (columns, rows), skip)
    if skip:
        return codes.T
    shares = np.stack([np.interp(np.arange(256), _KNOTS, knot) for knot in np.eye(4)]).astype(np.float32)
    return np.einsum("ck,kcr->rc", quartiles.astype(np.float32), shares[:, codes])


def encoded(array: Floats, encoding: Encoding) -> bytes:
    """Encode an array in Kaldi's format, as float32.

    Kaldi compresses only matrices. It uses one byte per value, or two if there are eight rows or fewer.
    """
    array = np.ascontiguousarray(array, "<f4")
    if encoding == "text":
        np.savetxt(text := io.BytesIO(), np.atleast_2d(array), "%.9g")
        return (b" [ " if array.ndim == 1 else b" [\n") + text.getvalue().rstrip() + b" ]\n"
    if encoding == "binary" or array.ndim == 1 or not array.size:
        sizes = b"".join(struct.pack("<bi", 4, size) for size in array.shape)
        return BINARY_MARK + (b"FV " if array.ndim == 1 else b"FM ") + sizes + array.tobytes()
    low, span = float(array.min()), float(array.max()) - float(array.min()) or 1
    header, steps = struct.pack("<ffii", low, span, *array.shape), (array.astype(float) - low) * (65535 / span)
    if len(array) <= 8:
        return BINARY_MARK + b"CM2 " + header + steps.round().astype("<u2").tobytes()
    # Each column's four knots must rise strictly.
    quartiles, ranks = np.quantile(steps, [0, 0.25, 0.75, 1], axis=0).T.round(), np.arange(4)
    quartiles = np.maximum.accumulate(np.minimum(quartiles - ranks, 65532), axis=1) + ranks
    codes = np.stack([np.interp(column, knots, _KNOTS) for column, knots in zip(steps.T, quartiles, strict=True)])
    return BINARY_MARK + b"CM " + header + quartiles.astype("<u2").tobytes() + codes.round().astype("u1").tobytes()


def _unpack(file: BinaryIO, layout: str) -> tuple[int, ...]:
    if len(data := file.read(size := struct.calcsize(f"<{layout}"))) < size:
        raise FormatError("is cut short")
    return struct.unpack(f"<{layout}", data)


def _values(file: BinaryIO, dtype: np.dtype, shape: tuple[int, ...], skip: bool) -> Any:
    """Read an array of the given shape, or skip it, after checking that the file is long enough."""
    count, start = shape[0] * (shape[1] if shape[1:] else 1), file.tell()
    claim = f"claims {' × '.join(f'{size:,}' for size in shape)} values"
    if min(shape) < 0 or max(count, *shape) > MAX_VALUES or (not count and max(shape) > 1 << 16):
        raise FormatError(f"{claim}; the limit is {MAX_VALUES:,}")
    if start + count * dtype.itemsize > file.seek(0, os.SEEK_END):
        raise FormatError(f"{claim}, but is cut short")
    file.seek(start + count * dtype.itemsize * skip)
    if skip:
        return np.broadcast_to(np.float32(0), shape)
    return np.frombuffer(file.read(count * dtype.itemsize), dtype).reshape(shape)


def _read_text(file: BinaryIO) -> Floats:
    """Read a text array. `[ 1 2 ]` is a vector, and a matrix has one line per row after the opening bracket."""
    while (line := file.readline(_LONGEST_LINE)).isspace():
        pass
    if not line.lstrip().startswith(b"["):
        raise FormatError("is not a Kaldi vector or matrix")
    lines = [line.lstrip()[1:]]
    while b"]" not in lines[-1]:
        lines.append(file.readline(_LONGEST_LINE))
        if not lines[-1]:
            raise FormatError("is cut short")
    lines[-1], _, rest = lines[-1].partition(b"]")
    file.seek(-len(rest), os.SEEK_CUR)
    try:
        rows = [np.array(line.split(), np.float64) for line in lines if line.strip()]
        return np.empty(0) if not rows else rows[0] if len(lines) == 1 else np.stack(rows)
    except ValueError:
        raise FormatError("has a value that is not a number, or rows of unequal length") from None
