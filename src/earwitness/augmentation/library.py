"""This module holds the recorded sounds that conditions draw from: noises, impulse responses, music and talkers."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np

from earwitness.audio.source import Audio
from earwitness.data.recording import Recording
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import AudioError, DataError, first_few
from earwitness.runtime.files import PathLike
from earwitness.runtime.progress import log

SOUND_SECONDS = 10  # how much of the start of a sound is used
_MOST_TALKERS = 128
_CACHED_SOUNDS = 640  # which bounds the cache at 410 MB for 16 kHz
_SOUND_KINDS = ("noise", "room", "music")


@dataclass(frozen=True)
class Sound:
    """A recorded sound is identified by a digest of its content, so its hash and `repr` do not depend on its path."""

    digest: str
    audio: Audio = field(compare=False, repr=False)
    speaker: str | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, audio: Audio, speaker: str | None = None) -> Self:
        """Identify a sound, and raise `AudioError` now, not in the middle of training, if it cannot be opened."""
        identity = (audio.layout, audio.sha256(), audio.start, audio.end, audio.channel)
        return cls(hashlib.sha256(repr(identity).encode()).hexdigest()[:16], audio, speaker)

    def read(self, rate: int) -> Floats:
        """Return the start of the sound at unit power. The array is cached, and so is read-only."""
        return _decoded(self, rate)


@dataclass(frozen=True)
class SoundLibrary:
    """A library lists the recorded sounds that conditions may use.

    Where it has no noises, rooms or music, simulated ones serve. With fewer than two talkers there is no babble.
    """

    noises: tuple[Sound, ...] = ()
    rooms: tuple[Sound, ...] = ()
    music: tuple[Sound, ...] = ()
    talkers: tuple[Sound, ...] = ()

    @classmethod
    def of(cls, sounds_from: PathLike = "", speech: Iterable[Recording] = ()) -> Self:
        """Gather a library from a collection of sounds, and from speech for babble.

        Args:
            sounds_from: A manifest whose `kind` column says `noise`, `room` or `music`, or a folder with subfolders
                of those names. A room is an impulse response. With an empty path, there are no such sounds.
            speech: Recordings, of which one each of up to 128 speakers becomes a talker.

        Raises:
            EarwitnessError: If `sounds_from` cannot be read, has none of these kinds, or lists an unreadable file.
        """
        sounds = _sounds_by_kind(Path(sounds_from)) if sounds_from else {}
        noises, rooms, music = (tuple(map(Sound.of, sounds.get(kind, ()))) for kind in _SOUND_KINDS)
        return cls(noises, rooms, music, _talkers(speech))


def unit_power(samples: Floats) -> Floats:
    """Return read-only float32 samples with a standard deviation of 1, or a single zero if they are silent."""
    deviation = samples.std() if len(samples) else 0
    scaled = (samples / deviation if deviation > 1e-10 else np.zeros(1)).astype(np.float32)
    scaled.flags.writeable = False
    return scaled


@lru_cache(_CACHED_SOUNDS)
def _decoded(sound: Sound, rate: int) -> Floats:
    """Decode a sound. One that is damaged past its header counts as silence, and does not cost a recording."""
    try:
        return unit_power(sound.audio.head(rate, SOUND_SECONDS))
    except AudioError as error:
        log.warning(f"left out of augmentation: {error}")
        return unit_power(np.zeros(1, np.float32))


def _sounds_by_kind(path: Path) -> dict[str, list[Audio]]:
    """Read a manifest or a folder of sounds. A kind may be named in the plural."""
    from earwitness.data.corpus import read_corpus
    from earwitness.data.manifest import PATH_HEADINGS, read_manifest
    from earwitness.data.tables import read_table

    recordings: Sequence[Recording]
    if path.is_file():
        recordings, column = read_manifest(path), read_table(path, PATH_HEADINGS).named("kind")
        kinds = [None] * len(recordings) if column is None else column.to_list()
    else:
        recordings = read_corpus(path)
        kinds = [recording.speaker for recording in recordings]  # which for a folder is the first subfolder
    sounds = defaultdict(list)
    for recording, kind in zip(recordings, kinds, strict=True):
        sounds[(kind or "unlabelled").lower().removesuffix("s")].append(recording.audio)
    if not sounds.keys() & _SOUND_KINDS:
        raise DataError(f"{path}: sounds need a kind column, or subfolders, that say noise, room or music")
    if unknown := sorted(sounds.keys() - _SOUND_KINDS):
        log.warning(f"{path}: left out sounds that are not noise, room or music: {first_few(unknown)}")
    return sounds


def _talkers(speech: Iterable[Recording]) -> tuple[Sound, ...]:
    """Choose one bona fide recording each of evenly spaced speakers. Unreadable ones are left for training to name."""
    by_speaker: dict[str, Audio] = {}
    for recording in speech:
        if recording.speaker and recording.attack is None:
            by_speaker.setdefault(recording.speaker, recording.audio.original)
    speakers, talkers = sorted(by_speaker), []
    for at in np.linspace(0, len(speakers), min(_MOST_TALKERS, len(speakers)), endpoint=False).astype(int):
        with suppress(AudioError):
            talkers.append(Sound.of(by_speaker[speakers[at]], speakers[at]))
    return tuple(talkers)
