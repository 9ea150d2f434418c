"""Batches of symmetric positive definite matrices, each stored as one packed triangle.

The layout is LAPACK's rectangular full packed format: n (n + 1) / 2 numbers, on which Cholesky routines run
at full speed without unpacking. A weighted sum of such matrices is an ordinary matrix product of half the
size. SciPy's Python wrappers hold the GIL, so the routines are called through its C interface instead.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from math import isqrt

import numpy as np

from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.devices import columns, namespace, per_device

_LAYOUT = (b"T", b"L")  # LAPACK's TRANSR and UPLO


def packed_size(size: int) -> int:
    return size * (size + 1) // 2


@cache
def positions(size: int) -> Integers:
    """Where each entry of a full matrix lies in the packed one: (n, n)."""
    from scipy.linalg.lapack import dtfttr

    lower = np.tril(dtfttr(size, np.arange(packed_size(size), dtype=float), *_LAYOUT)[0]).astype(np.intp)
    return np.maximum(lower, lower.T)


def unpack(packed: Floats, leading: int | None = None) -> Floats:
    """(..., P) to (..., n, n), or to the ``leading`` rows and columns of that."""
    return columns(packed, positions(_size(packed))[:leading, :leading])


def pack(matrices: Floats) -> Floats:
    """(..., n, n) to (..., P), from the upper triangles."""
    size = matrices.shape[-1]
    return columns(matrices.reshape(*matrices.shape[:-2], size * size), _sources(size))


@cache
def _sources(size: int) -> Integers:
    return np.unique(positions(size), return_index=True)[1]


def traces(packed: Floats, leading: int | None = None) -> Floats:
    xp = namespace(packed)
    return xp.sum(packed[..., diagonal(packed)[:leading]], axis=-1, dtype=xp.float64)


def log_roots(factors: Floats) -> Floats:
    """½ log|A| (B,) in float64, given the Cholesky factor of each A."""
    xp = namespace(factors)
    return xp.sum(xp.log(factors[:, diagonal(factors)]), axis=1, dtype=xp.float64)


def diagonal(packed: Floats) -> Integers:
    """The columns of ``packed`` that hold the diagonals."""
    return positions(_size(packed)).diagonal().copy()


@per_device
def add_products(packed: Floats, factors: Floats) -> None:
    """packed[b] += factors[b]ᵀ factors[b], for ``factors`` (B, K, n)."""
    call, size, depth = _routine("sfrk", packed), _integer(_size(packed)), _integer(factors.shape[1])
    one = np.ones(1, packed.dtype).ctypes
    for matrix, factor in _addresses(packed, factors):
        call(*_LAYOUT, b"N", size, depth, one, factor, size, one, matrix)


@per_device
def factorise(packed: Floats) -> None:
    """Replace each matrix by its Cholesky factor."""
    call, size, status = _routine("pftrf", packed), _integer(_size(packed)), ctypes.c_int()
    for (matrix,) in _addresses(packed):
        call(*_LAYOUT, size, matrix, ctypes.byref(status))
        if status.value:
            raise np.linalg.LinAlgError("a matrix that should be positive definite is not")


@per_device
def solve(factors: Floats, rows: Floats) -> None:
    """Replace each of the ``rows`` (B, K, n) by A⁻¹ row, given the Cholesky factor of each A."""
    call, size, count = _routine("pftrs", factors), _integer(_size(factors)), _integer(rows.shape[1])
    status = _integer(0)
    for factor, right in _addresses(factors, rows):
        call(*_LAYOUT, size, count, factor, right, size, status)


@per_device
def whiten(factors: Floats, rows: Floats) -> None:
    """Replace each of the ``rows`` (B, K, n) by L⁻¹ row, where A = L Lᵀ."""
    call, size, count = _routine("tfsm", factors), _integer(_size(factors)), _integer(rows.shape[1])
    one = np.ones(1, factors.dtype).ctypes
    for factor, right in _addresses(factors, rows):
        call(_LAYOUT[0], b"L", _LAYOUT[1], b"N", b"N", size, count, one, factor, right, size)


@per_device
def invert(factors: Floats) -> None:
    """Replace each Cholesky factor by the inverse of its matrix."""
    call, size, status = _routine("pftri", factors), _integer(_size(factors)), _integer(0)
    for (factor,) in _addresses(factors):
        call(*_LAYOUT, size, factor, status)


def _size(packed: Floats) -> int:
    return isqrt(2 * packed.shape[-1])


def _integer(value: int) -> object:
    return ctypes.byref(ctypes.c_int(value))


def _addresses(packed: Floats, *others: Floats) -> list[tuple[ctypes.c_void_p, ...]]:
    """The address of each matrix and of its partners, once it is sure that LAPACK will stay inside them."""
    size = _size(packed)
    fitting = all(other.ndim == 3 and other.shape[::2] == (len(packed), size) for other in others)
    alike = all(array.flags.c_contiguous and array.dtype == packed.dtype for array in (packed, *others))
    if not (packed.shape[1:] == (packed_size(size),) and packed.flags.writeable and fitting and alike):
        raise ValueError("expected contiguous arrays of one type, of shapes (B, P) and (B, K, n)")
    spans = [(array.ctypes.data, array[:1].nbytes) for array in (packed, *others)]
    return [tuple(ctypes.c_void_p(start + b * step) for start, step in spans) for b in range(len(packed))]


def _routine(name: str, packed: Floats) -> Callable[..., None]:
    return _lapack({"f": "s", "d": "d"}[packed.dtype.char] + name)


@cache
def _lapack(name: str) -> Callable[..., None]:
    from numba.extending import get_cython_function_address

    return ctypes.CFUNCTYPE(None)(get_cython_function_address("scipy.linalg.cython_lapack", name))
