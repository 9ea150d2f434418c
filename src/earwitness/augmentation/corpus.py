"""This module derives further training recordings from a corpus: through channels, at other speeds, or as spoofs.

A derived recording is its original with an effect attached, so its samples are computed when read and never stored.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, field_validator

from earwitness.audio.source import Audio
from earwitness.augmentation import attacks, channels
from earwitness.augmentation.conditions import KINDS, Condition, expand_kinds
from earwitness.augmentation.library import SoundLibrary
from earwitness.data.recording import Recording
from earwitness.runtime.arrays import Floats
from earwitness.runtime.settings import LISTED, Settings

_CROP_SECONDS, _FORGED_SECONDS = 30, 6  # how much of the start of a recording is used
_LEAST_SECONDS = 0.1


class AugmentationSettings(Settings):
    """These settings say how many augmentations and spoofs training derives from each speaker's recordings.

    `sounds_from` names a manifest or folder of recorded noises, rooms and music (see `SoundLibrary.of`), and
    `leave_out` lists the kinds of degradation that training never draws.
    """

    channels: int = Field(default=0, ge=0, le=100)
    speeds: Annotated[tuple[Annotated[float, Field(ge=0.5, le=2)], ...], LISTED] = ()
    recordings: int = Field(default=20, ge=1)
    vocoded: int = Field(default=0, ge=0)
    replayed: int = Field(default=0, ge=0)
    sounds_from: str = ""
    leave_out: Annotated[tuple[str, ...], LISTED] = ()

    @field_validator("leave_out")
    @classmethod
    def _check_kinds(cls, kinds: tuple[str, ...]) -> tuple[str, ...]:
        expand_kinds(kinds)
        return kinds

    @property
    def kinds(self) -> tuple[str, ...]:
        """Return the kinds of degradation that training may draw."""
        left_out = expand_kinds(self.leave_out)
        return tuple(kind for kind in KINDS if kind not in left_out)


@dataclass(frozen=True)
class Augmentation:
    """This effect applies a spoofing attack, a change of speed and a channel, in that order.

    The channel is a given condition, or else a codec or `any_channel` drawn from `seed`, so that effects with the same
    seed share it.
    """

    seed: tuple[int, ...]
    seconds: float
    channel: Condition | Literal["none", "codec", "any"]
    speed: float = 1
    attack: Literal["vocoded", "replayed"] | None = None

    def __call__(self, original: Audio, rate: int) -> Floats:
        """Return the first `seconds` of the original at `rate`, with the effect applied."""
        samples = original.head(rate, self.seconds)
        if len(samples) < _LEAST_SECONDS * rate:
            return samples
        attack_rng, channel_rng = np.random.default_rng(self.seed).spawn(2)
        if self.attack:
            samples = (attacks.vocoded if self.attack == "vocoded" else attacks.replayed)(samples, rate, attack_rng)
        samples = channels.resampled(samples, rate * self.speed, rate)
        if isinstance(self.channel, Condition):
            return self.channel(samples, rate, channel_rng)
        if self.channel == "none":
            return samples
        return (channels.coded if self.channel == "codec" else channels.any_channel)(samples, rate, channel_rng)


def augmented(
    recordings: Sequence[Recording], settings: AugmentationSettings, seed: int = 0, library: SoundLibrary | None = None
) -> list[Recording]:
    """Return augmentations of each speaker's bona fide recordings, each in a random condition of its own.

    A recording gets `settings.channels` of them at its own speed, and one at each of `settings.speeds`. By default the
    library has the sounds of `settings.sounds_from`, and babble from these recordings.
    """
    if not (speeds := [1.0] * settings.channels + list(settings.speeds)):
        return []
    library, kinds, augmentations = library or SoundLibrary.of(settings.sounds_from, recordings), settings.kinds, []
    for recording, key in _sample_by_speaker(recordings, settings.recordings):
        for number, speed in enumerate(speeds, 1):
            condition = Condition.draw(np.random.default_rng((seed, key, number)), library, kinds)
            effect = Augmentation((seed, key, number), _CROP_SECONDS, condition.for_speaker(recording.speaker), speed)
            augmentations.append(_with_effect(recording, f"augmentation {number}", effect))
    return augmentations


def forged(recordings: Sequence[Recording], settings: AugmentationSettings, seed: int = 0) -> list[Recording]:
    """Return spoofs, each after a bona fide twin of the same stretch of speech. Half of the pairs share a codec."""
    pairs = []
    for number, attack in enumerate(("vocoded", "replayed")):
        for recording, key in _sample_by_speaker(recordings, getattr(settings, attack)):
            twin = Augmentation((seed, key, 0, number), _FORGED_SECONDS, "codec" if key % 2 else "none")
            spoof = _with_effect(recording, attack, replace(twin, attack=attack))  # type: ignore[arg-type]
            pairs += [_with_effect(recording, f"not {attack}", twin), replace(spoof, attack=attack)]
    return pairs


def speed_of(recording: Recording) -> float:
    """Return the factor by which an augmentation changed the recording's speed, or 1 if none did."""
    return effect.speed if isinstance(effect := recording.audio.effect, Augmentation) else 1


def _with_effect(recording: Recording, name: str, effect: Augmentation) -> Recording:
    """Attach an effect to a recording. It keeps its session, which for unlabelled audio in memory is its id."""
    session = recording.session or (recording.id if recording.audio.is_in_memory else None)
    audio = replace(recording.audio, effect=effect)
    return replace(recording, id=f"{recording.id} ({name})", audio=audio, session=session)


def _sample_by_speaker(recordings: Sequence[Recording], most: int) -> Iterator[tuple[Recording, int]]:
    """Yield up to `most` evenly spaced bona fide recordings a speaker, each with a number that seeds its effects."""
    by_speaker = defaultdict(list)
    for recording in recordings:
        if recording.attack is None:
            by_speaker[recording.speaker or recording.id].append(recording)
    for speaker, candidates in by_speaker.items():
        for at in np.linspace(0, len(candidates) - 1, min(most, len(candidates))).round().astype(int):
            yield candidates[at], zlib.crc32(f"{speaker} {at}".encode(errors="replace"))
