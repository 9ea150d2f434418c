"""Turn samples into filter outputs in one compiled pass: windows, FFT, power and filters.

Frames are processed side by side, one to a SIMD lane: a buffer holds value i of frame l at i · LANES + l. Every step is
then a plain loop over lanes, with no shuffles and no temporary arrays. `benchmarks/front_end.py` compares this with a
library FFT and a matrix product. Indices are unsigned so that Numba need not wrap them.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.compiled import compiled

LANES = 64
POWER_FLOOR = 1e-12  # far below the rounding noise of 16-bit audio, so that level does not matter


class Analysis(NamedTuple):
    """An analysis holds what stays the same from frame to frame, for an FFT of 2N real samples.

    Attributes:
        hop: The samples from one frame to the next.
        preemphasis: The pre-emphasis coefficient.
        window: The taper (L,).
        filters: The weights on the power spectrum (M, N + 1).
        bands: Each filter's first bin, and one past its last (M, 2).
        turns: The twiddle factors e^(−iπk/N), with shape (2N,).
        places: Where the FFT leaves bin k, which is k with its bits reversed (N + 1,).
    """

    hop: int
    preemphasis: np.float32
    window: Floats
    filters: Floats
    bands: Integers
    turns: NDArray[np.complex64]
    places: Integers

    @classmethod
    def of(cls, hop: int, preemphasis: float, window: Floats, filters: Floats) -> Self:
        """Precompute the tables for this window (L,) and these filters (M, N + 1)."""
        bins = np.arange(filters.shape[1], dtype=np.uint32)
        half, first = len(bins) - 1, (filters > 0).argmax(axis=1)
        bits = half.bit_length() - 1
        return cls(
            hop,
            np.float32(preemphasis),
            window.astype(np.float32),
            filters.astype(np.float32),
            np.column_stack([first, first + (filters > 0).sum(axis=1)]).astype(np.uint32),
            np.exp(-1j * np.pi * np.arange(2 * half) / half).astype(np.complex64),
            np.sum([(bins >> bit & 1) << (bits - 1 - bit) for bit in range(bits)], axis=0, dtype=np.uint32),
        )


@compiled
def analyse(samples: Floats, analysis: Analysis, outputs: Floats) -> None:
    """Fill `outputs` (T, 1 + M) with each frame's variance and filter outputs."""
    hop, preemphasis, window, filters, bands, turns, places = analysis
    data, spare = np.empty(len(turns) * LANES, np.float32), np.empty(len(turns) * LANES, np.float32)
    hops = np.zeros((hop, LANES + len(window) // hop), np.float32)
    for first in range(0, len(outputs), LANES):
        block = outputs[first : first + LANES]
        _transpose(samples[first * hop :], hops)
        _cut_windows(hops, window, preemphasis, data, block[:, 0])
        data, spare = _fft(data, spare, turns)
        _real_powers(data, turns, places, spare)
        _apply_filters(spare, filters, bands, block[:, 1:])


@compiled
def _transpose(samples: Floats, hops: Floats) -> None:
    """Put each hop of samples in a column. Sample i of every frame is then a run along row i mod hop."""
    hop, columns = hops.shape
    for column in range(columns):
        run = samples[column * hop : (column + 1) * hop]
        for i in range(len(run)):
            hops[i, column] = run[i]


@compiled
def _cut_windows(hops: Floats, window: Floats, preemphasis: np.float32, data: Floats, variances: Floats) -> None:
    """Subtract each frame's mean and measure its variance, then pre-emphasise it, taper it and pad it."""
    means, squares = np.zeros(LANES, np.float32), np.zeros(LANES, np.float32)
    hop, share = len(hops), np.float32(1 / len(window))
    for i in range(len(window)):
        now = hops[i % hop, i // hop :]
        for lane in range(LANES):
            means[lane] += share * now[lane]
    before = hops[0, 0:]
    for i in range(len(window)):
        now, weight = hops[i % hop, i // hop :], window[i]
        for lane in range(LANES):
            value = now[lane] - means[lane]
            squares[lane] += value * value
            data[i * LANES + lane] = weight * (value - preemphasis * (before[lane] - means[lane]))
        before = now
    for at in range(len(window) * LANES, len(data)):
        data[np.uint64(at)] = 0
    for lane in range(len(variances)):
        variances[lane] = share * squares[lane] + POWER_FLOOR


@compiled
def _get(data: Floats, index: Any, lane: int) -> Any:
    """Read complex value `index` of one lane. Real and imaginary parts alternate in runs of `LANES`."""
    return complex(data[2 * LANES * index + lane], data[2 * LANES * index + LANES + lane])


@compiled
def _put(data: Floats, index: Any, lane: int, value: Any) -> None:
    """Write complex value `index` of one lane."""
    data[2 * LANES * index + lane], data[2 * LANES * index + LANES + lane] = value.real, value.imag


@compiled
def _times_i(value: Any) -> Any:
    return complex(-value.imag, value.real)


@compiled
def _fft(data: Floats, spare: Floats, turns: NDArray[np.complex64]) -> tuple[Floats, Floats]:
    """Return the FFT Z of the N values zₙ = x₂ₙ + i x₂ₙ₊₁, in bit-reversed order, and the buffer left free.

    In Pease's form every stage has the same pattern, z′[2j] = z[j] + z[j + N/2] and z′[2j + 1] = (z[j] − z[j + N/2]) ω.
    Each pass over the buffer does two stages.
    """
    quarter, stage = len(turns) // 8, 0
    while quarter >> stage:
        second, third, fourth = data[len(data) // 4 :], data[len(data) // 2 :], data[len(data) // 4 * 3 :]
        for index in range(quarter):
            j, turn = np.uint32(index), index >> stage << (stage + 1)
            once, twice, thrice = turns[turn], turns[2 * turn], turns[3 * turn]
            for lane in range(LANES):
                a, b, c, d = (_get(data, j, lane), _get(second, j, lane), _get(third, j, lane), _get(fourth, j, lane))
                _put(spare, 4 * j, lane, (a + c) + (b + d))
                _put(spare, 4 * j + 1, lane, ((a + c) - (b + d)) * twice)
                _put(spare, 4 * j + 2, lane, ((a - c) - _times_i(b - d)) * once)
                _put(spare, 4 * j + 3, lane, ((a - c) + _times_i(b - d)) * thrice)
        data, spare, stage = spare, data, stage + 2
    if 2 * quarter >> stage:  # the stages were odd in number, and in the last ω = 1
        third = data[len(data) // 2 :]
        for index in range(2 * quarter):
            j = np.uint32(index)
            for lane in range(LANES):
                a, c = _get(data, j, lane), _get(third, j, lane)
                _put(spare, 2 * j, lane, a + c)
                _put(spare, 2 * j + 1, lane, a - c)
        data, spare = spare, data
    return data, spare


@compiled
def _real_powers(data: Floats, turns: NDArray[np.complex64], places: Integers, powers: Floats) -> None:
    """Fill `powers` with |X[k]|², where X is the spectrum of the real frame.

        2 X[k] = (Z[k] + Z*[N − k]) − i e^(−iπk/N) (Z[k] − Z*[N − k])

    Z is the result of `_fft`.
    """
    for k in range(len(places)):
        place, mirror, turn = places[k], places[-1 - k], _times_i(turns[k])
        for lane in range(LANES):
            a, b = _get(data, place, lane), _get(data, mirror, lane).conjugate()
            doubled = (a + b) - turn * (a - b)
            powers[k * LANES + lane] = np.float32(0.25) * (doubled.real * doubled.real + doubled.imag * doubled.imag)


@compiled
def _apply_filters(powers: Floats, filters: Floats, bands: Integers, outputs: Floats) -> None:
    """Fill `outputs` (frames, M) with each filter's weighted sum of the powers in its band."""
    totals = np.empty(LANES, np.float32)
    for m in range(len(filters)):
        for lane in range(LANES):
            totals[lane] = POWER_FLOOR
        for k in range(bands[m, 0], bands[m, 1]):
            weight = filters[m, k]
            for lane in range(LANES):
                totals[lane] += weight * powers[k * LANES + lane]
        for lane in range(len(outputs)):
            outputs[lane, m] = totals[lane]
