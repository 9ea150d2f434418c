"""Running a function over shards on this process's threads. ``workers`` does the same on a cluster.

Each thread takes whole shards with BLAS held to one thread, which beats threaded BLAS on matrices this
small. Results come in the shards' order, so sums do not depend on the number of threads.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, reduce
from itertools import pairwise
from operator import iadd
from typing import Any, TypeVar

from earwitness.runtime.errors import EarwitnessError

Shard = TypeVar("Shard")
Result = TypeVar("Result")

_MANY, _BRIEF, _PATIENCE = 1000, 0.0008, 0.5  # recordings; seconds for one; seconds by which they may run over

_threads = ContextVar("threads", default=0)
_stops: ContextVar[tuple[Callable[[], bool], ...]] = ContextVar("stops", default=())


def thread_count() -> int:
    """``EARWITNESS_THREADS`` if it is set, else the cores that this process may use. Inside a shard it is 1."""
    if confined := _threads.get():
        return confined
    if chosen := os.environ.get("EARWITNESS_THREADS"):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise EarwitnessError(f"EARWITNESS_THREADS is {chosen!r}, not a whole number above 0")
        return int(chosen)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def even_slices(count: int, longest: int, multiple: int = 1) -> list[slice]:
    """Cut ``range(count)`` into near-equal parts, a multiple of ``multiple`` in number if it is long enough."""
    parts = min(count, -(-count // (longest * multiple)) * multiple)
    return [slice(*ends) for ends in pairwise(count * at // max(parts, 1) for at in range(parts + 1))]


def map_shards(function: Callable[[Shard], Result], shards: Iterable[Shard], ahead: int = 2) -> Iterator[Result]:
    """Yield ``function(shard)`` in order, with at most ``ahead`` results a thread waiting."""
    threads = thread_count()
    with _one_blas_thread.hold():
        if threads == 1 or (isinstance(shards, Sized) and len(shards) == 1):  # a thread costs as much as a short clip
            yield from map(function, shards)
            return
        pool, stop, pending = ThreadPoolExecutor(threads), threading.Event(), deque[Future[Result]]()
        try:
            for shard in shards:
                pending.append(pool.submit(copy_context().run, confined, 1, stop.is_set, function, shard))
                if len(pending) >= ahead * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


def map_recordings(function: Callable[[Shard], Result], recordings: Sequence[Shard]) -> Iterator[Result]:
    """As ``map_shards``, but many recordings stay on this thread for as long as each takes next to no time.

    Such work is mostly Python's, and threads would spend longer handing the GIL about than it takes.
    """
    done, allowance = 0, _PATIENCE
    with _one_blas_thread.hold():
        while len(recordings) > _MANY and done < len(recordings) and allowance > 0:
            start = time.perf_counter()
            result = function(recordings[done])
            if done:  # the first one also loads the libraries
                allowance = min(_PATIENCE, allowance + _BRIEF - (time.perf_counter() - start))
            done += 1
            yield result
    yield from map_shards(function, recordings[done:], ahead=32)


def confined(threads: int, stop: Callable[[], bool], function: Callable[..., Result], *arguments: object) -> Result:
    """Call it with this many threads at its disposal, until ``stop()``."""
    tokens = _threads.set(threads), _stops.set((*_stops.get(), stop))
    try:
        with _one_blas_thread.hold():
            return function(*arguments)
    finally:
        _threads.reset(tokens[0])
        _stops.reset(tokens[1])


def sum_shards(function: Callable[[Shard], Result], shards: Iterable[Shard]) -> Result:
    """Add up ``function(shard)`` over one shard or more."""
    return reduce(iadd, map_shards(function, shards))


def for_each(function: Callable[[Shard], object], shards: Iterable[Shard]) -> None:
    """With no results to hold, threads may run far ahead of one slow shard."""
    deque(map_shards(function, shards, ahead=1000), maxlen=0)


def check_not_cancelled() -> None:
    """Let a long shard stop early, once another has failed or the user has interrupted."""
    if any(stop() for stop in _stops.get()):
        raise InterruptedError


@cache
def _blas_libraries() -> Any:
    import scipy.linalg  # noqa: F401  (SciPy has its own BLAS, which must be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


class _BlasLimit:
    """The limit is global to the process, so the last of several concurrent callers must lift it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0

    @contextmanager
    def hold(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._limit = _blas_libraries().limit(limits=1, user_api="blas")
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._limit.restore_original_limits()


_one_blas_thread = _BlasLimit()
