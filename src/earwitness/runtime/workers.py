"""Choose what runs a pass over a corpus: this process's threads, or a cluster.

A pass is a function of a shard and of the progress callback `advance`. It must be a module-level function or a partial
of one, so that it can be sent to a worker. A shard that has a `number` keeps files on the worker that last processed
it, and is sent there again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from earwitness.runtime import temporary
from earwitness.runtime.devices import CPU, on_device
from earwitness.runtime.progress import Advance
from earwitness.runtime.threads import map_shards

type ClusterLike = Any  # "local", a scheduler's address, or a Dask client or cluster


class Workers(Protocol):
    """Workers run a pass over the shards of a corpus."""

    def map[Result](
        self, function: Callable[..., Result], shards: Sequence[Any], *others: Sequence[Any], advance: Advance
    ) -> Iterator[Result]:
        """Yield `function(shard, *others, advance)` for each shard and the matching items of `others`, in order."""

    def sum[Result](
        self, function: Callable[[Sequence[Any], Advance], Result], shards: Sequence[Any], advance: Advance
    ) -> Result:
        """Return `function(shards, advance)`, which must equal the sum of its results on any split of the shards."""

    def releasing(self, name: str) -> AbstractContextManager[None]:
        """Release the temporary folder `name` in every process once the block ends, or this process dies."""

    def batches(self, count: int) -> list[slice]:
        """Split `count` recordings into batches, for a function that uses whatever threads it is given."""


class Threads:
    """This class implements the `Workers` protocol with the threads of this process."""

    def map[Result](
        self, function: Callable[..., Result], shards: Sequence[Any], *others: Sequence[Any], advance: Advance
    ) -> Iterator[Result]:
        return map_shards(lambda task: function(*task, advance), list(zip(shards, *others, strict=True)), ahead=100)

    def sum[Result](
        self, function: Callable[[Sequence[Any], Advance], Result], shards: Sequence[Any], advance: Advance
    ) -> Result:
        return function(shards, advance)

    def releasing(self, name: str) -> AbstractContextManager[None]:
        return temporary.releasing(name)

    def batches(self, count: int) -> list[slice]:
        return [slice(0, count)]


_current: ContextVar[Workers] = ContextVar("workers")


def workers() -> Workers:
    """Return the workers chosen by the enclosing `running_on`, or this process's threads if there is none."""
    return _current.get(Threads())


@contextmanager
def running_on(cluster: ClusterLike | None = None, device: str | None = None) -> Iterator[None]:
    """Within the block, run passes over a corpus on `cluster` and their arithmetic on `device`.

    A cluster is `"local"`, a scheduler's address, or a Dask client. With a cluster, the device is that of its workers.
    `"local"` with a device other than `cpu` is this process's threads, since each further process would open a CUDA
    context and hold the model on the same card.
    """
    if isinstance(cluster, str) and cluster == "local" and device not in (None, CPU):
        cluster = None
    with ExitStack() as stack:
        if cluster is not None:
            from earwitness.runtime.cluster import connected

            stack.callback(_current.reset, _current.set(stack.enter_context(connected(cluster, device or CPU))))
        elif device is not None:
            stack.enter_context(on_device(device))
        yield
