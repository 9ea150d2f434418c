"""More training recordings from those at hand: through other channels, at other speeds, or forged.

Each is its original with an effect attached, so its samples are made when they are read and never stored.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from earwitness.audio.source import Audio
from earwitness.augmentation import attacks as forgery
from earwitness.augmentation import channels
from earwitness.data.recording import Recording
from earwitness.runtime.arrays import Floats
from earwitness.runtime.settings import LISTED, Settings

_ALTERED_SECONDS, _FORGED_SECONDS = 30, 6  # the most that is taken of a recording
_LEAST_SECONDS = 0.1


class AugmentationSettings(Settings):
    channels: int = Field(default=0, ge=0, le=100)
    speeds: Annotated[tuple[Annotated[float, Field(ge=0.5, le=2)], ...], LISTED] = ()
    recordings: int = Field(default=20, ge=1)
    vocoded: int = Field(default=0, ge=0)
    replayed: int = Field(default=0, ge=0)
    sounds: int = Field(default=0, ge=0, le=20_000)


@dataclass(frozen=True)
class Augmentation:
    """In order: a forgery, a change of speed, and a channel. With one ``seed``, the channel is the same."""

    seed: tuple[int, ...]
    seconds: float
    channel: Literal["none", "codec", "any"]
    speed: float = 1
    attack: Literal["vocoded", "replayed"] | None = None

    def __call__(self, original: Audio, rate: int) -> Floats:
        samples = original.head(rate, self.seconds)
        if len(samples) < _LEAST_SECONDS * rate:
            return samples
        forging, passing = np.random.default_rng(self.seed).spawn(2)
        if self.attack:
            samples = (forgery.vocoded if self.attack == "vocoded" else forgery.replayed)(samples, rate, forging)
        samples = channels.resampled(samples, rate * self.speed, rate)
        if self.channel == "none":
            return samples
        return (channels.coded if self.channel == "codec" else channels.any_channel)(samples, rate, passing)


def augmented(recordings: Sequence[Recording], settings: AugmentationSettings, seed: int = 0) -> list[Recording]:
    """Versions of each speaker's bona fide recordings through random channels, at its own speed and at the others."""
    speeds = [1.0] * settings.channels + list(settings.speeds)
    return [
        _altered(recording, f"version {number}", Augmentation((seed, key, number), _ALTERED_SECONDS, "any", speed))
        for recording, key in _some_of_each_speaker(recordings, settings.recordings if speeds else 0)
        for number, speed in enumerate(speeds, 1)
    ]


def forged(recordings: Sequence[Recording], settings: AugmentationSettings, seed: int = 0) -> list[Recording]:
    """Spoofs, each with a bona fide twin of the same stretch of speech. Half the pairs go through a codec together."""
    pairs = []
    for number, attack in enumerate(("vocoded", "replayed")):
        for recording, key in _some_of_each_speaker(recordings, getattr(settings, attack)):
            twin = Augmentation((seed, key, 0, number), _FORGED_SECONDS, "codec" if key % 2 else "none")
            spoof = _altered(recording, attack, replace(twin, attack=attack))  # type: ignore[arg-type]
            pairs += [_altered(recording, f"not {attack}", twin), replace(spoof, attack=attack)]
    return pairs


def speed_of(recording: Recording) -> float:
    return effect.speed if isinstance(effect := recording.audio.effect, Augmentation) else 1


def _altered(recording: Recording, name: str, alteration: Augmentation) -> Recording:
    """It keeps its original's session, which for unlabelled audio in memory goes by the id."""
    session = recording.session or (recording.id if recording.audio.is_in_memory else None)
    audio = replace(recording.audio, effect=alteration)
    return replace(recording, id=f"{recording.id} ({name})", audio=audio, session=session)


def _some_of_each_speaker(recordings: Sequence[Recording], most: int) -> Iterator[tuple[Recording, int]]:
    """Up to ``most`` bona fide recordings a speaker, evenly spaced, each with a number to seed its effects."""
    by_speaker = defaultdict(list)
    for recording in recordings:
        if recording.attack is None:
            by_speaker[recording.speaker or recording.id].append(recording)
    for speaker, own in by_speaker.items():
        for at in np.linspace(0, len(own) - 1, min(most, len(own))).round().astype(int):
            yield own[at], zlib.crc32(f"{speaker} {at}".encode(errors="replace"))
