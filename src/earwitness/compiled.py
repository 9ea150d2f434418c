"""Numba, for the few loops that BLAS cannot do."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_lock = threading.Lock()


def compiled(function: Function) -> Function:
    """Compile on first call, so that commands which need no loop never import Numba.

    The machine code is cached on disk and runs without the GIL. It may reorder sums, in order to use SIMD,
    but keeps NaN and infinity. It does not check indices, and it cannot call other ``compiled`` functions.
    """
    kernel: Callable[..., Any] | None = None

    @wraps(function)
    def call(*arguments: Any) -> Any:
        nonlocal kernel
        if kernel is None:
            with _lock:
                import numba

                options = {"nogil": True, "cache": True, "fastmath": {"reassoc", "contract", "nsz", "arcp"}}
                kernel = kernel or numba.njit(function, error_model="numpy", **options)
        return kernel(*arguments)

    return cast(Function, call)
