"""Decide which of a cluster's workers holds each shard, moving as few shards as possible when workers come and go."""

from collections import Counter
from collections.abc import Collection, Iterable


class Placement:
    """A placement puts each shard in a partition, and each partition on a worker.

    Sums are added within partitions first, so moving a whole partition changes no result. Shards change partition only
    when there are more workers than there have ever been, which changes results by rounding error.

    Attributes:
        partitions: The partition of each shard, by the shard's number.
        workers: The address of each partition's worker, in the order in which the partitions last moved.
    """

    def __init__(self) -> None:
        self.partitions: dict[int, int] = {}
        self.workers: dict[int, str] = {}

    def add(self, numbers: Iterable[int]) -> None:
        """Put each shard that is new in the smallest partition. There must have been a call to `rebalance`."""
        sizes = Counter(self.partitions.values())
        for number in sorted(set(numbers) - self.partitions.keys()):
            self.partitions[number] = smallest = min(range(len(self.workers)), key=sizes.__getitem__)
            sizes[smallest] += 1

    def worker_of_shard(self, number: int | None) -> str | None:
        """Return the address of the worker that holds a shard, or None for a shard with no number."""
        return None if number is None else self.workers[self.partitions[number]]

    def rebalance(self, live: Collection[str], expected: int = 0) -> None:
        """Spread the partitions over the `live` workers, with one for each of those or of the `expected` number."""
        while len(self.workers) < max(len(live), expected):
            self._add_partition()
        loads = Counter(self.workers.values())
        latest_first = list(self.workers.items())[::-1]  # a worker is likeliest to have the files of its oldest
        for partition, worker in sorted(latest_first, key=lambda item: item[1] in live):
            idlest = min(sorted(live), key=loads.__getitem__)
            if worker not in live or loads[worker] > loads[idlest] + 1:
                loads.update({worker: -1, idlest: +1})
                del self.workers[partition]
                self.workers[partition] = idlest

    def _add_partition(self) -> None:
        """Add a partition with no worker, and give it the largest ones' last shards, which a pass reaches last."""
        self.workers[new := len(self.workers)] = ""
        members: dict[int, list[int]] = {partition: [] for partition in self.workers}
        for number in sorted(self.partitions):
            members[self.partitions[number]].append(number)
        while len(largest := max(members.values(), key=len)) > len(members[new]) + 1:
            members[new].append(number := largest.pop())
            self.partitions[number] = new
