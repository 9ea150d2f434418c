"""From samples to filter outputs in one compiled pass: windows, FFT, power and filters.

Frames go through side by side, one to a SIMD lane: a buffer holds value i of frame l at i · LANES + l.
Every step is then a plain loop over lanes, with no shuffles and no temporary arrays. This takes half the
time of a library FFT followed by a matrix product. Indices are unsigned so that Numba need not wrap them.
"""

import numpy as np

from earwitness.arrays import Floats, Integers
from earwitness.compiled import compiled

LANES = 64
POWER_FLOOR = 1e-12  # far below the rounding noise of 16-bit audio, so that level does not matter


def fft_tables(fft_size: int) -> tuple[Floats, Floats, Integers]:
    """cos and sin of 2πk / fft_size, and where the half-size FFT leaves its bin k, for k up to that size."""
    bins, bits = np.arange(fft_size // 2 + 1), fft_size.bit_length() - 2
    places = sum((bins >> bit & 1) << (bits - 1 - bit) for bit in range(bits))
    angles = 2 * np.pi * bins / fft_size
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32), np.uint32(places)


@compiled
def analyse(
    samples: Floats,
    hop: int,
    window: Floats,
    preemphasis: float,
    tables: tuple[Floats, Floats, Integers],
    filters: Floats,
    outputs: Floats,
) -> None:
    """Fill ``outputs`` (T, 1 + M) with each frame's variance and its powers through ``filters`` (M, bins)."""
    cosines, sines, places = tables
    size = 2 * (len(places) - 1) * LANES
    data, spare = np.empty(size, np.float32), np.empty(size, np.float32)
    rows = np.zeros(LANES * len(window), np.float32)
    for first in range(0, len(outputs), LANES):
        block = outputs[first : first + LANES]
        _cut_windows(samples[first * hop :], hop, window, preemphasis, rows, block[:, 0])
        _into_lanes(rows, data)
        data, spare = _fft(data, spare, cosines, sines)
        _real_powers(data, cosines, sines, places, spare)
        _apply_filters(spare, filters, block[:, 1:])


@compiled
def _cut_windows(
    samples: Floats, hop: int, window: Floats, preemphasis: float, rows: Floats, energies: Floats
) -> None:
    """Take each frame's mean away, measure what is left, then pre-emphasise and taper it."""
    length, emphasis = len(window), np.float32(preemphasis)
    for t in range(len(energies)):
        frame, row = samples[t * hop :], rows[t * length :]
        total = squares = np.float32(0)
        for i in range(length):
            total += frame[i]
        mean = total / np.float32(length)
        for i in range(length):
            squares += (frame[i] - mean) * (frame[i] - mean)
        energies[t] = squares / np.float32(length) + POWER_FLOOR
        offset = mean - emphasis * mean
        row[0] = (frame[0] - emphasis * frame[0] - offset) * window[0]
        for i in range(length - 1):
            row[i + 1] = (frame[i + 1] - emphasis * frame[i] - offset) * window[i + 1]


@compiled
def _into_lanes(rows: Floats, data: Floats) -> None:
    length = np.uint32(len(rows) // LANES)
    for i in range(length):
        for lane in range(LANES):
            data[i * LANES + lane] = rows[np.uint64(lane * length + i)]
    for at in range(len(rows), len(data)):
        data[np.uint64(at)] = 0


@compiled
def _fft(data: Floats, spare: Floats, cosines: Floats, sines: Floats) -> tuple[Floats, Floats]:
    """The FFT Z of the N complex values zₙ = x₂ₙ + i x₂ₙ₊₁, in bit-reversed order, and the free buffer.

    In Pease's form every stage has the same pattern:  z′₂ⱼ = zⱼ + zⱼ₊ɴ/₂,  z′₂ⱼ₊₁ = (zⱼ − zⱼ₊ɴ/₂) ω
    """
    half, stage = len(data) // (4 * LANES), 0
    while half >> stage:
        upper = data[len(data) // 2 :]
        for j in range(half):
            turn = j >> stage << (stage + 1)
            cos, sin, source = cosines[turn], sines[turn], np.uint32(j) * 2 * LANES
            for lane in range(LANES):
                a_real, a_imaginary = data[source + lane], data[source + LANES + lane]
                b_real, b_imaginary = upper[source + lane], upper[source + LANES + lane]
                real, imaginary, target = a_real - b_real, a_imaginary - b_imaginary, 2 * source + lane
                spare[target] = a_real + b_real
                spare[target + LANES] = a_imaginary + b_imaginary
                spare[target + 2 * LANES] = real * cos + imaginary * sin
                spare[target + 3 * LANES] = imaginary * cos - real * sin
        data, spare, stage = spare, data, stage + 1
    return data, spare


@compiled
def _real_powers(data: Floats, cosines: Floats, sines: Floats, places: Integers, powers: Floats) -> None:
    """|Xₖ|² of the real frame, from  2 Xₖ = (Zₖ + Z*ɴ₋ₖ) − i e^(−iπk/N) (Zₖ − Z*ɴ₋ₖ)."""
    for k in range(len(places)):
        a, b, cos, sin = places[k] * 2 * LANES, places[-1 - k] * 2 * LANES, cosines[k], sines[k]
        for lane in range(LANES):
            a_real, a_imaginary = data[a + lane], data[a + LANES + lane]
            b_real, b_imaginary = data[b + lane], data[b + LANES + lane]
            odd_real, odd_imaginary = a_imaginary + b_imaginary, b_real - a_real
            real = a_real + b_real + cos * odd_real + sin * odd_imaginary
            imaginary = a_imaginary - b_imaginary + cos * odd_imaginary - sin * odd_real
            powers[k * LANES + lane] = np.float32(0.25) * (real * real + imaginary * imaginary)


@compiled
def _apply_filters(powers: Floats, filters: Floats, outputs: Floats) -> None:
    totals = np.empty(LANES, np.float32)
    for m in range(len(filters)):
        for lane in range(LANES):
            totals[lane] = POWER_FLOOR
        for k in range(filters.shape[1]):
            weight = filters[m, k]
            if weight:
                for lane in range(LANES):
                    totals[lane] += weight * powers[k * LANES + lane]
        for lane in range(len(outputs)):
            outputs[lane, m] = totals[lane]
