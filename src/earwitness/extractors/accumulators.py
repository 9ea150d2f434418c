"""The sums from which a subspace is updated.

At the papers' sizes they take most of a gigabyte, so no shard gets its own. A shard gives their much smaller
factors, and these are multiplied straight into one total, a tile at a time.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

from earwitness.runtime.arrays import Accumulators, Floats, Integers
from earwitness.runtime.devices import is_tensor, to_host, zeros
from earwitness.runtime.packed import packed_size
from earwitness.runtime.threads import even_slices, for_each

_COMPONENTS_A_TASK = 32
_TILE = 1 << 20  # entries


def component_tasks(array: Floats, size: int = _COMPONENTS_A_TASK) -> list[slice]:
    """Slices of its first axis, small enough for a thread or large enough for a GPU."""
    return even_slices(len(array), size * (16 if is_tensor(array) else 1))


class Product(NamedTuple):
    """``counts``ᵀ ``moments``, from (N, C) and (N, K): these ``columns`` (K,) of ``weighted``, or all of them."""

    counts: Floats
    moments: Floats
    columns: Integers | None = None

    def add_to(self, weighted: Floats, components: slice, part: slice) -> None:
        columns = part if self.columns is None else self.columns[part]
        weighted[:, columns] += self.counts[:, components].T @ self.moments[:, part]


class Terms(NamedTuple):
    """A shard's share of ``SubspaceAccumulators``. ``cross`` is still ``first`` (N, C, D) and ``means`` (N, R)."""

    weighted: list[Product]
    first: Floats
    means: Floats
    moment: Floats
    draws: Integers
    gain: float

    def add_to(self, weighted: Floats, cross: Floats, components: slice = slice(None)) -> None:
        """``weighted`` and ``cross`` hold these components only."""
        first = self.first[:, components]

        def add_cross(part: slice) -> None:
            cross[part] += (first[:, part].reshape(len(first), -1).T @ self.means).reshape(cross[part].shape)

        tasks = [partial(add_cross, part) for part in component_tasks(cross)]
        for product in self.weighted:
            parts = component_tasks(product.moments.T, max(1, _TILE // len(weighted)))
            tasks += [partial(product.add_to, weighted, components, part) for part in parts]
        for_each(lambda task: task(), tasks)


@dataclass(frozen=True, eq=False)
class SubspaceAccumulators(Accumulators):
    """Accumulators over recordings i, with Mᵢ = E[w wᵀ] packed.

    weighted   (C, P)      Σᵢ nᵢ꜀ Mᵢ
    cross      (C, D, R)   Σᵢ fᵢ꜀ E[w]ᵀ
    moment     (blocks, P) Σ M over the draws of each block's factor, as far as that block
    draws      (blocks,)   how many there are: recordings, or in JFA the groups that share a factor
    """

    weighted: Floats
    cross: Floats
    moment: Floats
    draws: Integers
    gain: float

    @classmethod
    def of(cls, shards: Iterable[Terms]) -> Self:
        """Of one shard or more."""
        sums = None
        for terms in shards:
            if sums is None:
                (_, components, size), rank = terms.first.shape, terms.means.shape[1]
                large = (
                    zeros(shape, terms.means) for shape in [(components, packed_size(rank)), (components, size, rank)]
                )
                sums = cls(next(large), next(large), 0 * terms.moment, 0 * terms.draws, 0)
            terms.add_to(sums.weighted, sums.cross)
            sums = cls(
                sums.weighted, sums.cross, sums.moment + terms.moment, sums.draws + terms.draws, sums.gain + terms.gain
            )
            del terms  # or it would stay while the next is made
        assert sums
        return sums

    def on_host(self) -> Self:
        return replace(self, weighted=to_host(self.weighted), cross=to_host(self.cross))
