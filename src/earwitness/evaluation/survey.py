"""Check a corpus before training on it, and report what it contains and what is wrong with it."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from earwitness.audio.stored_features import StoredFeatures
from earwitness.data.corpus import CorpusLike, read_corpus
from earwitness.data.embeddings import is_embeddings_file
from earwitness.data.recording import Recording
from earwitness.evaluation.text import text_table
from earwitness.features.front_end import FrontEnd
from earwitness.runtime.errors import AudioError, DataError
from earwitness.runtime.progress import captured_notes, stage
from earwitness.runtime.threads import check_not_cancelled, map_recordings

_SHOWN = 20


class _Measurements(NamedTuple):
    """This class holds what was measured on one recording, or the error that reading it raised.

    `digest` is a hash of the speech frames, so it is the same for a duplicate in another lossless format.
    """

    rate: int | None = None
    seconds: float = 0
    speech_seconds: float = 0
    is_narrow: bool = False
    digest: bytes | None = None
    error: str | None = None
    loss: str | None = None


@dataclass(frozen=True)
class Survey:
    """A survey summarises a corpus and lists its problems. Printing it gives a report.

    Attributes:
        recordings: The number of recordings.
        speakers: The number of named speakers.
        speakers_with_several_sessions: How many of them have two or more sessions. A recording with no session
            label counts as a session.
        hours: The total duration of the audio.
        speech_hours: The total duration of the detected speech.
        rates: The number of recordings at each sample rate, in hertz.
        narrow_band: The number of recordings that are limited to the telephone band.
        genders: The number of speakers of each gender.
        attacks: The number of spoofs of each attack.
        unlabelled: The ids of the recordings that have no speaker.
        unreadable: The error message for each id that could not be read.
        silent: The ids of the recordings that have no speech.
        duplicates: Groups of ids whose recordings have identical speech.
        shared_speakers: The names of the speakers who are also in the other corpus.
        shared_recordings: Pairs of an id in this corpus and an id in the other that have identical speech.
        incomplete: What is lost of each id that was read but is cut short or slightly damaged.
        passed_over: The files in the corpus's folders that were not taken as recordings. They are not a problem.
    """

    recordings: int
    speakers: int
    speakers_with_several_sessions: int
    hours: float
    speech_hours: float
    rates: dict[int, int]
    narrow_band: int
    genders: dict[str, int]
    attacks: dict[str, int]
    unlabelled: list[str]
    unreadable: dict[str, str]
    silent: list[str]
    duplicates: list[list[str]]
    shared_speakers: list[str]
    shared_recordings: list[list[str]]
    incomplete: dict[str, str]
    passed_over: list[str]

    @property
    def is_clean(self) -> bool:
        """Return True if nothing is unreadable, incomplete, silent, duplicated or shared with the other corpus."""
        return not any(self._findings().values())

    def as_dict(self) -> dict[str, Any]:
        """Return the attributes by name, in a form that can be written as JSON."""
        return asdict(self)

    def __str__(self) -> str:
        rows = {
            "Recordings": f"{self.recordings:,}",
            "Speakers": f"{self.speakers:,}",
            "  with several sessions": f"{self.speakers_with_several_sessions:,}",
            **{f"  of gender {name}": f"{count:,}" for name, count in self.genders.items()},
            "Hours": f"{self.hours:,.2f}",
            "  of speech": f"{self.speech_hours:,.2f}",
            **{f"Recordings at {rate:,} Hz": f"{count:,}" for rate, count in self.rates.items()},
            "Narrow-band": f"{self.narrow_band:,}",
            "With no speaker": f"{len(self.unlabelled):,}",
            **{f"Spoofs of {name}": f"{count:,}" for name, count in self.attacks.items()},
        }
        parts = [text_table(list(rows.items()))]
        for title, lines in (self._findings() | {"Files passed over": self.passed_over}).items():
            rest = [f"and {len(lines) - _SHOWN:,} more, which --json lists"] * (len(lines) > _SHOWN)
            parts += ["\n  ".join([f"{title}: {len(lines):,}", *lines[:_SHOWN], *rest])] * bool(lines)
        return "\n\n".join(parts + ["Nothing is unreadable, silent, repeated or shared."] * self.is_clean)

    def _findings(self) -> dict[str, list[str]]:
        """Return the lines to print for each kind of problem."""
        return {
            "Unreadable": list(self.unreadable.values()),
            "Incomplete": list(self.incomplete.values()),
            "No speech": self.silent,
            "Duplicates": [" = ".join(group) for group in self.duplicates],
            "Speakers in both corpora": self.shared_speakers,
            "Recordings in both corpora": [" = ".join(pair) for pair in self.shared_recordings],
        }


def check(data: CorpusLike, against: CorpusLike | None = None, *, channel: int | None = None) -> Survey:
    """Read every recording of a corpus, summarise it, and list what is unreadable, incomplete, silent or duplicated.

    Args:
        data: The corpus, in any form that `read_corpus` accepts.
        against: A second corpus, such as a test set, that should share no speaker name or recording with it.
        channel: The channel to read, counting from 1, for recordings that do not specify one.

    Returns:
        The summary and the problems. Unreadable audio is listed there and does not raise an error.

    Raises:
        DataError: If a corpus is missing or empty, or is a file of embeddings.
        ListError: If a manifest or another list is malformed.
    """
    if stored := next(filter(is_embeddings_file, (data, against)), None):
        raise DataError(f"{stored!s}: holds embeddings, and only recordings can be checked")
    recordings, others = read_corpus(data, channel), [] if against is None else read_corpus(against, channel)
    measured = dict(zip((recording.id for recording in recordings), _measure_all(recordings), strict=True))
    genders = {recording.speaker: recording.gender for recording in recordings}
    sessions, ids_by_digest = defaultdict(set), defaultdict(list)
    for recording in recordings:
        if recording.speaker is not None:
            sessions[recording.speaker].add(recording.session or recording.id)
        if digest := measured[recording.id].digest:
            ids_by_digest[digest].append(recording.id)
    results = measured.values()
    return Survey(
        recordings=len(recordings),
        speakers=len(sessions),
        speakers_with_several_sessions=sum(len(names) > 1 for names in sessions.values()),
        hours=sum(result.seconds for result in results) / 3600,
        speech_hours=sum(result.speech_seconds for result in results) / 3600,
        rates=dict(sorted(Counter(result.rate for result in results if result.rate).items())),
        narrow_band=sum(result.is_narrow for result in results),
        genders=dict(sorted(Counter(gender for name in sessions if (gender := genders[name])).items())),
        attacks=dict(sorted(Counter(recording.attack for recording in recordings if recording.attack).items())),
        unlabelled=[recording.id for recording in recordings if recording.speaker is None],
        unreadable={name: result.error for name, result in measured.items() if result.error},
        silent=[name for name, result in measured.items() if not (result.error or result.digest)],
        duplicates=[group for group in ids_by_digest.values() if len(group) > 1],
        shared_speakers=sorted({other.speaker for other in others if other.speaker} & sessions.keys()),
        shared_recordings=[
            [ids_by_digest[result.digest][0], other.id]
            for other, result in zip(others, _measure_all(others), strict=True)
            if result.digest and result.digest in ids_by_digest
        ],
        incomplete={name: result.loss for name, result in measured.items() if result.loss},
        passed_over=list(recordings.passed_over),
    )


def _measure_all(recordings: Sequence[Recording]) -> Iterator[_Measurements]:
    """Read the recordings in parallel, and yield their measurements in order."""
    front_end = FrontEnd(deltas=0)

    def measure(recording: Recording) -> _Measurements:
        check_not_cancelled()
        advance(1)
        audio, losses = recording.audio, list[str]()
        try:
            if isinstance(audio.source, StoredFeatures):
                every, speech = audio.source.read()
                rate, frames, narrow, count = None, every[speech], False, len(every)
            else:
                with captured_notes() as losses:
                    rate, statics = audio.layout[0], front_end.statics(audio)
                frames, count = front_end.select(statics).values, len(statics)
                narrow = front_end.is_narrow_band(frames)
        except AudioError as error:
            return _Measurements(error=str(error))
        digest = hashlib.sha256(frames.tobytes()).digest() if len(frames) else None
        seconds, speech_seconds = count * front_end.frame_seconds, len(frames) * front_end.frame_seconds
        return _Measurements(rate, seconds, speech_seconds, narrow, digest, loss="; ".join(losses) or None)

    if recordings:
        with stage("Reading", len(recordings)) as advance:
            yield from map_recordings(measure, recordings)
