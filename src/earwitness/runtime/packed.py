"""Compute with batches of symmetric positive definite matrices, each stored as one packed triangle.

The layout is LAPACK's rectangular full packed format: P = n (n + 1) / 2 numbers, on which Cholesky routines run at full
speed without unpacking. A weighted sum of such matrices is an ordinary matrix product of half the size. SciPy's Python
wrappers hold the GIL, so the routines are called through its C interface instead. A GPU gains nothing from packed
triangles, so tensors are unpacked and given to PyTorch as whole matrices.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from math import isqrt

import numpy as np

from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.devices import columns, is_tensor, namespace
from earwitness.runtime.threads import blas_limit

_LAYOUT = (b"T", b"L")  # LAPACK's TRANSR and UPLO


def packed_size(size: int) -> int:
    """Return P, the number of entries in a packed matrix with `size` rows."""
    return size * (size + 1) // 2


@cache
def positions(size: int) -> Integers:
    """Return the index in the packed matrix of each entry of the full one, with shape (n, n)."""
    from scipy.linalg.lapack import dtfttr

    lower = np.tril(dtfttr(size, np.arange(packed_size(size), dtype=float), *_LAYOUT)[0]).astype(np.intp)
    return np.maximum(lower, lower.T)


def unpack(packed: Floats, leading: int | None = None) -> Floats:
    """Expand packed matrices (..., P) to full ones (..., n, n), or to their `leading` rows and columns."""
    return columns(packed, positions(_size(packed))[:leading, :leading])


def pack(matrices: Floats) -> Floats:
    """Pack the upper triangles of full matrices (..., n, n) into shape (..., P)."""
    size = matrices.shape[-1]
    return columns(matrices.reshape(*matrices.shape[:-2], size * size), _flat_positions(size))


@cache
def _flat_positions(size: int) -> Integers:
    """Return the index in the flattened full matrix of each packed entry, with shape (P,)."""
    return np.unique(positions(size), return_index=True)[1]


def traces(packed: Floats, leading: int | None = None) -> Floats:
    """Return in float64 the trace of each matrix, or of its `leading` rows and columns."""
    xp = namespace(packed)
    return xp.sum(packed[..., diagonal(packed)[:leading]], axis=-1, dtype=xp.float64)


def half_log_determinants(factors: Floats) -> Floats:
    """Return ½ log|A| in float64, with shape (B,), given the Cholesky factor of each A."""
    xp = namespace(factors)
    return xp.sum(xp.log(factors[:, diagonal(factors)]), axis=1, dtype=xp.float64)


def diagonal(packed: Floats) -> Integers:
    """Return the indices of the columns of `packed` that hold the diagonal entries."""
    return positions(_size(packed)).diagonal().copy()


def add_products(packed: Floats, factors: Floats) -> None:
    """Add `factors[b]ᵀ factors[b]` to each `packed[b]` in place, for `factors` of shape (B, K, n)."""
    if is_tensor(packed):
        packed += pack(factors.mT @ factors)
        return
    call, size, depth = _routine("sfrk", packed), _integer(_size(packed)), _integer(factors.shape[1])
    one = np.ones(1, packed.dtype).ctypes
    for matrix, factor in _addresses(packed, factors):
        call(*_LAYOUT, b"N", size, depth, one, factor, size, one, matrix)


def factorise(packed: Floats) -> None:
    """Replace each matrix by its Cholesky factor."""
    if is_tensor(packed):
        packed[...] = pack(namespace(packed).linalg.cholesky(unpack(packed), upper=True))
        return
    call, size, status = _routine("pftrf", packed), _integer(_size(packed)), ctypes.c_int()
    for (matrix,) in _addresses(packed):
        call(*_LAYOUT, size, matrix, ctypes.byref(status))
        if status.value:
            raise np.linalg.LinAlgError("a matrix that should be positive definite is not")


def solve(factors: Floats, rows: Floats) -> None:
    """Replace each of the `rows` (B, K, n) by A⁻¹ row, given the Cholesky factor of each A."""
    if is_tensor(factors):
        rows[...] = namespace(rows).cholesky_solve(rows.mT, _lower(factors)).mT
        return
    call, size, count = _routine("pftrs", factors), _integer(_size(factors)), _integer(rows.shape[1])
    status = _integer(0)
    for factor, right in _addresses(factors, rows):
        call(*_LAYOUT, size, count, factor, right, size, status)


def whiten(factors: Floats, rows: Floats) -> None:
    """Replace each of the `rows` (B, K, n) by L⁻¹ row, given the Cholesky factor L of each A = L Lᵀ."""
    if is_tensor(factors):
        rows[...] = namespace(rows).linalg.solve_triangular(_lower(factors), rows.mT, upper=False).mT
        return
    call, size, count = _routine("tfsm", factors), _integer(_size(factors)), _integer(rows.shape[1])
    one = np.ones(1, factors.dtype).ctypes
    for factor, right in _addresses(factors, rows):
        call(_LAYOUT[0], b"L", _LAYOUT[1], b"N", b"N", size, count, one, factor, right, size)


def invert(factors: Floats) -> None:
    """Replace each Cholesky factor by the inverse of its matrix."""
    if is_tensor(factors):
        factors[...] = pack(namespace(factors).cholesky_inverse(_lower(factors)))
        return
    call, size, status = _routine("pftri", factors), _integer(_size(factors)), _integer(0)
    for (factor,) in _addresses(factors):
        call(*_LAYOUT, size, factor, status)


def _lower(factors: Floats) -> Floats:
    """Unpack Cholesky factors into lower triangular matrices (B, n, n)."""
    return namespace(factors).tril(unpack(factors))


def _size(packed: Floats) -> int:
    return isqrt(2 * packed.shape[-1])


def _integer(value: int) -> object:
    return ctypes.byref(ctypes.c_int(value))


def _addresses(packed: Floats, *others: Floats) -> list[tuple[ctypes.c_void_p, ...]]:
    """Return the address of each matrix and of its operands, after checking that LAPACK will stay inside them."""
    size = _size(packed)
    fitting = all(other.ndim == 3 and other.shape[::2] == (len(packed), size) for other in others)
    alike = all(array.flags.c_contiguous and array.dtype == packed.dtype for array in (packed, *others))
    if not (packed.shape[1:] == (packed_size(size),) and packed.flags.writeable and fitting and alike):
        raise ValueError("expected contiguous arrays of one type, of shapes (B, P) and (B, K, n)")
    spans = [(array.ctypes.data, array[:1].nbytes) for array in (packed, *others)]
    return [tuple(ctypes.c_void_p(start + b * step) for start, step in spans) for b in range(len(packed))]


def _routine(name: str, packed: Floats) -> Callable[..., None]:
    """Return the LAPACK routine `name` in the precision of `packed`."""
    return _lapack({"f": "s", "d": "d"}[packed.dtype.char] + name)


@cache
def _lapack(name: str) -> Callable[..., None]:
    """Return a routine of SciPy's LAPACK as a C function, which runs without the GIL."""
    from numba.extending import get_cython_function_address

    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    blas_limit.refresh()  # that may have been the first import of SciPy's BLAS
    return ctypes.CFUNCTYPE(None)(address)
