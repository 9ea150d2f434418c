"""Array types, and the base of every fitted model."""

from dataclasses import dataclass, fields
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]
Integers: TypeAlias = NDArray[np.integer[Any]]
Flags: TypeAlias = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Fitted:
    """A model that is wholly described by its fields, all of them read-only arrays."""

    def __post_init__(self) -> None:
        for name, array in self.arrays().items():
            view = np.ascontiguousarray(array).view()
            view.flags.writeable = False
            object.__setattr__(self, name, view)

    def arrays(self) -> dict[str, Floats]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True, eq=False)
class Sums:
    """Statistics that add: those of two sets of data, summed, are those of their union."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def __iadd__(self, other: Self) -> Self:
        """Add without copying, since the largest sums take hundreds of megabytes."""
        for field in fields(self):
            total = getattr(self, field.name)
            total += getattr(other, field.name)
            object.__setattr__(self, field.name, total)
        return self
