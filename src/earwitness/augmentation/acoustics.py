"""This module degrades speech on its way to the microphone: by a room, a background, and the microphone itself."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from earwitness.augmentation import channels
from earwitness.augmentation.degradation import amplitude, log_uniform, new_seed, one_of, uniform
from earwitness.augmentation.library import Sound, SoundLibrary, unit_power
from earwitness.augmentation.sounds import ensemble
from earwitness.runtime.arrays import Floats

_RECORDED_SHARE = 0.6  # of the rooms, noises and music, where the library has any
_MUSIC_SECONDS = 8
_EARLY_SECONDS, _RESPONSE_SECONDS = 0.05, 1


@dataclass(frozen=True)
class Microphone:
    """This degradation colours speech with the simulated microphone that `seed` draws."""

    seed: int
    kind = "microphone"

    def __call__(self, samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
        return channels.convolved(samples, channels.microphone(rate, np.random.default_rng(self.seed)))


@dataclass(frozen=True)
class SimulatedRoom:
    """This degradation reverberates speech in the simulated room that `seed` draws."""

    seed: int
    kind = "room"

    def __call__(self, samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
        return channels.convolved(samples, channels.room(rate, np.random.default_rng(self.seed)))


@dataclass(frozen=True)
class RecordedRoom:
    """This degradation reverberates speech with a measured impulse response, varied so that a few give many rooms.

    The response starts at its onset, is stretched in time by `size`, and decays by a further 60 dB in `decay_seconds`.
    Its tail is then lowered, if need be, until the first 50 ms have `clarity_db` more energy than the rest (C50),
    which keeps speech intelligible even in a cathedral.
    """

    response: Sound
    size: float
    decay_seconds: float
    clarity_db: float
    kind = "room"

    def __call__(self, samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
        if not (measured := self.response.read(rate)).any():
            return samples
        onset = max(0, int(np.argmax(np.abs(measured) > 0.2 * np.abs(measured).max())) - rate // 1000)
        response = channels.resampled(measured[onset:][: _RESPONSE_SECONDS * rate], rate, rate * self.size)
        response = response * 1e-3 ** (np.arange(len(response), dtype=np.float32) / (rate * self.decay_seconds))
        early, late = np.split(response, [round(_EARLY_SECONDS * rate)])
        late *= min(1, float(np.linalg.norm(early) / (np.linalg.norm(late) + 1e-20) * amplitude(-self.clarity_db)))
        return channels.convolved(samples, response / (np.linalg.norm(response) + 1e-20))


@dataclass(frozen=True)
class SimulatedSound:
    """A simulated sound is a loop of coloured noise or of music, which `seed` draws."""

    kind: Literal["noise", "music"]
    seed: int
    speaker = None

    def read(self, rate: int) -> Floats:
        """Return the loop at unit power. The array is cached, and so is read-only."""
        return _synthesised(self, rate)


@dataclass(frozen=True)
class Background:
    """This degradation adds noise, music or babble: the sum of `sounds`, each looped from a random offset.

    `snr_db` is the ratio of the recording's power to the background's long-term power, so a passing noise is louder
    while it lasts.
    """

    kind: str
    sounds: tuple[Sound | SimulatedSound, ...]
    snr_db: float

    def __call__(self, samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
        loops = [sound.read(rate) for sound in self.sounds]
        background = sum(np.resize(np.roll(loop, rng.integers(len(loop))), len(samples)) for loop in loops)
        return samples + background * (samples.std() * amplitude(-self.snr_db) / max(len(loops), 1) ** 0.5)


def draw_microphone(rng: np.random.Generator, library: SoundLibrary) -> Microphone:
    """Draw a microphone."""
    return Microphone(new_seed(rng))


def draw_room(rng: np.random.Generator, library: SoundLibrary) -> SimulatedRoom | RecordedRoom:
    """Draw a room, either simulated or from the library."""
    if not library.rooms or rng.random() > _RECORDED_SHARE:
        return SimulatedRoom(new_seed(rng))
    size, decay_seconds = log_uniform(rng, 0.8, 1.25), log_uniform(rng, 0.4, 4)
    return RecordedRoom(one_of(rng, library.rooms), size, decay_seconds, clarity_db=uniform(rng, 2, 15))


def draw_noise(rng: np.random.Generator, library: SoundLibrary) -> Background:
    """Draw a noise, either simulated or from the library."""
    return Background("noise", (_draw_sound(rng, "noise", library.noises),), uniform(rng, 0, 30))


def draw_music(rng: np.random.Generator, library: SoundLibrary) -> Background:
    """Draw a music bed, either simulated or from the library."""
    return Background("music", (_draw_sound(rng, "music", library.music),), uniform(rng, 0, 30))


def draw_babble(rng: np.random.Generator, library: SoundLibrary) -> Background:
    """Draw the babble of three to ten of the library's talkers, or of all of them if it has fewer."""
    chosen = rng.permutation(len(library.talkers))[: rng.integers(3, 11)]
    return Background("babble", tuple(library.talkers[at] for at in chosen), uniform(rng, 2, 25))


def _draw_sound(
    rng: np.random.Generator, kind: Literal["noise", "music"], recorded: tuple[Sound, ...]
) -> Sound | SimulatedSound:
    return one_of(rng, recorded) if recorded and rng.random() < _RECORDED_SHARE else SimulatedSound(kind, new_seed(rng))


@lru_cache(64)
def _synthesised(sound: SimulatedSound, rate: int) -> Floats:
    """Synthesise a loop of music, or of noise that is steady or swells and fades."""
    from scipy import fft

    rng = np.random.default_rng(sound.seed)
    if sound.kind == "music":
        return unit_power(ensemble(_MUSIC_SECONDS, rate, rng))
    is_steady, noise = rng.random() < 0.7, fft.irfft(channels.noise_spectrum(rate, rng)[1])
    return unit_power(noise if is_steady else noise * channels.swells(len(noise), rate, rng))
