"""This module defines the protocol of one step of a condition, and helpers that draw its parameters.

The helpers return plain, rounded Python values, so that a step's `repr` is short and does not depend on NumPy's.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from earwitness.runtime.arrays import Floats


class Degradation(Protocol):
    """A degradation is an immutable set of parameters that can be applied to any number of recordings."""

    @property
    def kind(self) -> str:
        """Return the name of its family, as reports show it and as `augmentation.leave_out` lists it."""

    def __call__(self, samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
        """Return as many float32 samples, degraded. `rng` gives only what varies by recording, such as offsets."""


def uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Draw a number between `low` and `high`."""
    return round(float(rng.uniform(low, high)), 3)


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Draw a number between `low` and `high` whose logarithm is uniform."""
    return round(low * (high / low) ** float(rng.random()), 3)


def one_of[Option](rng: np.random.Generator, options: Sequence[Option]) -> Option:
    """Draw one of the options, all with the same probability."""
    return options[int(rng.integers(len(options)))]


def weighted[Option](rng: np.random.Generator, weights: Mapping[Option, float]) -> Option:
    """Draw one of the keys, with a probability in proportion to its weight."""
    limits = np.cumsum(list(weights.values()))
    return list(weights)[limits.searchsorted(rng.random() * limits[-1])]


def new_seed(rng: np.random.Generator) -> int:
    """Draw a seed that stands for something too large to store, such as a simulated impulse response."""
    return int(rng.integers(2**32))


def amplitude(decibels: float) -> np.float32:
    """Convert a gain in decibels to a factor of amplitude."""
    return np.float32(10 ** (decibels / 20))
