"""Define the array types, and the base classes of fitted models and of accumulated statistics."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from earwitness.runtime.devices import is_tensor

type Floats = NDArray[np.floating[Any]]
type Integers = NDArray[np.integer[Any]]
type Flags = NDArray[np.bool_]


def indices_by_label(labels: Integers) -> list[Integers]:
    """Return the indices at which each distinct label occurs, in ascending order of label."""
    if not len(labels):
        return []
    if labels.min() == labels.max():
        return [np.arange(len(labels))]
    # NumPy sorts 16-bit numbers by radix, in linear time.
    order = np.argsort(
        labels.astype(np.uint16) if 0 <= labels.min() <= labels.max() < 1 << 16 else labels, kind="stable"
    )
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


@dataclass(frozen=True, eq=False)
class Fitted:
    """A fitted model is described wholly by its fields, which are all read-only arrays."""

    def __post_init__(self) -> None:
        for name, array in self.arrays().items():
            if not is_tensor(array):
                view = np.ascontiguousarray(array).view()
                view.flags.writeable = False
                object.__setattr__(self, name, view)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the fields, since the cached properties may be many times their size."""
        return type(self), tuple(self.arrays().values())

    def arrays(self) -> dict[str, Floats]:
        """Return the model's arrays by field name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True, eq=False)
class Accumulators:
    """Accumulators are additive statistics: the sum of those of two data sets equals those of their union."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def __iadd__(self, other: Self) -> Self:
        """Add `other` in place, since the largest accumulators occupy hundreds of megabytes."""
        for field in fields(self):
            total = getattr(self, field.name)
            total += getattr(other, field.name)
            object.__setattr__(self, field.name, total)
        return self
