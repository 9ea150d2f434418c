"""Collect Baum-Welch statistics, centred and whitened once so that no later step needs the UBM."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from earwitness.extractors.gmm import Gmm
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.devices import like
from earwitness.runtime.threads import sum_shards


@dataclass(frozen=True, eq=False)
class Statistics:
    """This class holds the centred and whitened Baum-Welch statistics of N recordings.

    Attributes:
        counts: The zeroth-order statistics n꜀ = Σₜ γₜ꜀, with shape (N, C).
        first: The first-order statistics f꜀ = Σ꜀^−½ Σₜ γₜ꜀ (xₜ − μ꜀), with shape (N, C, D).
        log_likelihoods: Σₜ log p(xₜ), with shape (N,).
        groups: The labels (N, L) under which recordings share factors. Only the training of JFA needs them.
    """

    counts: Floats
    first: Floats
    log_likelihoods: Floats
    groups: Integers | None = None

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: slice | Flags) -> Self:
        groups = None if self.groups is None else self.groups[rows]
        return type(self)(self.counts[rows], self.first[rows], self.log_likelihoods[rows], groups)

    def like(self, other: Floats) -> Self:
        """Convert the statistics to match another array.

        Args:
            other: An array with the wanted floating-point type, on the wanted device.

        Returns:
            The statistics, with `counts` and `first` converted.
        """
        return replace(self, counts=like(self.counts, other), first=like(self.first, other))

    @classmethod
    def zeros(cls, recordings: int, ubm: Gmm, dtype: type = np.float32) -> Self:
        """Allocate statistics for `fill` to write into.

        Args:
            recordings: The number of rows.
            ubm: The UBM, which sets C and D.
            dtype: The floating-point type.

        Returns:
            Statistics that are all zero.
        """
        counts: Floats = np.zeros((recordings, len(ubm.weights)), dtype)
        return cls(counts, np.zeros((recordings, *ubm.means.shape), dtype), np.zeros(recordings, dtype))

    @classmethod
    def of(cls, recordings: Sequence[Floats], ubm: Gmm, pruning: float = 0, dtype: type = np.float32) -> Self:
        """Collect the statistics of some recordings.

        Args:
            recordings: The frames (T, D) of each recording.
            ubm: The UBM that aligns the frames.
            pruning: A component is dropped from a frame if it is less likely than this share of the frame's best.
                0 keeps the exact posteriors.
            dtype: The floating-point type of the result.

        Returns:
            The statistics, with one row for each recording.

        Raises:
            DataError: If the frames do not have the UBM's number of features.
        """
        statistics = cls.zeros(len(recordings), ubm, dtype)
        for row, frames in enumerate(recordings):
            statistics.fill(row, frames, ubm, pruning)
        return statistics

    def fill(self, row: int, frames: Floats | Iterable[Floats], ubm: Gmm, pruning: float) -> None:
        """Write one recording's statistics in place.

        Args:
            row: The row to write.
            frames: The recording's frames (T, D), whole or in blocks.
            ubm: The UBM that aligns the frames.
            pruning: The pruning threshold, as in `of`.

        Raises:
            DataError: If the frames do not have the UBM's number of features.
        """
        blocks = [frames] if isinstance(frames, np.ndarray) else frames
        accumulators = sum_shards(partial(ubm.accumulate, pruning=pruning, second_order=False), blocks)
        self.counts[row], self.log_likelihoods[row] = accumulators.counts, accumulators.log_likelihood
        self.first[row] = ubm.whiten(accumulators.monomials[:, 1:] - accumulators.counts[:, None] * ubm.offsets)
