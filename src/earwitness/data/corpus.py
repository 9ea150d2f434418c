"""Read audio files, folders, manifests and Kaldi data directories as one list of recordings."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from earwitness.audio import htk
from earwitness.audio.source import Audio, AudioLike
from earwitness.audio.stored_features import source_of
from earwitness.data.kaldi import find_recording_list, is_kaldi
from earwitness.data.recording import Recording
from earwitness.data.trees import is_protocol, protocol_recordings, read_tree
from earwitness.runtime.errors import DataError, ListError
from earwitness.runtime.files import AUDIO_SUFFIXES, PathLike

MANIFEST_SUFFIXES = (".tsv", ".csv", ".txt", ".gz")

CorpusLike: TypeAlias = AudioLike | Mapping[str, AudioLike] | Iterable[Recording | PathLike]


class Corpus(list[Recording]):
    """A corpus is a list of recordings that also remembers where they came from.

    Attributes:
        origin: The path or description that error messages use for the corpus.
        held_out: The ids of the recordings that the corpus reserves for evaluation. Training leaves them out.
    """

    def __init__(self, recordings: Iterable[Recording], origin: str, held_out: Set[str] = frozenset()) -> None:
        super().__init__(recordings)
        self.origin, self.held_out = origin, held_out


def read_corpus(data: CorpusLike, channel: int | None = None, *, allow_commands: bool = False) -> Corpus:
    """Read a corpus as a list of recordings with their labels. No audio is decoded.

    In a folder, a recording's id is its path below the folder, its speaker is the first subfolder, and its session
    is the subfolders after that. ASVspoof, VoxCeleb and LibriSpeech are recognised as they are unpacked, and are
    labelled from the lists that come with them.

    Args:
        data: An audio file, a folder, a manifest, a Kaldi data directory or list, or an ASVspoof protocol; a list
            of those or of `Recording` objects; audio in memory; or a mapping from id to audio.
        channel: The channel to read, counting from 1, for recordings that do not specify one.
        allow_commands: Whether a Kaldi `wav.scp` may run programs. Use it only on lists that you trust.

    Returns:
        The recordings in order, as a list. A recording that is given twice is kept once.

    Raises:
        DataError: If a path does not exist, or there are no recordings.
        ListError: If a list is malformed, or one id is used with different audio or labels.
        FormatError: If a Kaldi archive is damaged.
    """
    held_out = set(data.held_out) if isinstance(data, Corpus) else set()
    if isinstance(data, str | os.PathLike):
        recordings, held_out = _from_path(data, allow_commands)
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
    else:
        audio = Audio.of(data)  # type: ignore[arg-type]
        recordings = [Recording(str(audio), audio)]
    if not recordings:
        raise DataError("no recordings were given")
    if channel is not None:
        recordings = [replace(r, audio=replace(r.audio, channel=r.audio.channel or channel)) for r in recordings]
    return Corpus(_without_repeats(recordings, describe_source(data)), describe_source(data), held_out)


def describe_source(data: object) -> str:
    """Return the name that error messages use for `data`: its path, if it has one."""
    if isinstance(data, Corpus):
        return data.origin
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"


def _is_audio_in_memory(data: object) -> bool:
    """Return True for `(samples, rate)`, bytes, an open file or an array, which are iterable but are not lists."""
    samples_and_rate = isinstance(data, tuple) and len(data) == 2 and hasattr(data[1], "__int__")
    return samples_and_rate or isinstance(data, bytes) or hasattr(data, "read") or hasattr(data, "dtype")


def _from_path(name: PathLike, allow_commands: bool) -> tuple[list[Recording], set[str]]:
    """Return the recordings at a path of any supported kind, and the ids that are held out of training."""
    audio, path = Audio.of(name), Path(name)
    if not path.exists():
        raise DataError(f"{name}: no such file or folder")
    if find_recording_list(path) or is_kaldi(path):
        from earwitness.data.kaldi.directory import read_kaldi

        return read_kaldi(path, allow_commands), set()
    if path.is_dir():
        return _from_folder(path)
    if is_protocol(path):
        return protocol_recordings(path), set()
    if path.suffix.lower() in MANIFEST_SUFFIXES:
        from earwitness.data.manifest import read_manifest

        return read_manifest(path), set()
    return [Recording(os.fspath(name), audio)], set()


def _from_folder(root: Path) -> tuple[list[Recording], set[str]]:
    """Return the recordings in a folder, and the ids that are held out of training.

    The id is the path below the root, the speaker is its first folder, and the session is the folders after that.
    """
    files = _files_in(root)
    audio_files = [file for file in files if file.suffix.lower() in AUDIO_SUFFIXES]
    chosen = audio_files or [file for file in files if file.suffix.lower() in htk.SUFFIXES]
    if not chosen:
        raise DataError(f"{root}: holds no audio files")
    if tree := read_tree(root, chosen):
        return tree
    recordings = []
    for file in chosen:
        *folders, _ = parts = file.parts[len(root.parts) :]
        speaker, session = folders[0] if folders else None, "/".join(folders[1:]) or None
        recordings.append(Recording("/".join(parts), Audio(source_of(file)), speaker, session))
    return recordings, set()


def _files_in(root: Path) -> list[Path]:
    """List the files below a folder in sorted order, skipping hidden ones and links that would loop."""
    found = []
    for folder, subfolders, files in os.walk(root, followlinks=True):
        here = Path(folder)
        above = {place.resolve() for place in (here, *here.parents[: len(here.parts) - len(root.parts)])}
        subfolders[:] = sorted(
            name
            for name in subfolders
            if not name.startswith((".", "__MACOSX")) and (here / name).resolve() not in above
        )
        found += [here / name for name in sorted(files) if not name.startswith(".")]
    return found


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
