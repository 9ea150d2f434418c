"""Read ASVspoof, VoxCeleb and LibriSpeech in the folder layouts that they are distributed in.

A corpus is recognised by its file names and labelled from the lists that come with it. Each reader receives the
files of a folder, and returns their recordings and the ids of those that are held out of training.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from earwitness.audio.source import Audio
from earwitness.audio.stored_features import source_of
from earwitness.data.recording import Recording
from earwitness.runtime.errors import DataError, first_few
from earwitness.runtime.progress import log

type Tree = tuple[list[Recording], set[str]]

_ASVSPOOF = re.compile(r"(?:(?:LA|PA|DF)_([TDE])_A?\d{4,}|([TDE])(?:\d+_(?:EN)?\d{5,}|_A?\d{10}|\d{8}))\.\w+")
_ASVSPOOF_DETECTION = (
    r"cm_\w+\.(trn|ndx)|ASVspoof2019\..+\.cm\..+\.txt|trial_metadata\.txt|"
    r"ASVspoof5\.(train(\.metadata)?|\w+\.track_1)\.(tsv|txt)"
)
_ASVSPOOF_ENROLMENT = r"ASV_\w+_enrol+ment\.ndx|ASVspoof2019\..+\.asv\..+\.trn\.txt|ASVspoof5\..+\.enroll\.(tsv|txt)"
_ASVSPOOF_AUDIO = ("flac_*/*", "flac/*", "ASVspoof*/flac/*", "wav/*/*")
_VOXCELEB = re.compile(r"id\d{5}/[\w-]{11}/\d{5}\.\w+")
_LIBRISPEECH = re.compile(r"(\d+)/(\d+)/\1-\2-\d+\.\w+")
_LIST_FOLDERS = r"(?i).*protocols?|keys|.*keys-\w+|LA|PA|DF|CM"


def read_tree(root: Path, files: Sequence[Path]) -> Tree | None:
    """Read a folder as one of these corpora, or return None unless most of its files are named that way.

    Files with other names become recordings without labels, and are held out of training.
    """
    for reader, matches in (
        (_asvspoof, lambda file, _: _ASVSPOOF.fullmatch(file.name)),
        (_voxceleb, lambda _, tail: _VOXCELEB.fullmatch(tail)),
        (_librispeech, lambda _, tail: _LIBRISPEECH.fullmatch(tail)),
    ):
        if not any(matches(file, _tail(file)) for file in files[:: -(-len(files) // 50)]):
            continue
        tails = [(file, _tail(file)) for file in files]
        matching = [(file, tail) for file, tail in tails if matches(file, tail)]
        if 2 * len(matching) <= len(files):
            continue
        recordings, held_out = reader(root, matching)
        others = {file.relative_to(root).as_posix(): file for file, tail in tails if not matches(file, tail)}
        if others:
            log.warning(f"{root}: these are not named as the corpus's files, so have no labels: {first_few([*others])}")
        recordings += [Recording(name, Audio(source_of(file))) for name, file in others.items()]
        return recordings, held_out | set(others)
    return None


def is_protocol(path: Path) -> bool:
    """Return True if the file is named like an ASVspoof detection protocol."""
    return re.fullmatch(_ASVSPOOF_DETECTION, path.name) is not None


def protocol_recordings(protocol: Path) -> list[Recording]:
    """Return the recordings that an ASVspoof detection protocol lists, in order, from the folders near it."""
    from earwitness.data.trials import read_protocol

    labels, files = read_protocol(protocol), dict[str, Path]()
    for top in protocol.resolve().parents[:4]:
        found = (file for pattern in _ASVSPOOF_AUDIO for file in top.glob(pattern) if file.stem in labels)
        if files := {file.stem: file for file in found}:
            break
    if missing := [name for name in labels if name not in files]:
        raise DataError(f"{protocol}: no audio was found near it for {first_few(missing)}")
    return [
        Recording(name, Audio(source_of(files[name])), speaker, None, gender, attack, subset)
        for name, (speaker, gender, attack, subset) in labels.items()
    ]


def _tail(file: Path) -> str:
    """Return the last three parts of a path, which VoxCeleb and LibriSpeech use for speaker, session and file."""
    return "/".join((file if len(file.parts) > 2 else file.absolute()).parts[-3:])


def _asvspoof(root: Path, files: Sequence[tuple[Path, str]]) -> Tree:
    """Label ASVspoof files from the protocols nearby. All but the labelled training files are held out."""
    from earwitness.data.trials import read_enrolment, read_protocol

    labels: dict[str, tuple[str, str | None, str | None, str | None]] = {}
    for path in _find_lists(root, f"{_ASVSPOOF_DETECTION}|{_ASVSPOOF_ENROLMENT}"):
        if is_protocol(path):
            labels |= read_protocol(path)
        else:
            enrolled = read_enrolment(path).items()
            labels |= {name: (model, None, None, None) for model, names in enrolled for name in names}
    recordings, held_out = [], set()
    for file, _ in files:
        speaker, gender, attack, subset = labels.get(file.stem, (None, None, None, None))
        recordings.append(Recording(file.stem, Audio(source_of(file)), speaker, None, gender, attack, subset))
        if speaker is None or "T" not in _ASVSPOOF.fullmatch(file.name).groups():  # type: ignore[union-attr]
            held_out.add(file.stem)
    if unlisted := sum(recording.speaker is None for recording in recordings):
        log.warning(f"{root}: {unlisted:,} files are in no ASVspoof list nearby, so they have no speaker or attack")
    return recordings, held_out


def _voxceleb(root: Path, files: Sequence[tuple[Path, str]]) -> Tree:
    """Label VoxCeleb files from their paths and the metadata files, and hold the test speakers out.

    A row of metadata starts with the speaker's id. The gender and `dev` or `test` may be in any later column.
    """
    rows = (line.replace(",", " ").split() for line in _list_lines(root, r"vox[12]_meta\.csv"))
    metadata = {fields[0]: set(fields[1:]) for fields in rows if fields}
    recordings, held_out = [], set()
    for file, tail in files:
        speaker, video, _ = tail.split("/")
        words = metadata.get(speaker, set())
        recordings.append(Recording(tail, Audio(source_of(file)), speaker, video, next(iter(words & {"f", "m"}), None)))
        if "test" in words or any("test" in part for part in file.relative_to(root).parts[:-3]):
            held_out.add(tail)
    return recordings, held_out


def _librispeech(root: Path, files: Sequence[tuple[Path, str]]) -> Tree:
    """Label LibriSpeech files from their paths and `SPEAKERS.TXT`, and hold the dev and test subsets out."""
    rows = (line.split("|") for line in _list_lines(root, r"SPEAKERS\.TXT") if not line.startswith(";"))
    genders = {fields[0].strip(): fields[1].strip().lower() for fields in rows if len(fields) > 1}
    recordings = []
    for file, tail in files:
        speaker, chapter, _ = tail.split("/")
        recordings.append(Recording(tail, Audio(source_of(file)), speaker, chapter, genders.get(speaker)))
    return recordings, {tail for file, tail in files if "".join(file.parts[-4:-3]).startswith(("dev-", "test-"))}


def _list_lines(root: Path, pattern: str) -> Iterator[str]:
    """Yield the lines of every nearby file whose name matches `pattern`."""
    from earwitness.data.tables import read_bytes

    for path in _find_lists(root, pattern):
        yield from read_bytes(path).decode("utf-8-sig", "replace").splitlines()  # only their ASCII fields are used


def _find_lists(root: Path, pattern: str) -> list[Path]:
    """Find the files near `root` whose names match `pattern`.

    The search covers `root`, its direct subfolders and the folders of protocols and keys below them. If that finds
    nothing, it tries each of the two folders above `root`, with their folders of protocols and keys.
    """
    root, found = Path(os.path.abspath(root)), set[Path]()  # noqa: PTH100
    for top in (root, *root.parents[:2]):
        for folder, subfolders, names in os.walk(top):
            found |= {Path(folder, name) for name in filter(re.compile(pattern).fullmatch, names)}
            subfolders[:] = [name for name in subfolders if Path(folder) == root or re.fullmatch(_LIST_FOLDERS, name)]
        if found:
            break
    return sorted(found)
