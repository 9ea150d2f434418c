"""List the open corpora that `setup` can download, and read each one with its speakers, sessions and genders."""

import math
import re
import shutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import soundfile

from earwitness.audio.source import Audio
from earwitness.data.corpus import Corpus, read_corpus
from earwitness.data.kaldi.directory import read_mapping
from earwitness.data.recording import Recording
from earwitness.runtime.downloads import Archive, download, unpack
from earwitness.runtime.errors import DataError, WriteError

_ADULT_AGE = 18
_WORD_FILE = re.compile(r"(?:[a-z]+_)?([0-9a-f]{8})_nohash_\d+(?:\.wav)+")
_WORD_RATE = 16_000
_JOINED_WORDS, _LEAST_JOINED_WORDS = 6, 4
_FADE = np.linspace(0, 1, _WORD_RATE // 200, dtype=np.float32)


@dataclass(frozen=True)
class OpenCorpus:
    """An open corpus is a set of pinned archives, and the way to read what they hold.

    Attributes:
        name: Its name in messages.
        credit: Its makers and its licence.
        prefix: The letters before its ids and speakers, which keep them apart from those of other corpora.
        archives: The files to download. All are unpacked into one folder.
        read: Returns the recordings in that folder.
        prepare: Changes the folder once, after it is unpacked.
    """

    name: str
    credit: str
    prefix: str
    archives: tuple[Archive, ...]
    read: Callable[[Path], list[Recording]]
    prepare: Callable[[Path], None] | None = None

    def unpacked_in(self, folder: Path) -> Path:
        """Return its folder below `folder`, which is named after the archives' hashes and exists only when whole."""
        return folder / "-".join([self.prefix, *(archive.sha256[:8] for archive in self.archives)])

    def fetch(self, downloads: Path, folder: Path) -> Corpus:
        """Download the archives into `downloads` and unpack them below `folder`, if need be, and read the corpus."""
        if not (unpacked := self.unpacked_in(folder)).is_dir():
            self._unpack([download(archive, downloads) for archive in self.archives], unpacked)
        if not (recordings := self.read(unpacked)):
            raise DataError(f"{unpacked}: holds no recordings of {self.name}; delete it, and run the command again")
        return Corpus(
            (replace(r, id=f"{self.prefix}{r.id}", speaker=f"{self.prefix}{r.speaker}") for r in recordings), self.name
        )

    def _unpack(self, files: list[Path], unpacked: Path) -> None:
        unfinished = unpacked.with_suffix(".partial")
        shutil.rmtree(unfinished, ignore_errors=True)
        try:
            unfinished.mkdir(parents=True)
            for file in files:
                unpack(file, unfinished)
            if self.prepare:
                self.prepare(unfinished)
            unfinished.rename(unpacked)
        except (OSError, soundfile.SoundFileError) as error:
            raise WriteError(
                f"{unpacked}: cannot be written ({getattr(error, 'strerror', None) or error}); "
                "make room there, and run the command again to resume"
            ) from error
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)


def _read_librispeech(folder: Path) -> list[Recording]:
    """Read every subset, with chapters as sessions."""
    return list(read_corpus(folder / "LibriSpeech"))


def _read_speechocean(folder: Path) -> list[Recording]:
    """Read the adults of both parts, which are Kaldi data directories with paths that start at their parent."""
    recordings = []
    for listing in sorted(folder.glob("*/*/wav.scp")):
        speakers, ages, genders = (read_mapping(listing.with_name(f)) for f in ("utt2spk", "spk2age", "spk2gender"))
        for utterance, path in read_mapping(listing).items():
            if int(ages.get(speaker := speakers[utterance], 0)) >= _ADULT_AGE:
                audio = Audio(listing.parents[1] / path)
                recordings.append(Recording(f"{speaker}/{utterance}", audio, speaker, None, genders.get(speaker)))
    return recordings


def _join_words(folder: Path) -> None:
    """Join each speaker's one-second words into recordings of 4 to 7 words, as `joined/SPEAKER/N.wav`.

    Each word fades in and out over 5 ms, so that the joins do not click. A speaker with fewer than 4 is left out.
    """
    words = defaultdict(list)
    for file in sorted(folder.glob("*/*.wav")):
        if file.parent.name != "_silence_" and (match := _WORD_FILE.fullmatch(file.name)):
            words[match[1]].append(file)
    for speaker, files in words.items():
        count = min(len(files) // _LEAST_JOINED_WORDS, math.ceil(len(files) / _JOINED_WORDS))
        for number in range(count):
            pieces = [Audio(file).read(_WORD_RATE).copy() for file in files[number::count]]
            for samples in pieces:
                samples[: len(_FADE)] *= _FADE[: len(samples)]
                samples[-len(_FADE) :] *= _FADE[: len(samples)][::-1]
            (folder / "joined" / speaker).mkdir(parents=True, exist_ok=True)
            soundfile.write(folder / "joined" / speaker / f"{number}.wav", np.concatenate(pieces), _WORD_RATE, "PCM_16")


def _read_joined_words(folder: Path) -> list[Recording]:
    return list(read_corpus(folder / "joined"))


_OPENSLR = "https://www.openslr.org/resources"

LIBRISPEECH = OpenCorpus(
    "LibriSpeech",
    "Panayotov, Chen, Povey and Khudanpur, 2015; CC BY 4.0",
    "ls",
    (
        Archive(
            f"{_OPENSLR}/12/dev-clean.tar.gz",
            337_926_286,
            "76f87d090650617fca0cac8f88b9416e0ebf80350acb97b343a85fa903728ab3",
        ),
    ),
    _read_librispeech,
)
SPEECH_COMMANDS = OpenCorpus(
    "Speech Commands",
    "Warden, 2018; CC BY 4.0",
    "sc",
    (
        Archive(
            "https://storage.googleapis.com/download.tensorflow.org/data/speech_commands_test_set_v0.02.tar.gz",
            112_563_277,
            "cc2a00c1147c2254e9be3fa0f779d8c17421dc349b86366567a8edfa9acd51df",
        ),
    ),
    _read_joined_words,
    _join_words,
)
SPEECHOCEAN = OpenCorpus(
    "speechocean762",
    "Zhang and others, 2021; CC BY 4.0",
    "so",
    (
        Archive(
            f"{_OPENSLR}/101/speechocean762.tar.gz",
            520_810_923,
            "876c34b828c2ebcc35ba2ff1ba5947d50e6b0162fc4a4af91db0942422b3bdd5",
        ),
    ),
    _read_speechocean,
)

SETUP_CORPORA = (LIBRISPEECH, SPEECHOCEAN, SPEECH_COMMANDS)
