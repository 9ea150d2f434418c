"""Who does a pass over a corpus: this process's threads, or a cluster.

A pass is a function of a shard and of ``advance``. So that it can travel, it is a module's function or a partial
of one. A shard that has a ``number`` keeps files where it was last worked on, and is sent there again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeAlias, TypeVar

from earwitness.runtime.devices import CPU, on_device
from earwitness.runtime.progress import Advance
from earwitness.runtime.threads import map_shards

Result = TypeVar("Result")
ClusterLike: TypeAlias = Any  # "local", a scheduler's address, or a Dask client or cluster


class Workers(Protocol):
    def map(
        self, function: Callable[..., Result], shards: Sequence[Any], *others: Sequence[Any], advance: Advance
    ) -> Iterator[Result]:
        """Yield ``function(shard, *others, advance)`` for each shard and its items of the others, in order."""

    def sum(
        self, function: Callable[[Sequence[Any], Advance], Result], shards: Sequence[Any], advance: Advance
    ) -> Result:
        """``function(shards, advance)``, whose results for parts of the shards must add up to it."""

    def everywhere(self, function: Callable[[], object]) -> None:
        """Call it in every process that has taken part."""

    def batches(self, count: int) -> list[slice]:
        """How to cut this many recordings for a function that runs its own threads where it has any."""


class Threads:
    def map(
        self, function: Callable[..., Result], shards: Sequence[Any], *others: Sequence[Any], advance: Advance
    ) -> Iterator[Result]:
        return map_shards(lambda own: function(*own, advance), list(zip(shards, *others, strict=True)), ahead=100)

    def sum(
        self, function: Callable[[Sequence[Any], Advance], Result], shards: Sequence[Any], advance: Advance
    ) -> Result:
        return function(shards, advance)

    def everywhere(self, function: Callable[[], object]) -> None:
        function()

    def batches(self, count: int) -> list[slice]:
        return [slice(0, count)]


_current: ContextVar[Workers] = ContextVar("workers")


def workers() -> Workers:
    return _current.get(Threads())


@contextmanager
def running_on(cluster: ClusterLike | None = None, device: str | None = None) -> Iterator[None]:
    """Within the block, passes over a corpus run on the ``cluster`` and their arithmetic on the ``device``.

    A cluster is ``"local"``, a scheduler's address, or a Dask client. The device is then its workers'.
    """
    with ExitStack() as stack:
        if cluster is not None:
            from earwitness.runtime.cluster import connected

            stack.callback(_current.reset, _current.set(stack.enter_context(connected(cluster, device or CPU))))
        elif device is not None:
            stack.enter_context(on_device(device))
        yield
