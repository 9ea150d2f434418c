"""Check, before any long work, that an output file can be written and would destroy no input."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from earwitness.audio.names import parse_name
from earwitness.data.kaldi import find_recording_list, is_kaldi, is_scp
from earwitness.runtime.errors import EarwitnessError
from earwitness.runtime.files import PathLike, check_writable

_KALDI_LABELS = ("wav.scp", "vad.scp", "segments", "utt2spk", "spk2utt", "spk2gender", "utt2dur")


def check_destination(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> None:
    """Raise `EarwitnessError` if `path` fails `check_writable`, or is a file that one of the `inputs` reads."""
    check_writable(path)
    target = Path(path).resolve()
    if target.exists() and any(source and _is_read_with(_path_of(source), target) for source in inputs):
        raise EarwitnessError(f"{path}: is also an input, which writing would destroy")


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
