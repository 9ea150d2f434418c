"""Vectors that each carry a covariance, and how that passes through the back end's steps.

    linear step, x ↦ Aᵀ x            S ↦ Aᵀ S A
    length normalisation, LN         S ↦ S / |x|²
    projected, PLN                   S ↦ J S J,   J = (I − u uᵀ) / |x|,   u = x / |x|

PLN's result is singular, so no scorer inverts S alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import numpy as np

from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.devices import like, namespace, to_device

Propagation: TypeAlias = Literal["ln", "pln"]
Covariances: TypeAlias = Callable[[Integers], Floats]


@dataclass(frozen=True, eq=False)
class Streamed:
    """``means`` (N, D), and a function that makes the covariances (B, D, D) of any B rows when needed.

    Scoring works in the covariances' floating-point type. They may be on the current device.
    """

    means: Floats
    covariances: Covariances

    def through(self, matrix: Floats, centre: Floats) -> Self:
        def covariances(rows: Integers) -> Floats:
            before = to_device(self.covariances(rows))
            cast = like(matrix, before)
            return cast.T @ (before.reshape(-1, len(cast)) @ cast).reshape(len(before), *cast.shape)

        return type(self)((self.means - centre) @ matrix, covariances)

    def length_normalised(self, propagation: Propagation) -> Self:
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
    """``means`` (N, D), with covariances that are ``scales`` (N,) times one ``shape`` (D, D).

    One change of basis makes all of them diagonal, so they score nearly as fast as certain vectors.
    """

    means: Floats
    shape: Floats
    scales: Floats

    @classmethod
    def certain(cls, means: Floats) -> Self:
        return cls(means, np.zeros((means.shape[1], means.shape[1])), np.zeros(len(means)))

    def covariances(self, rows: Integers) -> Floats:
        return self.scales[rows, None, None] * self.shape

    def through(self, matrix: Floats, centre: Floats) -> Self:
        return type(self)((self.means - centre) @ matrix, matrix.T @ self.shape @ matrix, self.scales)

    def length_normalised(self, propagation: Propagation) -> "Uncertain":
        if propagation == "pln":
            return Streamed(self.means, self.covariances).length_normalised(propagation)
        lengths = _lengths(self.means)
        return Scaled(self.means / lengths[:, None], self.shape, self.scales / lengths**2)


Uncertain: TypeAlias = Streamed | Scaled


def oracle(vectors: Floats, ideal: Floats) -> Streamed:
    """S = diag((w − w*)²), where w* is from the whole or the clean recording. It is for studies only."""
    return Streamed(vectors, diagonal_covariances((vectors - ideal) ** 2))


def diagonal_covariances(variances: Floats) -> Covariances:
    return lambda rows: variances[rows, None] * np.eye(variances.shape[1], dtype=variances.dtype)


def _lengths(vectors: Floats) -> Floats:
    lengths = np.linalg.norm(vectors, axis=1)
    return np.where(lengths > 0, lengths, 1)
