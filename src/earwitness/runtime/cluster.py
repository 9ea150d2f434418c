"""Passes over a corpus on a Dask cluster.

Shards are dealt once into as many lanes as there are workers, and each lane has a home, where its features and
statistics lie on disk. A pass sends its model to each worker once. A sum is added up within each lane, and then
over the lanes as a tree. Any worker can make a shard's files again from its audio, and lanes move whole, so losing
a worker costs time and changes no number.
"""

import ctypes
import io
import logging
import pickle
import platform
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from earwitness import __version__
from earwitness.runtime.devices import check_device_name, on_device
from earwitness.runtime.errors import ClusterError, needing_extra
from earwitness.runtime.progress import Advance, captured_notes, log
from earwitness.runtime.threads import confined, even_slices, thread_count
from earwitness.runtime.workers import ClusterLike

with needing_extra("cluster", "a cluster"):
    import cloudpickle
    import dask
    import distributed
    from distributed.scheduler import KilledWorker

Result = TypeVar("Result")

_CONNECT_SECONDS = 15
_ATTEMPTS = 4  # at a pass whose model was lost with a worker
_RECORDINGS_A_BATCH = 192
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def connected(cluster: ClusterLike, device: str) -> Iterator["Cluster"]:
    """A client that was given stays open, and one that is made here is closed."""
    check_device_name(device)
    with ExitStack() as stack:
        if isinstance(cluster, distributed.Client):
            client = cluster
        else:
            place = stack.enter_context(_local_cluster()) if cluster == "local" else cluster
            try:
                client = stack.enter_context(distributed.Client(place, timeout=_CONNECT_SECONDS, set_as_default=False))
            except (OSError, ValueError, TypeError) as error:
                raise ClusterError(f"cluster {cluster}: no Dask scheduler answers there ({error})") from error
        yield Cluster(client, device)


@contextmanager
def _local_cluster() -> Iterator[Any]:
    """A worker of one thread for each core, with every port on loopback. No worker is held to a share of memory."""
    quiet = {"distributed.worker.profile.enabled": False, "distributed.admin.large-graph-warning-threshold": "1TB"}
    with (
        dask.config.set(quiet),
        tempfile.TemporaryDirectory(prefix="earwitness-dask-") as folder,
        distributed.LocalCluster(
            n_workers=thread_count(),
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its status pages, which have no switch
            memory_limit=None,
            local_directory=folder,
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        yield cluster


class Cluster:
    def __init__(self, client: Any, device: str) -> None:
        self._client, self._device = client, device
        planned = len(getattr(client.cluster, "plan", ()))  # a queue's jobs may not all have started
        self._homes = [""] * max(len(self._threads()), planned)

    def map(
        self, function: Callable[..., Result], shards: Sequence[Any], *others: Sequence[Any], advance: Advance
    ) -> Iterator[Result]:
        waiting = deque(zip(shards, *others, strict=True))

        def submit(shared: Any) -> list[Any]:
            return [self._submit(shared, own, getattr(own[0], "number", None), 1) for own in waiting]

        for result in self._results(function, submit, advance):
            waiting.popleft()
            yield result

    def sum(
        self, function: Callable[[Sequence[Any], Advance], Result], shards: Sequence[Any], advance: Advance
    ) -> Result:
        lanes: dict[int, list[Any]] = {}
        for at, shard in enumerate(shards):
            lanes.setdefault(getattr(shard, "number", at) % len(self._homes), []).append(shard)

        def submit(shared: Any) -> list[Any]:
            level = [self._submit(shared, (own,), lane, 0) for lane, own in sorted(lanes.items())]
            while len(level) > 1:
                pairs = zip(level[::2], level[1::2], strict=False)
                level = [self._client.submit(_Done.plus, *pair) for pair in pairs] + level[len(level) // 2 * 2 :]
            return level

        (total,) = self._results(function, submit, advance)
        return total

    def everywhere(self, function: Callable[[], object]) -> None:
        with suppress(OSError, RuntimeError):
            self._client.run(_call, _packed(function), on_error="ignore")
        function()

    def batches(self, count: int) -> list[slice]:
        return even_slices(count, _RECORDINGS_A_BATCH, multiple=2 * sum(self._threads().values()))

    def _results(
        self, function: Callable[..., Result], submit: Callable[[Any], list[Any]], advance: Advance
    ) -> Iterator[Result]:
        """Dask runs a lost worker's tasks elsewhere. Only if the model went with it must we send that again."""
        failures = 0
        while failures < _ATTEMPTS:
            futures = deque[Any]()
            try:
                self._deal()
                (shared,) = self._client.scatter([_Pass(function, self._device)], broadcast=True, hash=False)
                futures.extend(submit(shared))
                while futures:
                    done, failures = futures.popleft().result(), 0
                    advance(done.steps)
                    for note in done.notes:
                        log.warning(note)
                    yield done.result
                return
            except KilledWorker:
                raise ClusterError("one task has killed several workers; give each worker more memory") from None
            except (CancelledError, distributed.comm.CommClosedError):
                failures += 1
            finally:
                if futures and self._client.status == "running":
                    self._client.cancel(list(futures))
        raise ClusterError("the cluster keeps losing its workers, or its scheduler has gone")

    def _submit(self, shared: Any, arguments: tuple[Any, ...], number: int | None, threads: int) -> Any:
        home = None if number is None else [self._homes[number % len(self._homes)]]
        placing = {"workers": home, "allow_other_workers": True} if home else {}
        return self._client.submit(_run, shared, _packed(arguments), threads, pure=False, **placing)

    def _deal(self) -> None:
        """Give the lanes of lost workers to those with the fewest, and a newcomer its share."""
        live = sorted(self._threads())
        for lane, home in enumerate(self._homes):
            loads = Counter(self._homes)
            idlest = min(live, key=loads.__getitem__)
            if home not in live or loads[home] > loads[idlest] + 1:
                self._homes[lane] = idlest

    def _threads(self) -> dict[str, int]:
        """Each worker's, once there is one."""
        if self._client.status != "running":
            raise ClusterError("the connection to the Dask scheduler is closed")
        while not (threads := self._client.nthreads()):
            log.warning("waiting for the cluster to have a worker")
            self._client.wait_for_workers(1)
        return dict(threads)


class _Pass:
    """What all the tasks of a pass share. A worker unpacks it once."""

    def __init__(self, function: Callable[..., Any], device: str, version: str = __version__) -> None:
        self.function, self.device, self.version = function, device, version

    def __reduce__(self) -> tuple[object, ...]:
        return _unpacked_pass, (_packed(self.function), self.device, self.version)


def _unpacked_pass(function: bytes, device: str, version: str) -> _Pass:
    return _Pass(pickle.loads(function), device, version)


@dataclass(frozen=True)
class _Done(Generic[Result]):
    """A task's result, with the progress and the notes that its caller would have seen."""

    result: Result
    steps: int
    notes: list[str]

    def plus(self, other: Self) -> "_Done[Result]":
        return _Done(self.result + other.result, self.steps + other.steps, self.notes + other.notes)  # type: ignore[operator]


def _run(shared: _Pass, arguments: bytes, threads: int) -> _Done[Any]:
    """On a worker. ``threads`` is 0 for all that it has."""
    worker, steps = distributed.get_worker(), list[int]()
    if shared.version != __version__:
        raise ClusterError(f"the worker {worker.address} has earwitness {__version__}, not {shared.version}")
    _reuse_memory()
    task = worker.state.tasks[worker.get_current_task()]
    call = partial(shared.function, *pickle.loads(arguments), steps.append)
    with on_device(shared.device), captured_notes() as notes:
        result = confined(threads or worker.state.nthreads, lambda: task.state == "cancelled", call)
    return _Done(result, sum(steps), notes)


@cache
def _reuse_memory() -> None:
    """Dask sets MALLOC_TRIM_THRESHOLD_, after which glibc maps and clears every block's arrays afresh.

    That takes longer than their arithmetic. These are the values that glibc reaches when left alone.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in [(_M_MMAP_THRESHOLD, 32 << 20), (_M_TRIM_THRESHOLD, 64 << 20)]:
            ctypes.CDLL(None).mallopt(parameter, value)


def _call(function: bytes) -> None:
    pickle.loads(function)()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A worker has another working folder, so paths travel whole."""

    def reducer_override(self, value: object) -> Any:
        return (Path, (str(value.absolute()),)) if isinstance(value, Path) else super().reducer_override(value)


def _packed(value: object) -> bytes:
    _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()
