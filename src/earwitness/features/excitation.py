"""Measure what cepstra miss: the shape and regularity of the glottal pulses, which lie in the phase.

Linear prediction removes the spectral envelope from a frame, and with it the minimum-phase part of any vocal tract or
microphone. What remains, e, scaled to unit energy, is a train of pulses. A real larynx builds up to each closure, so
its pulses are lopsided and never quite repeat. A synthesiser that keeps only a spectrum must invent them.

Weighting by a power of e picks the pulses out without having to find them, whatever their polarity:

    waveform(τ) = Σ e[n]³ e[n + τ] / Σ e[n]⁴        energy(τ) = Σ e[n]⁴ e[n + τ]² / Σ e[n]⁶

The analysis is at 8 kHz, so telephone speech has every cue.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from earwitness.features.spectrum import framed
from earwitness.runtime.arrays import Floats
from earwitness.runtime.compiled import compiled

RATE, HOP, WINDOW, ORDER = 8000, 160, 320, 12
SHORTEST_PERIOD, LONGEST_PERIOD = 16, 133  # 500 to 60 Hz

# The columns. After these come waveform(τ) for τ = ±1 ... ±8, and log energy(τ) over four spans on each side.
LOG_ENERGY, VOICING, LOG_PERIOD, REPETITION, LOG_KURTOSIS, SKEWNESS, LOG_SPREAD, NAMED = range(8)
_REACH, _SPANS = 8, (2, 4, 7, 13, 25)
CUES = NAMED + 2 * _REACH + 2 * (len(_SPANS) - 1)

_HANN = np.hanning(WINDOW).astype(np.float32)
_TUKEY = np.sin(np.pi / 2 * np.minimum(np.bartlett(WINDOW) / 0.4, 1)).astype(np.float32) ** 2
_OVERLAPS = np.correlate(_TUKEY, _TUKEY, "full")[WINDOW - 1 :] / (_TUKEY @ _TUKEY)


def excitation(blocks: Iterable[Floats]) -> Iterator[Floats]:
    """Yield, for each block of float32 samples at `RATE`, the cues (T, `CUES`) of its 40 ms frames, every 20 ms."""
    for samples, count in framed(blocks, WINDOW + ORDER + 1, HOP):
        cues = np.zeros((count, CUES), np.float32)
        _analyse(samples, _HANN, _TUKEY, _OVERLAPS, cues)
        yield cues


@compiled
def _analyse(samples: Floats, hann: Floats, tukey: Floats, overlaps: Floats, cues: Floats) -> None:
    """Fill each row of `cues` from the linear prediction residual of one frame. A silent frame gets only its energy."""
    emphasised, residual = np.empty(WINDOW + ORDER, np.float32), np.empty(WINDOW, np.float32)
    spare, predictor = np.empty((2, WINDOW), np.float32), np.empty(ORDER + 1)
    for t in range(len(cues)):
        frame, frame_cues = samples[t * HOP : t * HOP + WINDOW + ORDER + 1], cues[t]
        middle = frame[ORDER + WINDOW // 4 : ORDER + 3 * WINDOW // 4]
        mean, variance = middle.mean(), np.float32(0)
        for n in range(len(middle)):
            variance += (middle[n] - mean) * (middle[n] - mean)
        frame_cues[LOG_ENERGY] = np.log(variance / len(middle) + 1e-12)
        if not variance > 1e-12:
            continue
        for n in range(len(emphasised)):
            emphasised[n] = (frame[n + 1] - mean - np.float32(0.94) * (frame[n] - mean)) / np.sqrt(variance)
        for n in range(WINDOW):
            spare[0, n] = emphasised[ORDER + n] * hann[n]
        predict(spare[0], predictor)
        residual[:] = 0
        for lag in range(ORDER + 1):
            earlier, weight = emphasised[ORDER - lag :], np.float32(predictor[lag])
            for n in range(WINDOW):
                residual[n] += weight * earlier[n] * tukey[n]
        residual /= np.sqrt(_lagged(residual, residual, 0)) + np.float32(1e-20)
        _periodicity(residual, overlaps, spare, frame_cues)
        _pulses(residual, spare, frame_cues)


@compiled
def _lagged(first: Floats, second: Floats, lag: int) -> np.float32:
    """Return the cross-correlation Σ first[n] second[n + lag]."""
    early, late, total = first[max(-lag, 0) :], second[max(lag, 0) :], np.float32(0)
    for n in range(len(first) - abs(lag)):
        total += early[n] * late[n]
    return total


@compiled
def predict(windowed: Floats, predictor: Floats) -> float:
    """Fill `predictor` with A(z)'s coefficients by Levinson's recursion, and return the error's energy."""
    correlations = np.empty(len(predictor))
    for lag in range(len(predictor)):
        correlations[lag] = _lagged(windowed, windowed, lag)
    error = correlations[0] * (1 + 1e-4) + 1e-20  # a noise floor 40 dB down, above float32's rounding
    predictor[0] = 1
    for order in range(1, len(predictor)):
        reflection = predictor[order] = 0.0
        for lag in range(order):
            reflection -= predictor[lag] * correlations[order - lag] / error
        for lag in range(order // 2 + 1):
            low, high = predictor[lag], predictor[order - lag]
            predictor[lag], predictor[order - lag] = low + reflection * high, high + reflection * low
        error *= 1 - reflection * reflection
    return float(error)


@compiled
def _periodicity(residual: Floats, overlaps: Floats, spare: Floats, cues: Floats) -> None:
    """Fill in one frame's cues of voicing, pitch period and repetition.

    The period is the lag at which the residual's band below 1 kHz repeats best. `REPETITION` is how well the whole band
    repeats at that lag.
    """
    low, correlations = spare[0], spare[1]
    low[:] = 0
    for tap in range(7):
        weight, later = np.float32(4 - abs(tap - 3)), residual[tap:]
        for n in range(len(later)):
            low[n] += weight * later[n]
    energy, period = _lagged(low, low, 0) + np.float32(1e-20), SHORTEST_PERIOD
    for lag in range(SHORTEST_PERIOD, LONGEST_PERIOD + 1):
        correlations[lag] = _lagged(low, low, lag) / energy
        period = lag if correlations[lag] > correlations[period] else period
    cues[VOICING], cues[LOG_PERIOD] = correlations[period] / overlaps[period], np.log(period)
    whole = max(_lagged(residual, residual, period - 1), _lagged(residual, residual, period + 1))
    cues[REPETITION] = max(whole, _lagged(residual, residual, period)) / overlaps[period]


@compiled
def _pulses(residual: Floats, spare: Floats, cues: Floats) -> None:
    """Fill in one frame's cues of pulse shape: kurtosis, skewness, spread, waveform(τ) and energy(τ)."""
    powers, squares = spare[0], spare[1]
    third = spread = np.float32(0)
    for n in range(WINDOW):
        squares[n] = residual[n] * residual[n]
        powers[n] = squares[n] * residual[n]
        third, spread = third + powers[n], spread + abs(residual[n])
    fourth = _lagged(powers, residual, 0) + np.float32(1e-20)
    cues[LOG_KURTOSIS], cues[SKEWNESS] = np.log(WINDOW * fourth), abs(third) * np.sqrt(WINDOW)
    cues[LOG_SPREAD] = np.log(spread / np.sqrt(WINDOW) + 1e-20)
    for lag in range(1, _REACH + 1):
        cues[NAMED + _REACH - lag] = _lagged(powers, residual, -lag) / fourth
        cues[NAMED + _REACH + lag - 1] = _lagged(powers, residual, lag) / fourth

    for n in range(WINDOW):
        powers[n] = squares[n] * squares[n]
    sixth = _lagged(powers, squares, 0) + np.float32(1e-20)
    for span in range(len(_SPANS) - 1):
        for side in range(2):
            total = np.float32(0)
            for lag in range(_SPANS[span], _SPANS[span + 1]):
                total += _lagged(powers, squares, lag if side else -lag)
            mean = total / sixth / (_SPANS[span + 1] - _SPANS[span])
            cues[NAMED + 2 * _REACH + 2 * span + side] = np.log(mean + 1e-5)
