"""Kaldi's files: matrices, archives, scp lists and data directories. Here are only their names."""

import os
from pathlib import Path

SUFFIXES = (".ark", ".scp")
LISTS = ("wav.scp", "feats.scp")  # of a data directory's recordings; the first that it has is read


def is_kaldi(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in SUFFIXES


def is_scp(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".scp"


def archive_of(path: str | os.PathLike[str]) -> Path:
    """An scp is written with an ark beside it. Any other file stands alone."""
    return Path(path).with_suffix(".ark") if is_scp(path) else Path(path)


def list_in(folder: Path) -> Path | None:
    return next((folder / name for name in LISTS if (folder / name).is_file()), None)
