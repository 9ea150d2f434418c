"""Define vectors that each carry a covariance, and pass that covariance through the back end's steps.

    linear step, x ↦ Aᵀ x            S ↦ Aᵀ S A
    length normalisation, LN         S ↦ S / |x|²
    projected, PLN                   S ↦ J S J,   J = (I − u uᵀ) / |x|,   u = x / |x|

PLN's result is singular, so no scorer inverts S alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.devices import like, namespace, to_device

type Propagation = Literal["ln", "pln"]
type Covariances = Callable[[Integers], Floats]


@dataclass(frozen=True, eq=False)
class Streamed:
    """This class holds `means` (N, D), and a function that makes the covariances (B, D, D) of any B rows on demand.

    Scoring works in the covariances' floating-point type. They may be on the current device.
    """

    means: Floats
    covariances: Covariances

    def through(self, matrix: Floats, centre: Floats) -> Self:
        """Apply x ↦ Aᵀ (x − centre), with A the `matrix`, to the means and their covariances."""

        def covariances(rows: Integers) -> Floats:
            before = to_device(self.covariances(rows))
            cast = like(matrix, before)
            return cast.T @ (before.reshape(-1, len(cast)) @ cast).reshape(len(before), *cast.shape)

        return type(self)((self.means - centre) @ matrix, covariances)

    def length_normalised(self, propagation: Propagation) -> Self:
        """Scale the means to unit length, and propagate the covariances by LN or PLN."""
        lengths = _lengths(self.means)
        units = self.means / lengths[:, None]

        def covariances(rows: Integers) -> Floats:
            xp = namespace(before := to_device(self.covariances(rows)))
            scaled = before * like(lengths[rows, None, None] ** -2, before)
            if propagation == "pln":
                # (I − u uᵀ) S (I − u uᵀ) = S − u vᵀ − v uᵀ,  with v = S u − ½ (uᵀ S u) u
                u = like(units[rows, :, None], before)
                v = scaled @ u
                v -= u * (u.mT @ v) / 2
                scaled -= xp.concat([u, v], axis=2) @ xp.concat([v, u], axis=2).mT
            return scaled

        return type(self)(units, covariances)


@dataclass(frozen=True, eq=False)
class Scaled:
    """This class holds `means` (N, D) whose covariances are `scales` (N,) times one `shape` (D, D).

    One change of basis makes all of them diagonal, so they score nearly as fast as vectors with no uncertainty.
    """

    means: Floats
    shape: Floats
    scales: Floats

    @classmethod
    def certain(cls, means: Floats) -> Self:
        """Wrap vectors that have no uncertainty."""
        return cls(means, np.zeros((means.shape[1], means.shape[1])), np.zeros(len(means)))

    def select(self, rows: Integers) -> Self:
        """Select rows that are distinct and in rising order. Nothing is copied if they are all the rows."""
        return self if len(rows) == len(self.means) else type(self)(self.means[rows], self.shape, self.scales[rows])

    def covariances(self, rows: Integers) -> Floats:
        """Return the covariances (B, D, D) of these B rows."""
        return self.scales[rows, None, None] * self.shape

    def through(self, matrix: Floats, centre: Floats) -> Self:
        """Apply x ↦ Aᵀ (x − centre), with A the `matrix`, to the means and their covariances."""
        return type(self)((self.means - centre) @ matrix, matrix.T @ self.shape @ matrix, self.scales)

    def length_normalised(self) -> Self:
        """Scale the means to unit length, and propagate the covariances by LN, which keeps their common shape."""
        lengths = _lengths(self.means)
        return type(self)(self.means / lengths[:, None], self.shape, self.scales / lengths**2)


type Uncertain = Streamed | Scaled


def oracle(vectors: Floats, ideal: Floats) -> Streamed:
    """Give each vector w the oracle's covariance, diag((w − w*)²), which only a study can know.

    w* is the `ideal` embedding, of the whole or the clean recording.
    """
    return Streamed(vectors, diagonal_covariances((vectors - ideal) ** 2))


def diagonal_covariances(variances: Floats) -> Covariances:
    """Return a function that makes diagonal covariance matrices from rows of `variances` (N, D)."""
    return lambda rows: variances[rows, None] * np.eye(variances.shape[1], dtype=variances.dtype)


def _lengths(vectors: Floats) -> Floats:
    """Return each vector's length, or 1 for a vector of zeros."""
    lengths = np.linalg.norm(vectors, axis=1)
    return np.where(lengths > 0, lengths, 1)
