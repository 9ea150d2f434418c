"""Ways of degrading a test recording. The last condition of each leaves it as it is, and is the oracle's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from earwitness.audio.source import Audio, AudioLike
from earwitness.features.clip import Clip
from earwitness.features.front_end import LEAST_SPEECH_SECONDS, FrontEnd
from earwitness.features.speech import detect_speech
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import AudioError, EarwitnessError

_FLAT_BELOW_HZ = 100


@dataclass(frozen=True)
class Conditions:
    """``clips(audio, front_ends, rng)`` gives a clip for each label. ``durations`` are those of a truncation."""

    title: str
    axis: str
    labels: list[str]
    clips: Callable[[Audio, Sequence[FrontEnd], np.random.Generator], list[Clip]]
    durations: Sequence[float] = ()

    @property
    def least_seconds(self) -> float:
        """Tests with less speech are left out of every condition."""
        return max(self.durations, default=LEAST_SPEECH_SECONDS)


def truncations(durations: Sequence[float]) -> Conditions:
    """The first seconds of speech, cut before normalisation so that nothing leaks from the rest."""
    seconds = sorted(set(durations))
    if not seconds or not all(LEAST_SPEECH_SECONDS <= each < np.inf for each in seconds):
        raise EarwitnessError(f"durations must be {LEAST_SPEECH_SECONDS:g} s or more")
    labels = [*(f"{each:g} s" for each in seconds), "full"]
    return Conditions("Duration study", "Speech", labels, partial(_truncated, seconds), seconds)


def noise_levels(ratios_db: Sequence[float], noise: AudioLike | None, rate: int) -> Conditions:
    """Pink noise, or a looped recording, at each ratio to the power of the speech frames."""
    ratios = sorted(set(ratios_db))
    if not ratios or not all(-50 <= ratio <= 100 for ratio in ratios):
        raise EarwitnessError("signal-to-noise ratios must lie between -50 and 100 dB")
    recorded = None if noise is None else (source := Audio.of(noise)).read(rate)
    if recorded is not None and not (len(recorded) and recorded.std()):
        raise AudioError(f"{source}: is silent, so it cannot serve as noise")
    labels = [*(f"{ratio:g} dB" for ratio in ratios), "clean"]
    return Conditions("Noise study", "SNR", labels, partial(_noisy, ratios, recorded))


def _truncated(
    seconds: Sequence[float], audio: Audio, front_ends: Sequence[FrontEnd], _: np.random.Generator
) -> list[Clip]:
    """For an encoder, the samples stop where the last of those frames does."""
    whole, first, clips = Clip.of(audio, front_ends), front_ends[0], []
    heard = (
        whole.audio
        and not first.columns
        and np.flatnonzero(first.speech_flags(audio) | (not first.detect_speech)).tolist()
    )
    for count in (round(each / first.frame_seconds) for each in seconds):
        end = (heard[:count][-1] + 1) * first.frame_seconds if heard else None
        shorter = Audio((audio.head(first.sample_rate, end), first.sample_rate)) if end else None
        clips.append(Clip({each: frames[:count] for each, frames in whole.frames.items()}, shorter))
    return [*clips, whole]


def _noisy(
    ratios: Sequence[float],
    recorded: Floats | None,
    audio: Audio,
    front_ends: Sequence[FrontEnd],
    rng: np.random.Generator,
) -> list[Clip]:
    first = front_ends[0]
    clean = audio.read(rate := first.sample_rate)
    energies = first.statics((clean, rate))[:, 0]
    if not (speech := detect_speech(energies, first.speech_range_db)[0]).any():
        return [Clip.empty(front_ends)] * (len(ratios) + 1)
    added = (
        _pink(len(clean), rate, rng)
        if recorded is None
        else np.resize(np.roll(recorded, rng.integers(len(recorded))), len(clean))
    )
    added = added * np.sqrt(np.exp(energies[speech]).mean() / max(added.var(), 1e-20))
    gains = (*(10 ** (-ratio / 20) for ratio in ratios), 0)
    return [Clip.of(Audio(((clean + gain * added).astype(np.float32), rate)), front_ends) for gain in gains]


def _pink(length: int, rate: int, rng: np.random.Generator) -> Floats:
    size = 1 << length.bit_length()
    slope = np.maximum(np.fft.rfftfreq(size, 1 / rate), _FLAT_BELOW_HZ) ** -0.5
    return np.fft.irfft(np.fft.rfft(rng.standard_normal(size)) * slope)[:length]
