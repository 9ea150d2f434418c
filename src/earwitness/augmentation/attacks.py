"""This module makes spoofs from bona fide speech, by vocoding it or by simulating its replay in a room.

A spoof has the length, level and pauses of its original, so a countermeasure cannot learn to detect it by those.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from earwitness.augmentation.channels import convolved, match_level, microphone, minimum_phase, resampled, room
from earwitness.features import excitation as cues
from earwitness.runtime.arrays import Floats

_HOP_SECONDS = 0.008
_VOICED = 0.45  # the voicing above which a frame gets pulses


def vocoded(samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
    """Resynthesise speech with a source-filter vocoder that keeps the pitch and each frame's spectral envelope.

    Pulses and noise drive a minimum-phase filter, whose envelope is an all-pole fit or a smoothed cepstrum. Above a
    random frequency, noise replaces the pulses.
    """
    from scipy import fft

    hop = round(_HOP_SECONDS * rate)
    count, size = len(samples) // hop + 4, fft.next_fast_len(8 * hop, real=True) // 2 * 2
    window = np.sin(np.pi * (np.arange(4 * hop, dtype=np.float32) + 0.5) / (4 * hop)) ** 2

    def frames(signal: Floats) -> Floats:
        return sliding_window_view(np.pad(signal, (3 * hop, 4 * hop)), 4 * hop)[::hop][:count] * window

    pulses, voiced = _pulse_train(samples, rate)
    hertz, edge = fft.rfftfreq(size, 1 / rate).astype(np.float32), rng.uniform(2500, 9000)
    periodic = (frames(voiced).sum(axis=1, keepdims=True) / window.sum()) / (1 + (hertz / edge) ** 4)
    source = fft.rfft(frames(pulses), size) * np.sqrt(periodic)
    source += fft.rfft(frames(rng.standard_normal(len(samples), np.float32)), size) * np.sqrt(np.abs(1 - periodic))

    original = frames(np.diff(samples, prepend=samples[:1]) + 0.1 * samples)
    envelopes = (_all_pole_envelopes if rng.random() < 0.5 else _cepstral_envelopes)(original, size, rate)
    spectra = source * minimum_phase(envelopes)
    spectra *= np.sqrt(_energies(fft.rfft(original, size)) / _energies(spectra))
    filtered = fft.irfft(spectra / (1.1 - np.exp(-2j * np.pi * hertz / rate)), size)
    spoof = np.zeros((count + 8, hop), np.float32)
    for at in range(size // hop):
        spoof[at : at + count] += filtered[:, at * hop : (at + 1) * hop]
    return match_level(spoof.ravel()[3 * hop :][: len(samples)], samples)


def replayed(samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
    """Play speech through a simulated loudspeaker with little bass and some distortion, a room and a microphone."""
    driven = convolved(samples, microphone(rate, rng, low_hz=rng.uniform(80, 600)))
    driven = driven * np.float32(rng.uniform(0.05, 0.6) / max(float(driven.std()), 1e-10))
    played = np.tanh(driven + np.float32(rng.uniform(-0.1, 0.1)) * driven**2)
    return match_level(convolved(played, convolved(room(rate, rng), microphone(rate, rng))), samples)


def _pulse_train(samples: Floats, rate: int) -> tuple[Floats, Floats]:
    """Return unit-power pulses at the pitch of the speech, and a mask that is 1 at its voiced samples.

    A pulse that falls between two samples is split between them.
    """
    from scipy.ndimage import median_filter

    (track,) = cues.excitation([np.pad(resampled(samples, rate, cues.RATE), cues.WINDOW // 2 + cues.ORDER)])
    places, centres = np.arange(len(samples)), np.arange(len(track)) * cues.HOP * rate / cues.RATE
    voiced = np.interp(places, centres, track[:, cues.VOICING]) > _VOICED
    periods = np.exp(np.interp(places, centres, median_filter(track[:, cues.LOG_PERIOD], 3))) * rate / cues.RATE
    cycles = np.cumsum(1 / periods)
    pulses = np.maximum(0, 1 - np.abs(cycles - cycles.round()) * periods) * np.sqrt(periods) - periods**-0.5
    return pulses.astype(np.float32), voiced.astype(np.float32)


def _all_pole_envelopes(frames: Floats, size: int, rate: int) -> Floats:
    """Return the natural-log magnitude response of each frame's linear-prediction filter."""
    predictors = np.empty((len(frames), 4 + min(rate // 1000, 32)))
    for frame, predictor in zip(frames, predictors, strict=True):
        cues.predict(frame, predictor)
    return -np.log(np.abs(np.fft.rfft(predictors.astype(np.float32), size)) + 1e-6)


def _cepstral_envelopes(frames: Floats, size: int, rate: int) -> Floats:
    """Return each frame's log magnitude, averaged over 200 Hz and cut to 2.5 ms of cepstrum to hide the harmonics."""
    from scipy import fft
    from scipy.ndimage import uniform_filter1d

    powers = uniform_filter1d(np.abs(fft.rfft(frames, size)) ** 2, max(1, round(200 * size / rate)), mode="mirror")
    cepstra, kept = fft.irfft(np.log(np.abs(powers) + 1e-14) / 2), round(0.0025 * rate)
    cepstra[:, kept + 1 : -kept] = 0
    return fft.rfft(cepstra).real


def _energies(spectra: Floats) -> Floats:
    return np.vecdot(spectra, spectra).real[:, None] + 1e-20
