"""Check, before any long work, that an output file can be written and would destroy nothing of value."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from earwitness.audio.names import parse_name
from earwitness.data.file_kinds import KINDS, FileKind, points_into
from earwitness.data.kaldi import archive_of, find_recording_list, is_kaldi, is_scp
from earwitness.runtime.errors import EarwitnessError
from earwitness.runtime.files import PathLike, check_writable

_KALDI_LABELS = ("wav.scp", "vad.scp", "segments", "utt2spk", "spk2utt", "spk2gender", "utt2dur")
_REMEDY = "choose another name, or give --force (force=True in Python)"


def check_destination(
    path: PathLike, inputs: Iterable[PathLike | None] = (), *, kind: FileKind, force: bool = False
) -> None:
    """Raise `EarwitnessError` unless an output of this `kind` may be written to `path`.

    It may replace an empty file or an earlier output of its kind, and with `force` a file of another kind. It may never
    replace a file that one of the `inputs` reads, or one that `check_writable` protects.
    """
    check_writable(path)
    target = Path(path).resolve()
    if target.exists() and any(source and _is_read_with(_path_of(source), target) for source in inputs):
        raise EarwitnessError(f"{path}: is also an input, which writing would destroy")
    if force or not _has_content(target):
        return
    if target.name in _KALDI_LABELS and target.suffix != ".scp" and find_recording_list(target.parent):
        raise EarwitnessError(f"{path}: is part of a Kaldi data directory, which writing would destroy; {_REMEDY}")
    if not kind.describes(path):
        found = next((other.name for other in KINDS if other.describes(path)), f"something other than {kind.name}")
        raise EarwitnessError(f"{path}: holds {found}, which writing would destroy; {_REMEDY}")


def check_archive_destination(
    path: PathLike, inputs: Iterable[PathLike | None] = (), *, kind: FileKind, force: bool = False
) -> None:
    """Check an output as `check_destination` does and, if it is a Kaldi scp, also the ark that is written beside it.

    Nobody named that ark, so it counts as an earlier output only if the scp exists and points into it.
    """
    listing, archive, inputs = Path(path), archive_of(path), list(inputs)
    if archive == listing:
        check_destination(path, inputs, kind=kind, force=force)
        return
    is_pair = _has_content(listing) and points_into(listing, archive)
    check_destination(path, inputs, kind=kind, force=force or is_pair)  # a pair is of the kind that its archive is
    check_destination(archive, inputs, kind=kind, force=force)
    if _has_content(archive) and not (force or is_pair):
        raise EarwitnessError(f"{archive}: writing would destroy it, and no earlier {path} points into it; {_REMEDY}")


def prepare_folder(
    folder: PathLike, files: Mapping[str, FileKind], inputs: Iterable[PathLike | None] = (), force: bool = False
) -> list[Path]:
    """Create an output folder, check each of the files that are to be written in it, and return their paths."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    inputs = list(inputs)
    for name, kind in files.items():
        check_destination(Path(folder, name), inputs, kind=kind, force=force)
    return [Path(folder, name) for name in files]


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _path_of(source: PathLike) -> Path:
    """Return the path of an input, without any raw format, span or channel after it."""
    return Path(parse_name(os.fspath(source)).path)


def _is_read_with(source: Path, target: Path) -> bool:
    """Return True if reading `source` reads `target`.

    A Kaldi list also brings in the label files beside it, and the archives that it names.
    """
    if not (source := find_recording_list(source) or source).exists():
        return False
    if is_kaldi(source) and target.name in _KALDI_LABELS and target.parent.samefile(source.parent):
        return True
    if is_scp(source) and not is_scp(target):
        return re.search(rb"[\s/]%b:\d" % re.escape(os.fsencode(target.name)), source.read_bytes()) is not None
    return target.samefile(source)
