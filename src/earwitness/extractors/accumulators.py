"""Define the accumulators from which a subspace is updated.

At the papers' sizes they fill most of a gigabyte, so there is not one set for each shard. A shard gives their much
smaller factors, and these are multiplied straight into one total, a tile at a time.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

from earwitness.runtime.arrays import Accumulators, Floats, Integers
from earwitness.runtime.devices import batch_size, is_tensor, to_host, zeros
from earwitness.runtime.packed import packed_size
from earwitness.runtime.threads import even_slices, for_each

_COMPONENTS_A_TASK = 32
_TILE = 1 << 20  # entries


def component_tasks(array: Floats, numbers: int, size: int = _COMPONENTS_A_TASK) -> list[slice]:
    """Cut the array's first axis into slices of `size` rows for a thread, or of as many as suit a device's memory.

    `numbers` is how many temporary values the work on one row needs there.
    """
    return even_slices(len(array), batch_size(numbers) if is_tensor(array) else size)


class Product(NamedTuple):
    """A product stands for `counts`ᵀ `moments`, from (N, C) and (N, K), before it is computed.

    It adds to these `columns` (K,) of `SubspaceAccumulators.weighted`, or to all of them.
    """

    counts: Floats
    moments: Floats
    columns: Integers | None = None

    def add_to(self, weighted: Floats, components: slice, part: slice) -> None:
        """Add one tile of the product to `weighted`, which holds these `components` only."""
        columns = part if self.columns is None else self.columns[part]
        weighted[:, columns] += self.counts[:, components].T @ self.moments[:, part]


class Terms(NamedTuple):
    """This class holds one shard's share of `SubspaceAccumulators`, with the large products not yet computed.

    The accumulators' `cross` is the product of `first` (N, C, D) and `means` (N, R).
    """

    weighted: list[Product]
    first: Floats
    means: Floats
    moment: Floats
    draws: Integers
    gain: float

    def add_to(self, weighted: Floats, cross: Floats, components: slice = slice(None)) -> None:
        """Compute the products and add them to `weighted` and `cross`, which hold these `components` only."""
        first = self.first[:, components]

        def add_cross(part: slice) -> None:
            cross[part] += (first[:, part].reshape(len(first), -1).T @ self.means).reshape(cross[part].shape)

        numbers = cross.shape[1] * (cross.shape[2] + len(first))
        tasks = [partial(add_cross, part) for part in component_tasks(cross, numbers)]
        for product in self.weighted:
            parts = component_tasks(product.moments.T, 3 * len(weighted), max(1, _TILE // len(weighted)))
            tasks += [partial(product.add_to, weighted, components, part) for part in parts]
        for_each(lambda task: task(), tasks)


@dataclass(frozen=True, eq=False)
class SubspaceAccumulators(Accumulators):
    """These accumulators hold EM's statistics over recordings i, with Mᵢ = E[w wᵀ] packed.

    Attributes:
        weighted: Σᵢ nᵢ꜀ Mᵢ, with shape (C, P).
        cross: Σᵢ fᵢ꜀ E[w]ᵀ, with shape (C, D, R).
        moment: Σ M over the draws of each block's factor, as far as that block, with shape (blocks, P).
        draws: The number of those draws (blocks,): recordings, or in JFA the groups that share a factor.
        gain: The total of `Posterior.gains`.
    """

    weighted: Floats
    cross: Floats
    moment: Floats
    draws: Integers
    gain: float

    @classmethod
    def of(cls, shards: Iterable[Terms]) -> Self:
        """Add up the terms of one shard or more."""
        terms: Terms | None
        terms = next(remaining := iter(shards))
        (_, components, size), rank = terms.first.shape, terms.means.shape[1]
        weighted = zeros((components, packed_size(rank)), terms.means)
        cross = zeros((components, size, rank), terms.means)
        moment, draws, gain = 0 * terms.moment, 0 * terms.draws, 0.0
        while terms is not None:
            terms.add_to(weighted, cross)
            moment, draws, gain = moment + terms.moment, draws + terms.draws, gain + terms.gain
            del terms  # or it would stay in memory while the next is made
            terms = next(remaining, None)
        return cls(weighted, cross, moment, draws, gain)

    def on_host(self) -> Self:
        """Return the accumulators as NumPy arrays, moving them off the GPU if they are on one."""
        return replace(self, weighted=to_host(self.weighted), cross=to_host(self.cross))
