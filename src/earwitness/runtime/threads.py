"""Run a function over shards on this process's threads. The `workers` module extends this to a cluster.

Each thread processes whole shards with BLAS held to one thread, which is faster than threaded BLAS on matrices this
small. Results come in the order of the shards, so totals do not depend on the number of threads.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, reduce
from itertools import pairwise
from operator import iadd
from typing import Any, TypeVar

from earwitness.runtime.errors import EarwitnessError

Shard = TypeVar("Shard")
Result = TypeVar("Result")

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


def even_slices(count: int, longest: int, multiple: int = 1) -> list[slice]:
    """Split `range(count)` into nearly equal slices of at most `longest` items.

    The number of slices is a multiple of `multiple`, if there are enough items.
    """
    parts = min(count, -(-count // (longest * multiple)) * multiple)
    return [slice(*ends) for ends in pairwise(count * at // max(parts, 1) for at in range(parts + 1))]


def map_shards(function: Callable[[Shard], Result], shards: Iterable[Shard], ahead: int = 2) -> Iterator[Result]:
    """Yield `function(shard)` for each shard in order, with at most `ahead` results waiting for each thread."""
    threads = thread_count()
    with blas_limit.hold():
        if threads == 1 or (isinstance(shards, Sized) and len(shards) == 1):  # a thread costs as much as a short clip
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


def map_recordings(function: Callable[[Shard], Result], recordings: Sequence[Shard]) -> Iterator[Result]:
    """Yield `function(recording)` for each recording in order, on several threads unless all are brief.

    A recording is brief if its `is_brief`, or that of its `audio`, is true. Work on brief recordings is mostly Python
    code, and threads would lose more time in passing the GIL to each other than they gain.
    """
    if all(getattr(getattr(recording, "audio", recording), "is_brief", False) for recording in recordings):
        with blas_limit.hold():
            yield from map(function, recordings)
    else:
        yield from map_shards(function, recordings, ahead=32)


def run_task(threads: int, stop: Callable[[], bool], function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function(*arguments)` with `thread_count` set to `threads` and BLAS held to one thread.

    Within the call, `check_not_cancelled` raises once `stop()` is true.
    """
    tokens = _threads.set(threads), _stop_conditions.set((*_stop_conditions.get(), stop))
    try:
        with blas_limit.hold():
            return function(*arguments)
    finally:
        _threads.reset(tokens[0])
        _stop_conditions.reset(tokens[1])


def sum_shards(function: Callable[[Shard], Result], shards: Iterable[Shard]) -> Result:
    """Return the sum of `function(shard)` over the shards, of which there must be at least one."""
    return reduce(iadd, map_shards(function, shards))


def for_each(function: Callable[[Shard], object], shards: Iterable[Shard]) -> None:
    """Call `function` on every shard and discard the results, so that threads may run far ahead of a slow shard."""
    deque(map_shards(function, shards, ahead=1000), maxlen=0)


def check_not_cancelled() -> None:
    """Raise `InterruptedError` if another shard has failed or the user has interrupted, so a long shard can stop."""
    if any(stop() for stop in _stop_conditions.get()):
        raise InterruptedError


@cache
def _blas_libraries() -> Any:
    """Load and find NumPy's BLAS and SciPy's.

    SciPy's cannot wait until a shard needs it, because threadpoolctl ignores a limit on OpenBLAS from any thread but
    the first that set one.
    """
    import scipy.linalg  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


class _BlasLimit:
    """A limit of one thread on BLAS. It is global to the process, so the last of its holders lifts it."""

    def __init__(self) -> None:
        self._lock, self._limits, self._holders = threading.Lock(), ExitStack(), 0

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Hold BLAS to one thread within the block."""
        with self._lock:
            if not self._holders:
                self._limits.enter_context(_blas_libraries().limit(limits=1))
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._limits.close()


blas_limit = _BlasLimit()
