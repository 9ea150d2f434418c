"""Write files atomically without destroying recordings or databases, and hash files."""

import hashlib
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from earwitness.runtime.errors import EarwitnessError, WriteError

type PathLike = str | os.PathLike[str]

_EXTENSIONS = (
    "3g2 3ga 3gp aac ac3 aif aifc aiff amr ape au awb bwf caf eac3 flac m4a m4b m4r mka mkv mov mp2 mp3 mp4 oga ogg "
    "opus qta rf64 shn sph spx tta w64 wav wave weba webm wma wv wv1 wv2"
)
RAW_SUFFIXES = frozenset([".al", ".alaw", ".gsm", ".mulaw", ".pcm", ".raw", ".sln", ".sln16", ".ul", ".ulaw"])
AUDIO_SUFFIXES = frozenset(f".{extension}" for extension in _EXTENSIONS.split()) | RAW_SUFFIXES
_AUDIO_START = rb"(?s)RIFF|RF64|fLaC|OggS|NIST_1A\n|FORM.{4}AIF|ID3[\2-\4]|\0\0\0.ftyp"


def check_writable(path: PathLike) -> None:
    """Raise `EarwitnessError` if `path` cannot be written, or is a recording or a database, which cannot be remade."""
    target = Path(path).resolve()
    if target.exists():
        if not target.is_file():
            raise EarwitnessError(f"{path}: is a folder or a device; give the name of a file to write")
        with suppress(PermissionError), target.open("rb") as file:
            if (start := file.read(16)) == b"SQLite format 3\0":
                raise EarwitnessError(f"{path}: is a database or a voiceprint store, which writing would destroy")
            if target.suffix.lower() in AUDIO_SUFFIXES or re.match(_AUDIO_START, start):
                raise EarwitnessError(f"{path}: is a recording, which writing would destroy")
    if not target.parent.is_dir():
        raise EarwitnessError(f"{path}: the folder {target.parent} does not exist")
    if not os.access(target.parent, os.W_OK):
        raise EarwitnessError(f"{path}: the folder {target.parent} is not writable")


@contextmanager
def atomic_write(path: PathLike, private: bool = False) -> Iterator[BinaryIO]:
    """Yield a temporary file beside `path`, which replaces `path` only if the block succeeds.

    The destination must pass `check_writable`, and keeps its permissions unless it is `private`, when only its owner
    can ever read it. A failure to write raises `WriteError`.
    """
    check_writable(path)
    target = Path(path).resolve()
    temporary = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=0o600 if private else 0o666)) as file:
            if target.exists() and not private:
                temporary.chmod(target.stat().st_mode)
            yield file
        temporary.replace(target)
    except InterruptedError:
        raise
    except OSError as error:
        raise WriteError(f"{path}: cannot be written ({error.strerror or error})") from error
    finally:
        temporary.unlink(missing_ok=True)


def file_sha256(path: PathLike) -> str:
    """Return the SHA-256 digest of a file in hexadecimal."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
