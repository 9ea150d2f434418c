"""Compile with Numba the few loops that BLAS cannot do."""

import threading
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, cast

_lock = threading.Lock()


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on its first call, so that commands which need no such loop never import Numba.

    The machine code is cached on disk if there is a safe place for it, and runs without the GIL. It may reorder
    additions in order to use SIMD, but it preserves NaN and infinity. It does not check indices.
    """
    return cast(Function, update_wrapper(_LazyDispatcher(function), function))


class _LazyDispatcher:
    """This callable stands in for a Numba dispatcher, which it creates when first needed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._dispatcher: Any = None

    def __call__(self, *arguments: Any) -> Any:
        return (self._dispatcher or self._wrap())(*arguments)

    @property
    def _numba_type_(self) -> Any:
        """Return the dispatcher's type, which Numba asks for when one compiled function calls another."""
        return self._wrap()._numba_type_

    def _wrap(self) -> Any:
        """Return the Numba dispatcher, creating it only once even if several threads ask."""
        with _lock:
            import numba

            from earwitness.runtime.code_cache import CodeCache

            if self._dispatcher is None:
                reorder = {"reassoc", "contract", "nsz", "arcp"}
                dispatcher = numba.njit(self._function, nogil=True, fastmath=reorder, error_model="numpy")
                dispatcher._cache = CodeCache(self._function)
                self._dispatcher = dispatcher
        return self._dispatcher
