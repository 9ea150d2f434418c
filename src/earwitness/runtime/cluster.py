"""Run passes over a corpus on a Dask cluster.

Shards are divided once into as many partitions as there are workers. Each partition is assigned to a worker, which
keeps its features and statistics on disk. A pass sends its model to each worker once. A sum is added up within each
partition, and then over the partitions as a tree. Any worker can rebuild a shard's files from its audio, and partitions
move whole, so losing a worker costs time and changes no result.
"""

import io
import logging
import pickle
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from earwitness import __version__
from earwitness.runtime.devices import check_device_name, on_device
from earwitness.runtime.errors import ClusterError, needing_extra
from earwitness.runtime.progress import Advance, captured_notes, log
from earwitness.runtime.threads import even_slices, run_task, thread_count

with needing_extra("cluster", "a cluster"):
    import cloudpickle
    import dask
    import distributed
    from dask.utils import parse_timedelta
    from distributed.scheduler import KilledWorker

Result = TypeVar("Result")

_CONNECT_SECONDS = 15
_ATTEMPTS = 4  # at a pass whose model was lost with a worker
_RECORDINGS_PER_BATCH = 192
_LOCAL_CONFIG = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.large-graph-warning-threshold": "1TB",
    # With Dask's default, glibc maps and clears every block's arrays afresh, which takes longer than their arithmetic.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}


@contextmanager
def connected(cluster: Any, device: str) -> Iterator["Cluster"]:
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
    """A cluster implements the `Workers` protocol with a Dask client, whose workers compute on `device`."""

    def __init__(self, client: Any, device: str) -> None:
        self._client, self._device = client, device
        planned = len(getattr(client.cluster, "plan", ()))  # a queue's jobs may not all have started
        self._assignment = [""] * max(len(self._worker_threads()), planned)

    def map(
        self, function: Callable[..., Result], shards: Sequence[Any], *others: Sequence[Any], advance: Advance
    ) -> Iterator[Result]:
        """Yield `function(shard, *others, advance)` for each shard in order, running one task for each shard."""
        waiting = deque(zip(shards, *others, strict=True))

        def submit(shared: Any) -> list[Any]:
            return [self._submit(shared, arguments, getattr(arguments[0], "number", None), 1) for arguments in waiting]

        for result in self._results(function, submit, advance):
            waiting.popleft()
            yield result

    def sum(
        self, function: Callable[[Sequence[Any], Advance], Result], shards: Sequence[Any], advance: Advance
    ) -> Result:
        """Return the sum of `function(partition, advance)` over the partitions of the shards."""
        partitions: dict[int, list[Any]] = {}
        for at, shard in enumerate(shards):
            partitions.setdefault(getattr(shard, "number", at) % len(self._assignment), []).append(shard)

        def submit(shared: Any) -> list[Any]:
            level = [self._submit(shared, (partitions[number],), number, 0) for number in sorted(partitions)]
            while len(level) > 1:
                pairs, unpaired = zip(level[::2], level[1::2], strict=False), level[len(level) // 2 * 2 :]
                level = [self._client.submit(_TaskResult.plus, *pair) for pair in pairs] + unpaired
            return level

        (total,) = self._results(function, submit, advance)
        return total

    def everywhere(self, function: Callable[[], object]) -> None:
        """Call `function` on every worker that can still be reached, and then in this process."""
        with suppress(OSError, RuntimeError):
            self._client.run(_call, _pickled(function), on_error="ignore")
        function()

    def batches(self, count: int) -> list[slice]:
        """Split `count` recordings into small batches, so that every worker thread gets an equal number."""
        return even_slices(count, _RECORDINGS_PER_BATCH, multiple=2 * sum(self._worker_threads().values()))

    def _results(
        self, function: Callable[..., Result], submit: Callable[[Any], list[Any]], advance: Advance
    ) -> Iterator[Result]:
        """Send `function` to every worker, and yield the results of the tasks that `submit` starts, in order.

        Dask reruns a lost worker's tasks elsewhere. The pass is submitted again only if the model was lost with the
        worker.
        """
        failures = 0
        while failures < _ATTEMPTS:
            futures = deque[Any]()
            try:
                self._rebalance()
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
        """Start one task, preferably on the worker that is assigned the shard or partition `number`."""
        preferred = None if number is None else [self._assignment[number % len(self._assignment)]]
        placement = {"workers": preferred, "allow_other_workers": True} if preferred else {}
        return self._client.submit(_run, shared, _pickled(arguments), threads, pure=False, **placement)

    def _rebalance(self) -> None:
        """Move the partitions of lost workers to the least loaded ones, and give a new worker its share."""
        live = sorted(self._worker_threads())
        for partition, worker in enumerate(self._assignment):
            loads = Counter(self._assignment)
            idlest = min(live, key=loads.__getitem__)
            if worker not in live or loads[worker] > loads[idlest] + 1:
                self._assignment[partition] = idlest

    def _worker_threads(self) -> dict[str, int]:
        """Return each worker's number of threads by its address, waiting until there is a worker."""
        if self._client.status != "running":
            raise ClusterError("the connection to the Dask scheduler is closed")
        while not (threads := self._client.nthreads()):
            log.warning("waiting for the cluster to have a worker")
            self._client.wait_for_workers(1)
        return dict(threads)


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
    """A task returns its result with the progress steps and the warnings that it produced."""

    result: Any
    steps: int
    notes: list[str]

    def plus(self, other: Self) -> "_TaskResult":
        return _TaskResult(self.result + other.result, self.steps + other.steps, self.notes + other.notes)


def _run(shared: _Pass, arguments: bytes, threads: int) -> _TaskResult:
    """Run one task on a worker, with `threads` threads, or with all of the worker's if that is 0."""
    worker, steps = distributed.get_worker(), list[int]()
    if shared.version != __version__:
        raise ClusterError(f"the worker {worker.address} has earwitness {__version__}, not {shared.version}")
    task = worker.state.tasks[worker.get_current_task()]
    call = partial(shared.function, *pickle.loads(arguments), steps.append)
    with on_device(shared.device), captured_notes() as notes:
        result = run_task(threads or worker.state.nthreads, lambda: task.state == "cancelled", call)
    return _TaskResult(result, sum(steps), notes)


def _call(function: bytes) -> None:
    pickle.loads(function)()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """This pickler makes paths absolute, because a worker has a different working directory."""

    def reducer_override(self, value: object) -> Any:
        return (Path, (str(value.absolute()),)) if isinstance(value, Path) else super().reducer_override(value)


def _pickled(value: object) -> bytes:
    _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()
