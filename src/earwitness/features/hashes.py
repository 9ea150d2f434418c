"""Hash short stretches of audio, so that the same sound can be found again after it has been re-encoded.

Every 20 ms, the energies E (48 bands of 31 Hz, from 300 Hz) of a 64 ms window give 31 bits:

    zₜ = Pᵀ Eₜ^¼                       P (48, 31) has fixed random orthonormal columns
    bitsₜ = [2 zₜ − zₜ₋₂ − zₜ₊₂ > 0]

The share of bits in which two frames differ estimates the angle between their changes of spectrum, so the strong
harmonics decide it, and gain, a steady filter or faint noise hardly do. The bands resolve harmonics, whose movement
nobody can say twice alike. The lowest bit of a hash marks the foreground, and a hash of 0 marks a frame with no speech.
Stored hashes depend on every constant here.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from earwitness.features.analysis import Analysis, analyse
from earwitness.features.frames import Frames, SpeechActivity
from earwitness.features.spectrum import framed, linear_filters
from earwitness.runtime.arrays import Flags, Floats

type Hashes = NDArray[np.uint32]

BITS = 31
_RATE, _HOP_SECONDS, _WINDOW_SECONDS = 4000, 0.02, 0.064
_BANDS, _LOW_HZ, _HIGH_HZ = 48, 270, 1800
_TAPS = 8  # of the low-pass filter, counted in samples at the lower rate
_LAG = 2
_BLOCK, _NEARBY_BLOCKS = 25, np.arange(-4, 5)  # the level is judged over two seconds on either side
_FOREGROUND_RATIO, _FOREGROUND_SHARE = 0.01, 0.5  # within 20 dB of the peak, and nearer it than the floor


@dataclass(frozen=True)
class Hasher:
    """This analyser gives one hash for every frame of audio at `sample_rate`."""

    sample_rate: int

    @property
    def analysis_size(self) -> int:
        return 1 + BITS

    @property
    def frame_seconds(self) -> float:
        """The time from one hash to the next, which is 20 ms to within a sample."""
        low_pass, analysis, _ = _tables(self.sample_rate)
        return analysis.hop * (low_pass.shape[1] // _TAPS) / self.sample_rate

    def analyse(self, blocks: Iterator[Floats]) -> Iterator[Floats]:
        """Yield, for each block of samples, its frames' energy in the band and then their projections z."""
        low_pass, analysis, projection = _tables(self.sample_rate)
        for samples, frames in framed(_decimated(blocks, low_pass), len(analysis.window), analysis.hop):
            energies = np.empty((frames, 1 + _BANDS), np.float32)
            analyse(samples, analysis, energies)
            rows = np.sqrt(np.sqrt(energies)) @ projection
            rows[:, 0] = energies[:, 1:].sum(axis=1)
            yield rows

    def select(self, rows: Floats, activity: SpeechActivity | None = None, /) -> Frames:
        """Return the hashes (F, 1) of all frames, as unsigned integers."""
        hashes, every = np.zeros((len(rows), 1), "<u4"), np.ones(len(rows), bool)
        if len(rows) > 2 * _LAG:
            before, now, after = rows[: -2 * _LAG], rows[_LAG:-_LAG], rows[2 * _LAG :]
            bits = 2 * now > before + after
            bits[:, 0] = _is_foreground(before[:, 0] + now[:, 0] + after[:, 0])
            hashes[_LAG:-_LAG] = np.packbits(bits.ravel(), bitorder="little").view("<u4")[:, None]
        return Frames(hashes, every, every, self.frame_seconds, _WINDOW_SECONDS / 2 - _HOP_SECONDS)


def _decimated(blocks: Iterator[Floats], low_pass: Floats) -> Iterator[Floats]:
    """Yield the samples at about 4 kHz. Each `_TAPS` outputs are a linear function of two runs of the input."""
    run = low_pass.shape[1]
    for samples, count in framed(blocks, 2 * run, run):
        first, second = (samples[start : start + count * run].reshape(count, run) for start in (0, run))
        yield (first @ low_pass[0] + second @ low_pass[1]).ravel()


def _is_foreground(energies: Floats) -> Flags:
    """Mark the frames that are loud for their surroundings, which the pauses over babble or music are not."""
    starts = np.arange(0, len(energies), _BLOCK)
    nearby = np.arange(len(starts))[:, None] + _NEARBY_BLOCKS
    peaks = np.maximum.reduceat(energies, starts).take(nearby, mode="clip").max(axis=1)
    floors = np.minimum.reduceat(energies, starts).take(nearby, mode="clip").min(axis=1)
    least = peaks * np.maximum(_FOREGROUND_RATIO, (floors / peaks) ** _FOREGROUND_SHARE)
    return np.asarray(energies > least.repeat(_BLOCK)[: len(energies)])


@lru_cache(maxsize=8)
def _tables(sample_rate: int) -> tuple[Floats, Analysis, Floats]:
    """Return the low-pass filter as two matrices (2, run, `_TAPS`), the filter bank, and P with a border of zeros."""
    factor = max(1, sample_rate // _RATE)
    rate, run = sample_rate // factor, _TAPS * factor
    taps = np.sinc((np.arange(run) - (run - 1) / 2) / factor) * np.hamming(run) / factor
    low_pass = np.column_stack([np.pad(taps, (start, run - start)) for start in range(0, run, factor)])
    window = np.hanning(round(_WINDOW_SECONDS * rate))
    bands = linear_filters(_BANDS, 1 << (len(window) - 1).bit_length(), rate, _LOW_HZ, _HIGH_HZ)
    # NumPy promises that `RandomState` never changes its numbers. The signs make the factorisation unique.
    basis, triangle = np.linalg.qr(np.random.RandomState(0).standard_normal((_BANDS, BITS)))
    projection = np.pad(basis * np.sign(triangle.diagonal()), (1, 0))
    analysis = Analysis.of(round(_HOP_SECONDS * rate), 0, window, bands)
    return low_pass.reshape(2, run, _TAPS).astype(np.float32), analysis, projection.astype(np.float32)
