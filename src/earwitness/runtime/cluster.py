"""Run passes over a corpus on a Dask cluster.

Shards are divided into as many partitions as there are workers. Each partition is bound to a worker, which keeps its
features and statistics on disk. A pass sends its model to each worker once. A sum is added up within each partition,
and then over the partitions as a tree. Any worker can rebuild a shard's files from its audio, and a lost worker's
partitions move whole, so losing a worker costs time and changes no result.

Dask is not allowed to move a shard's task, since it would steal it from the worker that has the files. This module
therefore watches for workers that come and go, and moves the tasks itself.
"""

import io
import logging
import operator
import pickle
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from earwitness import __version__
from earwitness.runtime import temporary
from earwitness.runtime.devices import check_device_name, on_device
from earwitness.runtime.errors import AudioError, ClusterError, needing_extra
from earwitness.runtime.placement import Placement
from earwitness.runtime.progress import Advance, captured_notes, log, no_progress
from earwitness.runtime.threads import even_slices, run_task, thread_count
from earwitness.runtime.unreadable import ReadFailure, collected_read_failures

with needing_extra("cluster", "a cluster"):
    import cloudpickle
    import dask
    import distributed
    from dask.utils import parse_timedelta
    from distributed.scheduler import KilledWorker


_CONNECT_SECONDS = 15
_POLL_SECONDS = 0.5
_WAIT_SECONDS = {"queued": 86_400, "first": 600, "replacement": 60}  # for a worker, when there is none
_WAIT_SETTING = "distributed.scheduler.no-workers-timeout"
_ATTEMPTS = 4  # at a task whose worker or model is lost, with no result in between
_RETRIED_ELSEWHERE = 16  # of each worker's unreadable recordings
_LOST = "the cluster keeps losing its workers, or its scheduler has gone; a worker may need more memory"
_RECORDINGS_PER_BATCH = 192
_LOCAL_CONFIG = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.large-graph-warning-threshold": "1TB",
    # With Dask's default, glibc maps and clears every block's arrays afresh, which takes longer than their arithmetic.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}


@contextmanager
def connected(cluster: Any, device: str) -> Iterator[Cluster]:
    """Yield a `Cluster` for `"local"`, a scheduler's address, or a Dask client or cluster.

    A client that was given stays open, and one that is made here is closed afterwards.
    """
    check_device_name(device)
    with ExitStack() as stack:
        if not isinstance(client := cluster, distributed.Client):
            target = stack.enter_context(_local_cluster()) if cluster == "local" else cluster
            timeout = min(_CONNECT_SECONDS, parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")))
            try:
                client = stack.enter_context(distributed.Client(target, timeout=timeout, set_as_default=False))
            except (OSError, ValueError, TypeError) as error:
                raise ClusterError(f"cluster {cluster}: no Dask scheduler answers there ({error})") from error
        yield Cluster(client, device)


@contextmanager
def _local_cluster() -> Iterator[Any]:
    """Start a single-threaded worker for each core, with no memory limit and with every port on loopback."""
    with (
        dask.config.set(_LOCAL_CONFIG),
        temporary.releasing(name := temporary.new_name()),
        distributed.LocalCluster(
            n_workers=thread_count(),
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its status pages, which have no switch
            memory_limit=None,
            local_directory=str(temporary.claim(name)),
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        yield cluster


@dataclass(eq=False)
class _Task:
    """This class follows a task through its attempts.

    Attributes:
        arguments: What the pass's function is called with.
        place: Returns the worker that the task belongs on now, or None if any will do.
        future: Its Dask future, once it is submitted.
        worker: The worker that it was submitted to.
    """

    arguments: tuple[Any, ...]
    place: Callable[[], str | None]
    future: Any = None
    worker: str | None = None


class Cluster:
    """A cluster implements the `Workers` protocol with a Dask client, whose workers compute on `device`."""

    def __init__(self, client: Any, device: str) -> None:
        self._client, self._device, self._placement = client, device, Placement()
        self._threads: dict[str, int] = {}  # of each worker, by its address
        self._polled = 0.0  # when the workers were last listed
        self._leases: dict[str, dict[str, Any]] = {}  # futures, by temporary folder and then by worker

    def map[Result](
        self, function: Callable[..., Result], shards: Sequence[Any], *others: Sequence[Any], advance: Advance
    ) -> Iterator[Result]:
        """Yield `function(shard, *others, advance)` for each shard in order, running one task for each shard."""
        self._refresh()
        numbers = [getattr(shard, "number", None) for shard in shards]
        self._placement.add(number for number in numbers if number is not None)
        places = [partial(self._placement.worker_of_shard, number) for number in numbers]
        tasks = deque(map(_Task, zip(shards, *others, strict=True), places, strict=True))
        return self._results(function, tasks, advance)

    def sum[Result](
        self, function: Callable[[Sequence[Any], Advance], Result], shards: Sequence[Any], advance: Advance
    ) -> Result:
        """Return the sum of `function(partition, advance)` over the partitions of the shards."""
        self._refresh()
        numbers = [getattr(shard, "number", at) for at, shard in enumerate(shards)]
        self._placement.add(numbers)
        partitions = defaultdict(list)
        for number, shard in zip(numbers, shards, strict=True):
            partitions[self._placement.partitions[number]].append(shard)
        place = self._placement.workers.__getitem__
        tasks = deque(_Task((partitions[number],), partial(place, number)) for number in sorted(partitions))
        (total,) = self._results(function, tasks, advance, is_sum=True)
        return total

    @contextmanager
    def releasing(self, name: str) -> Iterator[None]:
        """Release the temporary folder `name` on every worker once the block ends, or this process dies."""
        self._leases[name] = {}
        try:
            yield
        finally:
            with suppress(OSError, RuntimeError):
                self._client.run(temporary.release, name, on_error="ignore")
            del self._leases[name]
            temporary.release(name)

    def batches(self, count: int) -> list[slice]:
        """Split `count` recordings into small batches, so that every worker thread gets an equal number."""
        self._refresh()
        return even_slices(count, _RECORDINGS_PER_BATCH, multiple=2 * sum(self._threads.values()))

    def _results[Result](
        self, function: Callable[..., Result], tasks: deque[_Task], advance: Advance, is_sum: bool = False
    ) -> Iterator[Result]:
        """Send `function` to every worker, and yield the tasks' results in order, or else their sum.

        Every unfinished task is submitted again if the model is lost with the last worker that had it.
        """
        shared, attempts, unreadable = None, 0, defaultdict[str, list[ReadFailure]](list)
        try:
            while tasks:
                try:
                    shared = shared or self._start(function, tasks, is_sum)
                    done, attempts = self._next_result(shared, tasks, is_sum), 0
                except KilledWorker:
                    raise ClusterError("one task has killed several workers; give each worker more memory") from None
                except CancelledError, distributed.comm.CommClosedError:
                    if (attempts := attempts + 1) == _ATTEMPTS:
                        raise ClusterError(_LOST) from None
                    shared = None
                    continue
                for _ in range(len(tasks) if is_sum else 1):
                    tasks.popleft()
                for worker, failure in done.unreadable:
                    _confirm_unreadable([(worker, failure)], "the calling process")
                    unreadable[worker].append(failure)
                if unreadable and not tasks:
                    self._confirm_on_workers(unreadable)
                advance(done.steps)
                for note in done.notes:
                    log.warning(note)
                yield done.result
        finally:
            self._cancel(tasks)

    def _start(self, function: Callable[..., Any], tasks: Sequence[_Task], is_sum: bool) -> _Shared:
        """Send the function to every worker, and submit all the tasks."""
        self._cancel(tasks)
        self._refresh()
        try:
            (future,) = self._client.scatter([_Pass(function, self._device)], broadcast=True, hash=False)
        except (TimeoutError, ConnectionError) as error:  # the workers went while it was being sent
            raise CancelledError from error
        self._submit(shared := _Shared(future, 0 if is_sum else 1, set(self._threads)), tasks)
        return shared

    def _next_result(self, shared: _Shared, tasks: Sequence[_Task], is_sum: bool) -> _TaskResult:
        """Wait for the first task's result or for the sum of all, and meanwhile move tasks as workers come and go.

        Another thread does the waiting, since Dask waits for ever for a task that is bound to a lost worker.
        """
        needed, losses, fetch = list(tasks) if is_sum else [tasks[0]], Counter[_Task](), None
        pool = ThreadPoolExecutor()
        try:
            while not (fetch and fetch.done()):
                if time.monotonic() > self._polled + _POLL_SECONDS:
                    self._refresh()
                if shared.workers != self._threads.keys():
                    shared.workers = set(self._threads)
                    losses.update(task for task in needed if task.worker and task.worker not in self._threads)
                    if _ATTEMPTS in losses.values():
                        raise ClusterError(_LOST)
                    self._cancel(moved := list(filter(self._is_misplaced, tasks)))
                    self._submit(shared, moved)
                    fetch = fetch if set(moved).isdisjoint(needed) else None
                fetch = fetch or pool.submit(self._added([task.future for task in needed]).result)
                wait([fetch], _POLL_SECONDS)
            return fetch.result()
        finally:
            pool.shutdown(wait=False)

    def _added(self, level: list[Any]) -> Any:
        """Return the future of the sum of some tasks' results, which the workers add up as a tree."""
        while len(level) > 1:
            pairs, unpaired = zip(level[::2], level[1::2], strict=False), level[len(level) // 2 * 2 :]
            level = [self._client.submit(_TaskResult.plus, *pair, pure=False) for pair in pairs] + unpaired
        return level[0]

    def _is_misplaced(self, task: _Task) -> bool:
        """Return True if a task's worker is lost, or the task is unfinished and now belongs on another."""
        if task.worker is None:
            return False
        return task.worker not in self._threads or (task.worker != task.place() and not task.future.done())

    def _submit(self, shared: _Shared, tasks: Sequence[_Task]) -> None:
        """Start each task in its place. It depends on its worker's leases, so that Dask keeps them while it runs."""
        for task in tasks:
            task.worker = task.place()
            leases = [by_worker[task.worker] for by_worker in self._leases.values() if task.worker in by_worker]
            arguments = shared.future, _pickled(task.arguments), shared.threads, *leases
            task.future = self._client.submit(_run, *arguments, pure=False, workers=task.worker)

    def _cancel(self, tasks: Sequence[_Task]) -> None:
        if (futures := [task.future for task in tasks if task.future]) and self._client.status == "running":
            with suppress(OSError):
                self._client.cancel(futures)

    def _confirm_on_workers(self, unreadable: dict[str, list[ReadFailure]]) -> None:
        """Have each worker try a sample of what the others could not read, as the caller may not have the audio."""
        sample = [
            (worker, failures[part.start])
            for worker, failures in unreadable.items()
            for part in even_slices(len(failures), len(failures), multiple=_RETRIED_ELSEWHERE)
        ]
        tasks = deque(
            _Task((others, f"the worker {address}"), partial(self._if_live, address))
            for address in self._threads
            if (others := [(worker, failure) for worker, failure in sample if worker != address])
        )
        deque(self._results(_confirm_unreadable, tasks, no_progress), maxlen=0)

    def _if_live(self, address: str) -> str | None:
        return address if address in self._threads else None

    def _refresh(self) -> None:
        """List the workers, and give any new one its share of the shards and its leases."""
        planned = len(getattr(self._client.cluster, "plan", ()))  # a queue's jobs may not all have started
        known, self._threads = self._threads, self._worker_threads(planned)
        self._polled = time.monotonic()
        if known.keys() != self._threads.keys():
            self._placement.rebalance(self._threads, planned)
        for name, leases in self._leases.items():
            for worker in self._threads.keys() - leases.keys():
                leases[worker] = self._client.submit(_lease, name, pure=False, workers=[worker], priority=1)
            for worker in leases.keys() - self._threads.keys():
                del leases[worker]

    def _worker_threads(self, planned: int) -> dict[str, int]:
        """Return each worker's number of threads by its address, waiting for a limited time if there is no worker."""
        default = _WAIT_SECONDS["replacement" if self._threads else "queued" if planned else "first"]
        seconds, start = parse_timedelta(dask.config.get(_WAIT_SETTING, None) or default), None
        while True:
            try:
                if self._client.status != "running":
                    raise ClusterError("the connection to the Dask scheduler is closed")
                if threads := self._client.nthreads():
                    return dict(threads)
            except OSError as error:
                raise ClusterError(f"the Dask scheduler no longer answers ({error})") from error
            if start is None:
                log.warning(f"waiting up to {seconds:,g} s for the cluster to have a worker")
                start = time.monotonic()
            elif time.monotonic() > start + seconds:
                remedy = f"start some, or set Dask's {_WAIT_SETTING} to wait longer"
                raise ClusterError(f"the cluster has had no worker for {seconds:,g} s; {remedy}")
            time.sleep(_POLL_SECONDS)


@dataclass(eq=False)
class _Shared:
    """This class holds what the tasks of a running pass have in common.

    Attributes:
        future: The future of the `_Pass`.
        threads: The number of threads for each task, or 0 for all of its worker's.
        workers: The workers that the cluster had when the tasks were last placed.
    """

    future: Any
    threads: int
    workers: set[str]


class _Pass:
    """A pass holds the function and the device that all its tasks share. A worker unpickles it once."""

    def __init__(self, function: Callable[..., Any], device: str, version: str = __version__) -> None:
        self.function, self.device, self.version = function, device, version

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled_pass, (_pickled(self.function), self.device, self.version)


def _unpickled_pass(function: bytes, device: str, version: str) -> _Pass:
    return _Pass(pickle.loads(function), device, version)


@dataclass(frozen=True)
class _TaskResult:
    """A task returns its result with its progress steps, its warnings, and the audio that its worker skipped."""

    result: Any
    steps: int
    notes: list[str]
    unreadable: list[tuple[str, ReadFailure]]

    def plus(self, other: Self) -> _TaskResult:
        return _TaskResult(*map(operator.add, vars(self).values(), vars(other).values(), strict=True))


def _run(shared: _Pass, arguments: bytes, threads: int, *leases: None) -> _TaskResult:
    """Run one task on a worker, with `threads` threads, or with all of the worker's if that is 0."""
    worker, steps = distributed.get_worker(), list[int]()
    if shared.version != __version__:
        raise ClusterError(f"the worker {worker.address} has earwitness {__version__}, not {shared.version}")
    task = worker.state.tasks[worker.get_current_task()]
    call = partial(shared.function, *pickle.loads(arguments), steps.append)
    with on_device(shared.device), captured_notes() as notes, collected_read_failures() as failures:
        result = run_task(threads or worker.state.nthreads, lambda: task.state == "cancelled", call)
    return _TaskResult(result, sum(steps), notes, [(worker.address, failure) for failure in failures])


def _lease(name: str) -> None:
    """Release a temporary folder once the worker forgets this task, as it does when the client disconnects or dies."""
    worker = distributed.get_worker()
    key = worker.get_current_task()

    def watch() -> None:
        while key in worker.state.tasks:
            time.sleep(_POLL_SECONDS)
        temporary.release(name)

    threading.Thread(target=watch, daemon=True).start()


def _confirm_unreadable(failures: Sequence[tuple[str, ReadFailure]], reader: str, _: Advance = no_progress) -> None:
    """Raise `ClusterError` if this process, the `reader`, can read any audio that a worker could not."""
    for worker, failure in failures:
        with suppress(AudioError), captured_notes():
            failure.retry()
            remedy = "every worker needs the audio at the same paths, and the same decoders"
            raise ClusterError(f"{failure.message} on the worker {worker}, but {reader} can read it; {remedy}")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """This pickler makes paths absolute, because a worker has a different working directory."""

    def reducer_override(self, value: object) -> Any:
        return (Path, (str(value.absolute()),)) if isinstance(value, Path) else super().reducer_override(value)


def _pickled(value: object) -> bytes:
    _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()
