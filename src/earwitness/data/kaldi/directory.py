"""Read Kaldi data directories, and single lists or archives of audio or features."""

import math
from dataclasses import replace
from pathlib import Path

from earwitness.audio.source import OVERSHOOT_SECONDS, Audio
from earwitness.audio.stored_features import StoredFeatures, source_of
from earwitness.data.kaldi import LISTS, find_recording_list
from earwitness.data.kaldi.archives import entries_of, holds_arrays, keyed_lines, locator
from earwitness.data.kaldi.pipes import audio_from_command
from earwitness.data.labels import canonical_name
from earwitness.data.recording import Recording
from earwitness.runtime.errors import ListError


def read_kaldi(path: Path, allow_commands: bool = False) -> list[Recording]:
    """Read the recordings of a Kaldi list, with labels from the files beside it.

    For a directory, the list is its `wav.scp`, or else its `feats.scp`.
    """
    listing = find_recording_list(path) or path
    folder, sessions = listing.parent, dict[str, str]()
    if holds_arrays(listing):
        decisions = dict(entries_of(folder / "vad.scp")) if (folder / "vad.scp").is_file() else {}
        sources = [(key, Audio(StoredFeatures(entry, decisions.get(key)))) for key, entry in entries_of(listing)]
    else:
        locate, sources = locator(listing), []
        for key, place, where in keyed_lines(listing):
            if place.endswith("|"):
                sources.append((key, audio_from_command(place, locate, allow_commands, where)))
            else:
                sources.append((key, Audio(source_of(locate(place)))))
    if (segments := folder / "segments").is_file() and listing.name in LISTS:
        rows, whole = [(key, rest.split(), where) for key, rest, where in keyed_lines(segments)], dict(sources)
        sessions = {key: fields[0] for key, fields, _ in rows}
        if listing.name == "wav.scp":
            sources = [(key, _segment(whole, fields, where)) for key, fields, where in rows]

    speakers, genders = speakers_in(folder), genders_in(folder)
    gender_of = {key: genders.get(speaker, "").lower()[:1] or None for key, speaker in speakers.items()}
    return [Recording(key, audio, speakers.get(key), sessions.get(key), gender_of.get(key)) for key, audio in sources]


def speakers_in(folder: Path) -> dict[str, str]:
    """Return each utterance's speaker, from `utt2spk` or else `spk2utt`."""
    by_speaker = () if (folder / "utt2spk").is_file() else read_mapping(folder / "spk2utt").items()
    speakers = read_mapping(folder / "utt2spk") | {key: speaker for speaker, keys in by_speaker for key in keys.split()}
    return {key: canonical_name(speaker) for key, speaker in speakers.items()}


def genders_in(folder: Path) -> dict[str, str]:
    """Return each speaker's gender, from `spk2gender`."""
    return {canonical_name(speaker): gender for speaker, gender in read_mapping(folder / "spk2gender").items()}


def read_mapping(path: Path) -> dict[str, str]:
    """Read lines of `key value` into a dictionary, which is empty if the file is missing or empty."""
    return {key: value for key, value, _ in keyed_lines(path)} if path.is_file() and path.stat().st_size else {}


def _segment(whole: dict[str, Audio], fields: list[str], where: str) -> Audio:
    """Return the span of audio that the fields `recording start end [channel]` of a `segments` line describe.

    An end of −1 means the end of the recording, and channels count from 0.
    """
    try:
        name, start, end, *channels = fields[0], float(fields[1]), float(fields[2]), *map(int, fields[3:])
    except ValueError, IndexError:
        raise ListError(f"{where}: expected `utterance recording start end`, in seconds") from None
    if name not in whole:
        raise ListError(f"{where}: the recording {name!r} is not in wav.scp")
    if not (0 <= start < math.inf and (end == -1 or start < end < math.inf)):
        raise ListError(f"{where}: a segment must start at 0 or later, and end after its start")
    audio = whole[name]
    origin, channel = audio.start or 0, audio.channel or (channels[0] + 1 if channels else None)
    if audio.end is not None and origin + max(start, end) > audio.end + OVERSHOOT_SECONDS:
        raise ListError(f"{where}: runs past the part of {name!r} that wav.scp takes")
    return replace(audio, start=origin + start, end=audio.end if end == -1 else origin + end, channel=channel)
