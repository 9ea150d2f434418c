"""Ways of degrading a test recording. The last condition of each leaves it as it is, and is the oracle's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from earwitness.arrays import Floats
from earwitness.errors import AudioError, EarwitnessError
from earwitness.features.front_end import LEAST_SPEECH_SECONDS, FrontEnd
from earwitness.features.speech import detect_speech
from earwitness.io.audio import Audio, AudioLike

_FLAT_BELOW_HZ = 100


@dataclass(frozen=True)
class Conditions:
    """``frames(audio, front_end, rng)`` gives the speech frames for each label, not yet normalised.

    Tests with less speech than ``least_seconds`` are left out of every condition.
    """

    title: str
    axis: str
    labels: list[str]
    frames: Callable[[Audio, FrontEnd, np.random.Generator], list[Floats]]
    least_seconds: float = LEAST_SPEECH_SECONDS


def truncations(durations: Sequence[float]) -> Conditions:
    """The first seconds of speech, cut before normalisation so that nothing leaks from the rest."""
    seconds = sorted(set(durations))
    if not seconds or not all(LEAST_SPEECH_SECONDS <= each < np.inf for each in seconds):
        raise EarwitnessError(f"durations must be {LEAST_SPEECH_SECONDS:g} s or more")

    def frames(audio: Audio, front_end: FrontEnd, _: np.random.Generator) -> list[Floats]:
        speech = front_end.speech_frames(audio)
        ends = [*(round(each / front_end.frame_seconds) for each in seconds), None]
        return [speech[:end] for end in ends]

    return Conditions("Duration study", "Speech", [*(f"{each:g} s" for each in seconds), "full"], frames, seconds[-1])


def noise_levels(ratios_db: Sequence[float], noise: AudioLike | None, rate: int) -> Conditions:
    """Pink noise, or a looped recording, at each ratio to the power of the speech frames."""
    ratios = sorted(set(ratios_db))
    if not ratios or not all(-50 <= ratio <= 100 for ratio in ratios):
        raise EarwitnessError("signal-to-noise ratios must lie between -50 and 100 dB")
    recorded = None if noise is None else (source := Audio.of(noise)).read(rate)
    if recorded is not None and not (len(recorded) and recorded.std()):
        raise AudioError(f"{source}: is silent, so it cannot serve as noise")

    def frames(audio: Audio, front_end: FrontEnd, rng: np.random.Generator) -> list[Floats]:
        clean = audio.read(rate)
        energies = front_end.statics((clean, rate))[:, 0]
        speech = detect_speech(energies, front_end.speech_range_db)[0]
        if not speech.any():
            return [front_end.speech_frames((clean, rate))] * (len(ratios) + 1)
        added = (
            _pink(len(clean), rate, rng)
            if recorded is None
            else np.resize(np.roll(recorded, rng.integers(len(recorded))), len(clean))
        )
        added = added * np.sqrt(np.exp(energies[speech]).mean() / max(added.var(), 1e-20))
        return [
            front_end.speech_frames((clean + gain * added, rate))
            for gain in (*(10 ** (-ratio / 20) for ratio in ratios), 0)
        ]

    return Conditions("Noise study", "SNR", [*(f"{ratio:g} dB" for ratio in ratios), "clean"], frames)


def _pink(length: int, rate: int, rng: np.random.Generator) -> Floats:
    size = 1 << length.bit_length()
    slope = np.maximum(np.fft.rfftfreq(size, 1 / rate), _FLAT_BELOW_HZ) ** -0.5
    return np.fft.irfft(np.fft.rfft(rng.standard_normal(size)) * slope)[:length]
