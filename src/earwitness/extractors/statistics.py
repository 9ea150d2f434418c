"""Collect Baum-Welch statistics, centred and whitened once so that no later step needs the UBM."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from earwitness.extractors.gmm import Gmm, GmmAccumulators
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.devices import CPU, current_device, like
from earwitness.runtime.threads import sum_shards

type RowFrames = tuple[int, Floats | Iterable[Floats]]  # a row, and its frames (T, D) whole or in blocks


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
        statistics.fill_rows(enumerate(recordings), ubm, pruning)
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
        self.fill_rows([(row, frames)], ubm, pruning)

    def fill_rows(self, recordings: Iterable[RowFrames], ubm: Gmm, pruning: float) -> None:
        """Write several recordings' statistics in place. A device is sent as many at a time as suit its memory.

        Args:
            recordings: Pairs of a row and its frames, as `fill` takes them. They are read only as they are needed.
            ubm: The UBM that aligns the frames.
            pruning: The pruning threshold, as in `of`.

        Raises:
            DataError: If the frames do not have the UBM's number of features.
        """
        if current_device() == CPU:
            accumulate = partial(ubm.accumulate, pruning=pruning, second_order=False)
            for row, frames in recordings:
                statistics = _whitened(sum_shards(accumulate, _blocks(frames)), ubm)
                self.counts[row], self.first[row], self.log_likelihoods[row] = statistics
            return
        written = set[int]()
        for batch in _device_batches(recordings, ubm):
            rows, pieces = zip(*batch, strict=True)
            for row, accumulators in zip(rows, ubm.accumulate_batch(pieces, pruning), strict=True):
                counts, first, log_likelihood = _whitened(accumulators, ubm)
                if row not in written:
                    self.counts[row] = self.first[row] = self.log_likelihoods[row] = 0
                self.counts[row] += counts
                self.first[row] += first
                self.log_likelihoods[row] += log_likelihood
                written.add(row)


def _blocks(frames: Floats | Iterable[Floats]) -> Iterable[Floats]:
    return [frames] if isinstance(frames, np.ndarray) else frames


def _whitened(accumulators: GmmAccumulators, ubm: Gmm) -> tuple[Floats, Floats, float]:
    """Return n (C,), f (C, D) and the log-likelihood. Each is additive over a recording's frames."""
    centred = accumulators.monomials[:, 1:] - accumulators.counts[:, None] * ubm.offsets
    return accumulators.counts, ubm.whiten(centred), accumulators.log_likelihood


def _device_batches(recordings: Iterable[RowFrames], ubm: Gmm) -> Iterator[list[tuple[int, Floats]]]:
    """Yield batches of rows and frames that fit the device once padded. A long recording spans several batches."""
    batch, room = list[tuple[int, Floats]](), (most := ubm.device_frames())
    for row, frames in recordings:
        for block in _blocks(frames):
            ubm.check_frames(block)
            for start in range(0, max(len(block), 1), most):
                piece = block[start : start + most]
                if (padded := ubm.padded_length(piece)) > room:
                    yield batch
                    batch, room = [], most
                batch.append((row, piece))
                room -= padded
    if batch:
        yield batch
