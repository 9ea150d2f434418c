"""This package reads and writes Kaldi's matrices, archives, scp lists and data directories.

This module only recognises their file names, so it is cheap to import.
"""

import os
from pathlib import Path

SUFFIXES = (".ark", ".scp")
LISTS = ("wav.scp", "feats.scp")  # a data directory's lists of recordings, in order of preference


def is_kaldi(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in SUFFIXES


def is_scp(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".scp"


def archive_of(path: str | os.PathLike[str]) -> Path:
    """Return the ark that is written beside an scp. Any other path is returned unchanged."""
    return Path(path).with_suffix(".ark") if is_scp(path) else Path(path)


def find_recording_list(folder: Path) -> Path | None:
    """Return a data directory's `wav.scp`, or else its `feats.scp`, or None if it has neither."""
    return next((folder / name for name in LISTS if (folder / name).is_file()), None)
