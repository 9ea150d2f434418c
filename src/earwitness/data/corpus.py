"""Corpora: audio files, folders, manifests and Kaldi's directories, as one list of recordings."""

import os
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from earwitness.audio import htk
from earwitness.audio.source import Audio, AudioLike
from earwitness.audio.stored_features import source_of
from earwitness.data.kaldi import is_kaldi, list_in
from earwitness.data.recording import Recording
from earwitness.data.trees import is_protocol, protocol_recordings, read_tree
from earwitness.runtime.errors import DataError, ListError
from earwitness.runtime.files import AUDIO_SUFFIXES, PathLike

MANIFEST_SUFFIXES = (".tsv", ".csv", ".txt", ".gz")

CorpusLike: TypeAlias = AudioLike | Mapping[str, AudioLike] | Iterable[Recording | PathLike]


class Corpus(list[Recording]):
    """Recordings, where they are from, and the ids of those that their corpus keeps for evaluation."""

    def __init__(self, recordings: Iterable[Recording], origin: str, held_out: Set[str] = frozenset()) -> None:
        super().__init__(recordings)
        self.origin, self.held_out = origin, held_out


def read_corpus(data: CorpusLike, channel: int | None = None, *, allow_commands: bool = False) -> Corpus:
    """Read a file, a folder, a manifest, a list of those or of recordings, or a mapping from id to audio.

    ``channel`` serves the recordings that name none of their own. ``allow_commands`` lets a Kaldi ``wav.scp`` run
    programs, so use it only on lists that you trust.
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
    if isinstance(data, Corpus):
        return data.origin
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"


def _is_audio_in_memory(data: object) -> bool:
    samples_and_rate = isinstance(data, tuple) and len(data) == 2 and hasattr(data[1], "__int__")
    return samples_and_rate or isinstance(data, bytes) or hasattr(data, "read") or hasattr(data, "dtype")


def _from_path(name: PathLike, allow_commands: bool) -> tuple[list[Recording], set[str]]:
    audio, path = Audio.of(name), Path(name)
    if not path.exists():
        raise DataError(f"{name}: no such file or folder")
    if list_in(path) or is_kaldi(path):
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
    """The id is the path below the root, the speaker its first folder, the session the folders after that."""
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
