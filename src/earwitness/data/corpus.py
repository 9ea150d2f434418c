"""Read audio files, folders, manifests and Kaldi data directories as one list of recordings."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path

from earwitness.audio import htk
from earwitness.audio.names import Name, RawFormat, parse_name, raw_remedy
from earwitness.audio.source import Audio, AudioLike
from earwitness.audio.stored_features import source_of
from earwitness.data.kaldi import find_recording_list, is_kaldi
from earwitness.data.recording import Recording
from earwitness.data.trees import is_protocol, protocol_recordings, read_tree
from earwitness.runtime.errors import DataError, ListError, first_few
from earwitness.runtime.files import AUDIO_SUFFIXES, RAW_SUFFIXES, PathLike
from earwitness.runtime.progress import log

MANIFEST_SUFFIXES = (".tsv", ".csv", ".txt", ".json", ".jsonl", ".gz")
_TEXT_SUFFIXES = (*MANIFEST_SUFFIXES, ".md", ".ndx", ".trn")

type CorpusLike = AudioLike | Mapping[str, AudioLike] | Iterable[Recording | PathLike]


class Corpus(list[Recording]):
    """A corpus is a list of recordings that also remembers where they came from.

    Attributes:
        origin: The path or description that error messages use for the corpus.
        held_out: The ids of the recordings that the corpus reserves for evaluation. Training leaves them out.
        passed_over: The files in its folders that were not taken as recordings, and any folder that cannot be listed.
    """

    def __init__(
        self,
        recordings: Iterable[Recording],
        origin: str,
        held_out: Set[str] = frozenset(),
        passed_over: Sequence[str] = (),
    ) -> None:
        super().__init__(recordings)
        self.origin, self.held_out, self.passed_over = origin, held_out, passed_over


def read_corpus(data: CorpusLike, channel: int | None = None, *, allow_commands: bool = False) -> Corpus:
    """Read a corpus as a list of recordings with their labels. No audio is decoded.

    In a folder, a recording's id is its path below the folder, its speaker is the first subfolder, and its session
    is the subfolders after that. ASVspoof, VoxCeleb and LibriSpeech are recognised as they are unpacked, and are
    labelled from the lists that come with them. A note counts and names the files of a folder that are passed over.

    Args:
        data: An audio file, a folder, a manifest, a Kaldi data directory or list, or an ASVspoof protocol; a list
            of those or of `Recording` objects; audio in memory; or a mapping from id to audio. A file's name may end
            in a span or a channel, as in `"call.wav@8-12:2"`. Any name may end in the format of the files that have no
            header, as in `"calls@mulaw-8000"`.
        channel: The channel to read, counting from 1, for recordings that do not specify one.
        allow_commands: Whether a `wav.scp` or a Lhotse manifest may run programs. Use it only on lists that you trust.

    Returns:
        The recordings in order, as a list. A recording that is given twice is kept once.

    Raises:
        DataError: If a path does not exist, or there are no recordings.
        ListError: If a list is malformed, or one id is used with different audio or labels.
        FormatError: If a Kaldi archive is damaged.
    """
    held_out, passed_over = (set(data.held_out), [*data.passed_over]) if isinstance(data, Corpus) else (set(), [])
    recordings: list[Recording]
    if isinstance(data, str | os.PathLike):
        recordings = part = _from_name(os.fspath(data), allow_commands)
        held_out, passed_over = set(part.held_out), [*part.passed_over]
    elif isinstance(data, Mapping):
        recordings = [Recording(str(name), Audio.of(source)) for name, source in data.items()]
    elif isinstance(data, Iterable) and not _is_audio_in_memory(data):
        recordings = []
        for item in data:
            if isinstance(item, Recording):
                recordings.append(item)
            else:
                recordings += (part := read_corpus(item, allow_commands=allow_commands))  # type: ignore[arg-type]
                held_out |= part.held_out
                passed_over += part.passed_over
    else:
        audio = Audio.of(data)  # type: ignore[arg-type]
        recordings = [Recording(str(audio), audio)]
    if not recordings:
        raise DataError("no recordings were given")
    if channel is not None:
        recordings = [replace(r, audio=replace(r.audio, channel=r.audio.channel or channel)) for r in recordings]
    return Corpus(_without_repeats(recordings, describe_source(data)), describe_source(data), held_out, passed_over)


def describe_source(data: object) -> str:
    """Return the name that error messages use for `data`: its path, if it has one."""
    if isinstance(data, Corpus):
        return data.origin
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"


def _is_audio_in_memory(data: object) -> bool:
    """Return True for `(samples, rate)`, bytes, an open file or an array, which are iterable but are not lists."""
    samples_and_rate = isinstance(data, tuple) and len(data) == 2 and hasattr(data[1], "__int__")
    is_file = isinstance(data, bytes | bytearray | memoryview) or hasattr(data, "read")
    return samples_and_rate or is_file or hasattr(data, "dtype")


def _from_name(text: str, allow_commands: bool) -> Corpus:
    """Return the recordings at a path of any supported kind, which may end in a raw format, a span or a channel."""
    audio, name = Audio.of(text), parse_name(text)
    if not (path := Path(name.path)).exists():
        raise DataError(f"{name.path}: no such file or folder")
    if name.raw:
        RawFormat.parse(name.raw)
    if (corpus := _from_collection(path, allow_commands, name.raw is not None)) is None:
        return Corpus([Recording(text, audio)], text)
    if (name.start, name.end) != (None, None):
        raise DataError(f"{text}: only an audio file has spans; a manifest gives them in its start and end columns")
    corpus[:] = [_as_named(recording, name) for recording in corpus]
    return corpus


def _from_collection(path: Path, allow_commands: bool, reads_raw: bool) -> Corpus | None:
    """Return the recordings of a folder or a list, or None if the path is neither."""
    if find_recording_list(path) or is_kaldi(path):
        from earwitness.data.kaldi.directory import read_kaldi

        return Corpus(read_kaldi(path, allow_commands), str(path))
    if path.is_dir():
        return _from_folder(path, reads_raw)
    if is_protocol(path):
        return Corpus(protocol_recordings(path), str(path))
    if path.suffix.lower() in MANIFEST_SUFFIXES:
        from earwitness.data.manifest import read_manifest

        return Corpus(read_manifest(path, allow_commands), str(path))
    return None


def _as_named(recording: Recording, collection: Name) -> Recording:
    """Apply what follows a listed file's path, and then the raw format and the channel of its whole `collection`.

    That format is for files that are not named as a format with a header.
    """
    audio = recording.audio
    if isinstance(audio.source, Path) and ("@" in (file := audio.source.name) or ":" in file):
        named = Audio.of(audio.source)
        if (named.start, named.end) != (None, None) and (audio.start, audio.end) != (None, None):
            raise ListError(f"{collection.path}: {file} has a span in its name, and another beside it")
        audio = Audio.of(named, audio.start, audio.end, audio.channel)
    if collection.channel is not None and audio.channel is None:
        audio = replace(audio, channel=collection.channel)
    if collection.raw and not audio.raw:
        suffix = audio.source.suffix.lower() if isinstance(audio.source, Path) else ""
        audio = audio if suffix in AUDIO_SUFFIXES - RAW_SUFFIXES else replace(audio, raw=collection.raw)
    return recording if audio is recording.audio else replace(recording, audio=audio)


def _from_folder(root: Path, reads_raw: bool) -> Corpus:
    """Return the recordings in a folder, and note the files that are passed over.

    The id is the path below the root, the speaker is its first folder, and the session is the folders after that.
    Files that are named as having no header are recordings only if `reads_raw`, which says that their format is given.
    """
    files, closed_folders = _files_in(root)
    suffixes = [file.suffix.lower() for file in files]
    wanted = (AUDIO_SUFFIXES if reads_raw else AUDIO_SUFFIXES - RAW_SUFFIXES).intersection(suffixes) or htk.SUFFIXES
    chosen = [file for file, suffix in zip(files, suffixes, strict=True) if suffix in wanted]
    tree = read_tree(root, chosen) if chosen else None
    others = [file for file, suffix in zip(files, suffixes, strict=True) if suffix not in wanted]
    # Text comes last, as it is seldom what a reader misses. That of a known corpus is its labels and transcripts.
    texts = [file for file in others if file.suffix.lower() in _TEXT_SUFFIXES]
    others = [file for file in others if file.suffix.lower() not in _TEXT_SUFFIXES] + ([] if tree else texts)
    passed_over = ["/".join(file.parts[len(root.parts) :]) for file in (*closed_folders, *others)]
    raw_suffix = None if reads_raw else next((suffix for suffix in suffixes if suffix in RAW_SUFFIXES), None)
    remedy = f"; for {raw_suffix} files, {raw_remedy(raw_suffix, str(root))}" if raw_suffix else ""
    if not chosen:
        found = f", only {first_few(passed_over)}" if passed_over else ""
        raise DataError(f"{root}: holds no audio files{' with headers' * bool(remedy)}{found}{remedy}")
    if closed_folders:
        names = first_few(passed_over[: len(closed_folders)])
        log.warning(f"{root}: passed over {_counted(closed_folders, 'folder')} that cannot be opened: {names}")
    if others:
        names = first_few(passed_over[len(closed_folders) :])
        log.warning(f"{root}: passed over {_counted(others, 'file')} not named as audio: {names}{remedy}")
    if tree:
        return Corpus(tree[0], str(root), tree[1], passed_over)
    recordings = []
    for file in chosen:
        *folders, _ = parts = file.parts[len(root.parts) :]
        speaker, session = folders[0] if folders else None, "/".join(folders[1:]) or None
        recordings.append(Recording("/".join(parts), Audio(source_of(file)), speaker, session))
    return Corpus(recordings, str(root), passed_over=passed_over)


def _counted(paths: Sequence[Path], noun: str) -> str:
    return f"{len(paths):,} {noun}{'s' * (len(paths) > 1)}"


def _files_in(root: Path) -> tuple[list[Path], list[Path]]:
    """List the files below a folder in sorted order, and the folders that cannot be opened.

    Hidden files and links that would loop are skipped.
    """
    found, errors = [], list[OSError]()
    for folder, subfolders, files in os.walk(root, onerror=errors.append, followlinks=True):
        here = Path(folder)
        above = {place.resolve() for place in (here, *here.parents[: len(here.parts) - len(root.parts)])}
        subfolders[:] = sorted(
            name
            for name in subfolders
            if not name.startswith((".", "__MACOSX")) and (here / name).resolve() not in above
        )
        found += [here / name for name in sorted(files) if not name.startswith(".")]
    return found, [Path(error.filename) for error in errors]


def _without_repeats(recordings: list[Recording], where: PathLike) -> list[Recording]:
    """Drop exact repeats, and raise if one id is used with different audio or labels."""
    seen: dict[str, Recording] = {}
    for recording in recordings:
        first = seen.setdefault(recording.id, recording)
        if first is recording:
            continue
        if first.audio.is_in_memory or first.audio != recording.audio:
            raise ListError(f"{where}: the id {first.id!r} names both {first.audio} and {recording.audio}")
        if first != recording:
            raise ListError(f"{where}: the id {first.id!r} stands twice with different labels")
    return list(seen.values())
