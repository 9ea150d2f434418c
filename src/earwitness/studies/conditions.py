"""Ways of degrading a test recording. The last condition of each leaves it as it is, and is the oracle's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from earwitness.audio.source import Audio, AudioLike
from earwitness.features.front_end import LEAST_SPEECH_SECONDS
from earwitness.features.segments import Segment
from earwitness.features.speech import detect_speech
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import AudioError, EarwitnessError

_FLAT_BELOW_HZ = 100

type Analyse = Callable[[Audio], Segment]


@dataclass(frozen=True)
class Conditions:
    """The conditions of a study.

    Attributes:
        title: The study's title.
        axis: What the conditions vary, as a table's heading.
        labels: The name of each condition.
        segments: Given a recording, a function that analyses audio and a generator, makes a segment for each label.
        durations: The seconds to which tests are truncated, if they are.
    """

    title: str
    axis: str
    labels: list[str]
    segments: Callable[[Audio, Analyse, np.random.Generator], list[Segment]]
    durations: Sequence[float] = ()

    @property
    def least_seconds(self) -> float:
        """The speech that a test needs, or else it is left out of every condition."""
        return max(self.durations, default=LEAST_SPEECH_SECONDS)


def truncations(durations: Sequence[float]) -> Conditions:
    """Keep the first seconds of speech, cut before normalisation so that nothing leaks from the rest."""
    seconds = sorted(set(durations))
    if not seconds or not all(LEAST_SPEECH_SECONDS <= duration < np.inf for duration in seconds):
        raise EarwitnessError(f"durations must be {LEAST_SPEECH_SECONDS:g} s or more")
    labels = [*(f"{duration:g} s" for duration in seconds), "full"]
    return Conditions("Duration study", "Speech", labels, partial(_truncated, seconds), seconds)


def noise_levels(ratios_db: Sequence[float], noise: AudioLike | None, rate: int) -> Conditions:
    """Add pink noise, or a looped recording, at each ratio to the power of the speech frames."""
    ratios = sorted(set(ratios_db))
    if not ratios or not all(-50 <= ratio <= 100 for ratio in ratios):
        raise EarwitnessError("signal-to-noise ratios must lie between -50 and 100 dB")
    recorded = None if noise is None else (source := Audio.of(noise)).read(rate)
    if recorded is not None and not (len(recorded) and recorded.std()):
        raise AudioError(f"{source}: is silent, so it cannot serve as noise")
    labels = [*(f"{ratio:g} dB" for ratio in ratios), "clean"]
    return Conditions("Noise study", "SNR", labels, partial(_noisy, ratios, recorded))


def _truncated(seconds: Sequence[float], audio: Audio, analyse: Analyse, _: np.random.Generator) -> list[Segment]:
    whole = analyse(audio)
    counts = (round(duration / whole.front_end.frame_seconds) for duration in seconds)
    crops = [whole.between(0, whole.speech.span_of(slice(count))[1]) if whole.seconds else whole for count in counts]
    return [*crops, whole]


def _noisy(
    ratios: Sequence[float], recorded: Floats | None, audio: Audio, analyse: Analyse, rng: np.random.Generator
) -> list[Segment]:
    whole = analyse(audio)
    clean = audio.read(rate := whole.front_end.sample_rate)
    energies = whole.front_end.statics((clean, rate))[:, 0]
    if not (speech := detect_speech(energies, whole.front_end.speech_range_db)[0]).any():
        return [whole] * (len(ratios) + 1)
    if recorded is None:
        noise = _pink(len(clean), rate, rng)
    else:
        noise = np.resize(np.roll(recorded, rng.integers(len(recorded))), len(clean))
    noise = noise * np.sqrt(np.exp(energies[speech]).mean() / max(float(noise.var()), 1e-20))
    mixtures = ((clean + 10 ** (-ratio / 20) * noise).astype(np.float32) for ratio in ratios)
    return [*(analyse(Audio((samples, rate))) for samples in mixtures), whole]


def _pink(length: int, rate: int, rng: np.random.Generator) -> Floats:
    size = 1 << length.bit_length()
    slope = np.maximum(np.fft.rfftfreq(size, 1 / rate), _FLAT_BELOW_HZ) ** -0.5
    return np.fft.irfft(np.fft.rfft(rng.standard_normal(size)) * slope)[:length]
