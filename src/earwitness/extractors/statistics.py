"""Baum-Welch statistics, centred and whitened once so that no later step needs the UBM."""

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
    """The statistics of N recordings.

    counts            (N, C)      n꜀ = Σₜ γₜ꜀
    first             (N, C, D)   f꜀ = Σ꜀^−½ Σₜ γₜ꜀ (xₜ − μ꜀)
    log_likelihoods   (N,)        Σₜ log p(xₜ)
    groups            (N, L)      for JFA's training, the labels under which recordings share factors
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
        """In the type and on the device of that array."""
        return replace(self, counts=like(self.counts, other), first=like(self.first, other))

    @classmethod
    def zeros(cls, recordings: int, ubm: Gmm, dtype: type = np.float32) -> Self:
        counts: Floats = np.zeros((recordings, len(ubm.weights)), dtype)
        return cls(counts, np.zeros((recordings, *ubm.means.shape), dtype), np.zeros(recordings, dtype))

    @classmethod
    def of(cls, recordings: Sequence[Floats], ubm: Gmm, pruning: float = 0, dtype: type = np.float32) -> Self:
        """From each recording's frames (T, D)."""
        statistics = cls.zeros(len(recordings), ubm, dtype)
        for row, frames in enumerate(recordings):
            statistics.fill(row, frames, ubm, pruning)
        return statistics

    def fill(self, row: int, frames: Floats | Iterable[Floats], ubm: Gmm, pruning: float) -> None:
        """From a recording's frames (T, D), whole or in blocks."""
        blocks = [frames] if isinstance(frames, np.ndarray) else frames
        sums = sum_shards(partial(ubm.sums, pruning=pruning, second_order=False), blocks)
        self.counts[row], self.log_likelihoods[row] = sums.counts, sums.log_likelihood
        self.first[row] = ubm.whiten(sums.monomials[:, 1:] - sums.counts[:, None] * ubm.offsets)
