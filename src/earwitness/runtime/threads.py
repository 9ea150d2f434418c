"""Run a function over shards on this process's threads. The `workers` module extends this to a cluster.

Each thread processes whole shards with BLAS held to one thread, which is faster than threaded BLAS on matrices this
small. Results come in the order of the shards, so totals do not depend on the number of threads.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, reduce
from itertools import pairwise
from operator import iadd
from typing import Any

from earwitness.runtime.errors import EarwitnessError

_threads = ContextVar("threads", default=0)
_stop_conditions: ContextVar[tuple[Callable[[], bool], ...]] = ContextVar("stops", default=())


def thread_count() -> int:
    """Return the number of threads to use.

    This is `EARWITNESS_THREADS` if it is set, and otherwise the number of cores that this process may use. Inside a
    shard it is 1.
    """
    if limit := _threads.get():
        return limit
    if chosen := os.environ.get("EARWITNESS_THREADS"):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise EarwitnessError(f"EARWITNESS_THREADS is {chosen!r}, not a whole number above 0")
        return int(chosen)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_single_threaded() -> bool:
    """Return True if this process is limited to one thread, and this is not a task of a pool or a cluster."""
    return not _threads.get() and thread_count() == 1


def even_slices(count: int, longest: int, multiple: int = 1) -> list[slice]:
    """Split `range(count)` into nearly equal slices of at most `longest` items.

    The number of slices is a multiple of `multiple`, if there are enough items.
    """
    parts = min(count, -(-count // (longest * multiple)) * multiple)
    return [slice(*ends) for ends in pairwise(count * at // max(parts, 1) for at in range(parts + 1))]


def map_shards[Shard, Result](
    function: Callable[[Shard], Result], shards: Iterable[Shard], ahead: int = 2
) -> Iterator[Result]:
    """Yield `function(shard)` for each shard in order, with at most `ahead` results waiting for each thread."""
    threads = thread_count()
    is_inline = threads == 1 or (isinstance(shards, Sized) and len(shards) == 1)  # a thread costs as much as a clip
    with blas_limit.hold(for_other_threads=not is_inline):
        if is_inline:
            yield from map(function, shards)
            return
        pool, stop, pending = ThreadPoolExecutor(threads), threading.Event(), deque[Future[Result]]()
        try:
            for shard in shards:
                pending.append(pool.submit(copy_context().run, run_task, 1, stop.is_set, function, shard))
                if len(pending) >= ahead * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


def map_recordings[Shard, Result](function: Callable[[Shard], Result], recordings: Sequence[Shard]) -> Iterator[Result]:
    """Yield `function(recording)` for each recording in order, on several threads unless all are brief.

    A recording is brief if its `is_brief`, or that of its `audio`, is true. Work on brief recordings is mostly Python
    code, and threads would lose more time in passing the GIL to each other than they gain.
    """
    if all(getattr(getattr(recording, "audio", recording), "is_brief", False) for recording in recordings):
        with blas_limit.hold():
            yield from map(function, recordings)
    else:
        yield from map_shards(function, recordings, ahead=32)


def run_task[Result](
    threads: int, stop: Callable[[], bool], function: Callable[..., Result], *arguments: object
) -> Result:
    """Call `function(*arguments)` with `thread_count` set to `threads` and BLAS held to one thread.

    Within the call, `check_not_cancelled` raises once `stop()` is true.
    """
    tokens = _threads.set(threads), _stop_conditions.set((*_stop_conditions.get(), stop))
    try:
        with blas_limit.hold(for_other_threads=True):
            return function(*arguments)
    finally:
        _threads.reset(tokens[0])
        _stop_conditions.reset(tokens[1])


def sum_shards[Shard, Result](function: Callable[[Shard], Result], shards: Iterable[Shard]) -> Result:
    """Return the sum of `function(shard)` over the shards, of which there must be at least one."""
    return reduce(iadd, map_shards(function, shards))


def for_each[Shard](function: Callable[[Shard], object], shards: Iterable[Shard]) -> None:
    """Call `function` on every shard and discard the results, so that threads may run far ahead of a slow shard."""
    deque(map_shards(function, shards, ahead=1000), maxlen=0)


def check_not_cancelled() -> None:
    """Raise `InterruptedError` if another shard has failed or the user has interrupted, so a long shard can stop."""
    if any(stop() for stop in _stop_conditions.get()):
        raise InterruptedError


@cache
def _blas_libraries(has_scipy: bool) -> Any:
    """Find the loaded BLAS libraries. The search is slow, so it is done once before SciPy is loaded and once after."""
    import numpy  # noqa: F401  (its BLAS must be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


class _BlasLimit:
    """A limit of one thread on every loaded BLAS library.

    The limit is global to the process, so the last of several concurrent holders lifts it. SciPy has its own BLAS,
    which is slow to import and so is seldom loaded here. If it is loaded during a hold, the limit reaches it at the
    next `hold` or `refresh`.
    """

    def __init__(self) -> None:
        self._lock, self._limits = threading.Lock(), ExitStack()
        self._holders = 0
        self._limited: object = None

    @contextmanager
    def hold(self, for_other_threads: bool = False) -> Iterator[None]:
        """Hold BLAS to one thread within the block.

        If other threads will work under the hold, SciPy's BLAS is loaded first. They could not limit it themselves,
        since threadpoolctl heeds only the first thread that set a limit on OpenBLAS.
        """
        if for_other_threads:
            import scipy.linalg.cython_lapack  # noqa: F401
        self.refresh(+1)
        try:
            yield
        finally:
            self.refresh(-1)

    def refresh(self, new_holders: int = 0) -> None:
        """Limit every library that is now loaded if there is a holder, and otherwise restore their thread counts."""
        with self._lock:
            self._holders += new_holders
            libraries = _blas_libraries("scipy.linalg.cython_lapack" in sys.modules) if self._holders else None
            if libraries is None:
                self._limits.close()
            elif libraries is not self._limited:
                self._limits.enter_context(libraries.limit(limits=1))
            self._limited = libraries


blas_limit = _BlasLimit()
