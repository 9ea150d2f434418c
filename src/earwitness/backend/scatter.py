"""Collect the statistics of labelled vectors, and provide the covariance algebra that LDA, WCCN and PLDA share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from earwitness.runtime.arrays import Floats, Integers, indices_by_label
from earwitness.runtime.errors import DataError

_ROWS_AT_A_TIME = 4096


@dataclass(frozen=True, eq=False)
class Scatter:
    """A scatter holds all that a Gaussian back end needs to know of N vectors from S speakers.

    Attributes:
        counts: The number of vectors of each speaker (S,).
        means: Each speaker's mean (S, D).
        residual: Σᵢ (xᵢ − mᵢ)(xᵢ − mᵢ)ᵀ, where mᵢ is the mean of the speaker of xᵢ, with shape (D, D).
    """

    counts: Integers
    means: Floats
    residual: Floats

    @classmethod
    def of(cls, vectors: Floats, speakers: ArrayLike, transform: Callable[[Floats], Floats] = np.asarray) -> Self:
        """Collect the statistics of labelled vectors.

        Args:
            vectors: The vectors (N, D).
            speakers: Each vector's speaker (N,), as names or numbers.
            transform: A function applied to the vectors first, a few speakers at a time.

        Returns:
            The statistics of `transform(vectors)`, with speakers in sorted order.

        Raises:
            DataError: If the labels and vectors differ in number, there are fewer than two speakers, or no
                speaker has two vectors that differ.
        """
        _, labels, counts = np.unique(speakers, return_inverse=True, return_counts=True)
        if len(labels) != len(vectors):
            raise DataError(f"there are {len(vectors)} vectors but {len(labels)} speaker labels")
        check_speakers(counts)
        order, edges, means, residual = np.argsort(labels, kind="stable"), np.r_[0, counts.cumsum()], [], 0.0
        for group in indices_by_label(edges[:-1] // _ROWS_AT_A_TIME):
            rows = order[edges[group[0]] : edges[group[-1] + 1]]
            transformed, speaker_index = transform(vectors[rows]), labels[rows] - group[0]
            means.append(group_means(transformed, speaker_index, counts[group]))
            residual += (deviations := transformed - means[-1][speaker_index]).T @ deviations
        scatter = cls(counts, np.concatenate(means), np.asarray(residual))
        if not np.sqrt(scatter.within.max()) > 1e-6 * np.abs(scatter.means).max():
            raise DataError(
                "each speaker's recordings embed alike: they are copies, or the model's sizes are too small"
            )
        return scatter

    @property
    def freedom(self) -> int:
        """Return N − S, the degrees of freedom within speakers."""
        return int(self.counts.sum()) - len(self.counts)

    @property
    def centre(self) -> Floats:
        """Return the mean of the speakers' means (D,), so that one with many recordings does not dominate."""
        return self.means.mean(axis=0)

    @property
    def within(self) -> Floats:
        """Return the within-speaker covariance (D, D)."""
        return self.residual / self.freedom

    @property
    def between(self) -> Floats:
        """Return the covariance of the speakers' means (D, D)."""
        offsets = self.means - self.centre
        return offsets.T @ offsets / len(offsets)

    def through(self, matrix: Floats) -> Self:
        """Apply a linear map to the statistics.

        Args:
            matrix: The map (D, K).

        Returns:
            The statistics of `vectors @ matrix`.
        """
        return type(self)(self.counts, self.means @ matrix, matrix.T @ self.residual @ matrix)

    def shrinkage(self, prior_speakers: float) -> float:
        """Compute the weight of a prior against these speakers.

        Args:
            prior_speakers: κ, the number of speakers that the prior is worth.

        Returns:
            α = κ / (κ + S).
        """
        return prior_speakers / (prior_speakers + len(self.counts))


def check_speakers(counts: Integers) -> None:
    """Raise `DataError` unless there are two speakers or more, and one of them has two recordings or more."""
    if len(counts) < 2:
        raise DataError("training needs two speakers or more, to learn how voices differ")
    if counts.max() < 2:
        raise DataError(
            "every speaker has one recording, so nothing shows how a voice varies; "
            "add recordings, or list segments of each with a manifest's start and end columns"
        )


def group_means(vectors: Floats, groups: Integers, counts: Integers) -> Floats:
    """Return the float64 mean of the rows in each of the groups 0, 1, ..., none of which may be empty."""
    ordered = vectors[np.argsort(groups, kind="stable")]
    return np.add.reduceat(ordered, np.cumsum(counts) - counts, dtype=np.float64) / counts[:, None]


def shrunk(covariance: Floats, weight: float) -> Floats:
    """Return (1 − α) Σ + α (tr Σ / D) I, with α the `weight`. α is at least 1e-9, so the result can be inverted."""
    weight, size = max(weight, 1e-9), len(covariance)
    return (1 - weight) * covariance + weight * np.trace(covariance) / size * np.eye(size)


def whitener(covariance: Floats) -> Floats:
    """Return a matrix A with Aᵀ Σ A = I."""
    return np.linalg.inv(np.linalg.cholesky(covariance)).T


def diagonalise(between: Floats, within: Floats) -> tuple[Floats, Floats]:
    """Return ψ (D,), in falling order, and A (D, D), such that Aᵀ W A = I and Aᵀ B A = diag(ψ)."""
    white = whitener(within)
    spread, rotation = np.linalg.eigh(white.T @ between @ white)
    return np.maximum(spread[::-1], 0), white @ rotation[:, ::-1]
