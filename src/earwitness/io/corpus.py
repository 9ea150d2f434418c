"""Corpora: audio files, ``speaker/**/file`` folders and manifests, as one list of recordings."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from earwitness.errors import DataError, ListError
from earwitness.io.atomic import AUDIO_SUFFIXES, PathLike
from earwitness.io.audio import Audio, AudioLike
from earwitness.io.recording import Recording

MANIFEST_SUFFIXES = (".tsv", ".csv", ".txt", ".gz")

CorpusLike: TypeAlias = AudioLike | Mapping[str, AudioLike] | Iterable[Recording | PathLike]


def read_corpus(data: CorpusLike, channel: int | None = None) -> list[Recording]:
    """Read a file, a folder, a manifest, a list of those or of recordings, or a mapping from id to audio.

    ``channel`` serves the recordings that name none of their own.
    """
    if isinstance(data, str | os.PathLike):
        recordings = _from_path(data)
    elif isinstance(data, Mapping):
        recordings = [Recording(str(name), Audio.of(source)) for name, source in data.items()]
    elif isinstance(data, Iterable) and not _is_audio_in_memory(data):
        recordings = []
        for item in data:
            recordings += [item] if isinstance(item, Recording) else read_corpus(item)  # type: ignore[arg-type]
    else:
        audio = Audio.of(data)  # type: ignore[arg-type]
        recordings = [Recording(str(audio), audio)]
    if not recordings:
        raise DataError("no recordings were given")
    if channel is not None:
        recordings = [replace(r, audio=replace(r.audio, channel=r.audio.channel or channel)) for r in recordings]
    return _without_repeats(recordings, describe_source(data))


def describe_source(data: object) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"


def _is_audio_in_memory(data: object) -> bool:
    samples_and_rate = isinstance(data, tuple) and len(data) == 2 and hasattr(data[1], "__int__")
    return samples_and_rate or isinstance(data, bytes) or hasattr(data, "read") or hasattr(data, "dtype")


def _from_path(name: PathLike) -> list[Recording]:
    audio, path = Audio.of(name), Path(name)
    if not path.exists():
        raise DataError(f"{name}: no such file or folder")
    if path.is_dir():
        return _from_folder(path)
    if path.suffix.lower() in MANIFEST_SUFFIXES:
        from earwitness.io.manifest import read_manifest

        return read_manifest(path)
    return [Recording(os.fspath(name), audio)]


def _from_folder(root: Path) -> list[Recording]:
    """The id is the path below the root, the speaker its first folder, the session the folders after that."""
    recordings = []
    for folder, subfolders, files in os.walk(root, followlinks=True):
        here = Path(folder)
        above = {place.resolve() for place in (here, *here.parents[: len(here.parts) - len(root.parts)])}
        subfolders[:] = sorted(
            name
            for name in subfolders
            if not name.startswith((".", "__MACOSX")) and (here / name).resolve() not in above
        )
        parts = here.relative_to(root).parts
        speaker, session = parts[0] if parts else None, "/".join(parts[1:]) or None
        recordings += [
            Recording("/".join((*parts, name)), Audio(here / name), speaker, session)
            for name in sorted(files)
            if not name.startswith(".") and Path(name).suffix.lower() in AUDIO_SUFFIXES
        ]
    if not recordings:
        raise DataError(f"{root}: holds no audio files")
    return recordings


def _without_repeats(recordings: list[Recording], where: PathLike) -> list[Recording]:
    seen: dict[str, Recording] = {}
    for recording in recordings:
        first = seen.setdefault(recording.id, recording)
        if first is recording:
            continue
        if not (isinstance(first.audio.source, Path) and first.audio == recording.audio):
            raise ListError(f"{where}: the id {first.id!r} names both {first.audio} and {recording.audio}")
        if first != recording:
            raise ListError(f"{where}: the id {first.id!r} stands twice with different labels")
    return list(seen.values())
