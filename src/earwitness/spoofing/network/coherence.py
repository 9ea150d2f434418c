"""Measure how a stretch of speech holds together over time, which synthesis renders worst.

A room, a microphone and a hum are fixed linear systems, so in a real recording each frequency's phase follows from that
of some frames before, in the same way for seconds on end. A vocoder or a neural codec draws reverberation and noise
anew for every frame. It loses that coherence, and adds faint tones of its own. With U = X / |X| the unit phasor of a
bin, and the stretch cut into B blocks,

    S_b(τ, k) = mean over the frames t of block b of U(t, k) U*(t − τ, k)
    C(τ, k)   = mean over the blocks with |b − c| > 1 of Re S_b S_c*

A voice's own pitch and formants move, so they average out of C. The other cues describe the fine structure of the log
spectrum, in the loud frames and in the quiet ones. Each is taken at three resolutions and averaged within seven bands.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from earwitness.runtime.arrays import Floats
from earwitness.spoofing.network.grid import RATE

_LAGS = {1024: (1, 2, 3), 256: (1, 2, 3, 4, 6, 9), 128: (1, 2, 3, 4, 6)}  # in half frames, for each size of frame
_EDGES_HZ = np.array([125, 500, 1000, 1750, 2750, 4000, 5500, 7000])
_BLOCK, _FEWEST_BLOCKS = 5000, 4
_LEAST_SAMPLES = 12_000
_FLOOR = 1e-7  # of a bin's power, relative to the mean power of the samples
_LOUD_RANGE = 3.5  # in natural-log power, which is 15 dB
_ENVELOPE_BINS = 9
_PRIOR_FRAMES = 3  # of zeros, which draw the mean of a few frames toward 0


def coherence_cues(samples: Floats) -> Floats:
    """Return the cues (F,) of a few seconds of samples at 16 kHz. They do not depend on the gain."""
    emphasised = np.pad(samples[1:] - np.float32(0.9) * samples[:-1], (1, max(_LEAST_SAMPLES - len(samples), 0)))
    levelled, blocks = (
        emphasised / (emphasised.std() + np.float32(1e-20)),
        max(len(emphasised) // _BLOCK, _FEWEST_BLOCKS),
    )
    parts = []
    for size, lags in _LAGS.items():
        window, bands, smoothing = _constants(size)
        spectra = np.fft.rfft(sliding_window_view(levelled, size)[:: size // 2] * window, norm="forward")[
            :, : len(bands)
        ]
        powers = np.square(spectra.real) + np.square(spectra.imag) + np.float32(_FLOOR)
        energies, logs = np.log(_mean(powers.T)), np.log(powers)
        is_loud = (energies > np.quantile(energies, 0.9) - _LOUD_RANGE).astype(np.float32)
        phasors, envelopes = spectra * (1 / np.sqrt(powers)), logs @ smoothing
        rows = [*_phase_cues(phasors, is_loud, lags, blocks), *_magnitude_cues(logs, envelopes, is_loud, lags)]
        parts.append(np.stack(rows) @ bands)
    return np.concatenate(parts).ravel()


def long_term_coherence(block_means: Floats) -> Floats:
    """Return C (K,) from S (B, K), as the square of the sum less the products of blocks that coincide or touch."""
    count, touching = len(block_means), (block_means[1:] * block_means[:-1].conj()).real.sum(axis=0)
    squares = np.abs(block_means.sum(axis=0)) ** 2 - _energies(block_means)
    return (squares - 2 * touching) / ((count - 1) * (count - 2))


def _phase_cues(phasors: Floats, is_loud: Floats, lags: tuple[int, ...], blocks: int) -> Iterator[Floats]:
    """Yield rows (K,): coherence across and within blocks, and the steadiness of frequency and of group delay."""
    conjugates = phasors.conj()
    for lag in lags:
        turns, length = phasors[lag:] * conjugates[:-lag], (len(phasors) - lag) // blocks
        block_means = _mean(turns[: blocks * length].reshape(blocks, length, -1).view(np.float32)).view(turns.dtype)
        yield np.arcsinh(100 * (coherence := long_term_coherence(block_means)))
        yield np.log(length / blocks * _energies(block_means) + 0.05)
        if lag == 2:  # the shortest at which frames do not overlap
            yield np.sign(coherence)
        if lag <= 2:
            yield from _by_level(turns[1:] * turns[:-1].conj(), is_loud[lag + 1 :] * is_loud[1:-lag])
    delays = phasors * np.roll(conjugates, 1, axis=1)
    yield _by_level(delays * np.roll(delays, 2, axis=1).conj(), is_loud)[0]


def _magnitude_cues(logs: Floats, envelopes: Floats, is_loud: Floats, lags: tuple[int, ...]) -> Iterator[Floats]:
    """Yield rows (K,): the fine structure's covariance along time and frequency, and how the envelope moves."""
    fine = np.clip(logs - envelopes, -3, 3)
    fine -= _mean(fine)
    for lag in lags:
        yield from _by_level(fine[lag:] * fine[:-lag], is_loud[lag:] * is_loud[:-lag])
    loud = fine[is_loud > 0]
    for shift in range(4):
        yield np.einsum("tk,tk->k", loud, np.roll(loud, shift, axis=1)) / (len(loud) + _PRIOR_FRAMES)
    yield np.log(_mean(np.abs(changes := np.diff(envelopes, axis=0))) + 1e-3)
    yield _mean(np.sign(changes))


def _mean(values: Floats) -> Floats:
    """Average over the last axis but one by a matrix product, which is several times as fast as `mean`."""
    return np.full(count := values.shape[-2], 1 / count, np.float32) @ values


def _energies(values: Floats) -> Floats:
    return np.vecdot(values.T, values.T).real


def _by_level(values: Floats, is_loud: Floats) -> Floats:
    """Return the real means (2, K) of the loud frames and of the quiet ones."""
    weights, loud = np.array([is_loud, 1 - is_loud]), is_loud.sum()
    sums = (weights @ values.view(np.float32)).view(values.dtype).real  # a real product is several times as fast
    return sums / (np.array([[loud], [len(is_loud) - loud]]) + _PRIOR_FRAMES)


@cache
def _constants(size: int) -> tuple[Floats, Floats, Floats]:
    """Return a frame's window, the matrix (K, 7) that averages bins in bands, and that (K, K) which smooths them."""
    edges = _EDGES_HZ * size // RATE
    bins = np.arange(edges[-1])[:, None]
    is_in_band, is_near = (edges[:-1] <= bins) & (bins < edges[1:]), np.abs(bins - bins.T) <= _ENVELOPE_BINS // 2
    window, bands, smoothing = (
        np.hanning(size) * np.sqrt(size / 0.375),
        is_in_band / is_in_band.sum(0),
        is_near / is_near.sum(0),
    )
    return window.astype(np.float32), bands.astype(np.float32), smoothing.astype(np.float32)
