"""Read and write Kaldi archives, and the scp lists that point into them.

A name in a list is only ever opened as a file, and never run as a command.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

from earwitness.data.kaldi import archive_of, is_scp
from earwitness.data.kaldi.matrices import Encoding, encoded, read_array, read_token
from earwitness.data.tables import decode, read_bytes
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import FormatError, ListError
from earwitness.runtime.files import PathLike, atomic_write
from earwitness.runtime.progress import log

_RANGE = r"(?:(\d{1,10}):(\d{1,10})|:?)"
_PLACE = re.compile(rf"(.+?)(?::([0-9]{{1,18}}))?(?:\[{_RANGE}(?:,{_RANGE})?\])?", re.ASCII)


@dataclass(frozen=True)
class Entry:
    """An entry locates one array in an archive. `part` has the start and stop of its rows, then of its columns."""

    path: Path
    offset: int = 0
    part: tuple[int | None, ...] = (None,) * 4

    def __str__(self) -> str:
        return f"{self.path}:{self.offset}" if self.offset else str(self.path)

    def read(self) -> Floats:
        return next(read_entries([self]))


@contextmanager
def opened(path: PathLike) -> Iterator[BinaryIO]:
    """Open a Kaldi file, and add its name and the byte offset to any `FormatError` raised in the block."""
    if not Path(path).is_file():
        raise FormatError(f"{path}: no such file")
    try:
        with Path(path).open("rb") as file:
            try:
                yield file
            except FormatError as error:
                raise FormatError(f"{path}, near byte {file.tell():,}: {error}") from None
    except OSError as error:
        raise FormatError(f"{path}: {str(error.strerror or error).lower()}") from error


def read_entries(entries: Iterable[Entry]) -> Iterator[Floats]:
    """Yield each entry's array, opening a file once for all the consecutive entries in it."""
    for path, run in groupby(entries, key=lambda entry: entry.path):
        with opened(path) as file:
            for entry in run:
                file.seek(entry.offset)
                array = read_array(file)
                yield array[(slice(*entry.part[:2]), slice(*entry.part[2:]))[: array.ndim]]


def entries_of(path: PathLike) -> Iterator[tuple[str, Entry]]:
    """Yield each key of an ark or an scp with the location of its array."""
    if is_scp(path):
        locate = locator(path)
        yield from ((key, _entry(place, locate, where)) for key, place, where in keyed_lines(path))
        return
    with opened(path) as file:
        while key := read_token(file):
            if not (name := key.decode(errors="replace")).isprintable() or "\ufffd" in name:
                raise FormatError("is not a Kaldi archive with keys in UTF-8")
            yield name, Entry(Path(path), file.tell())
            read_array(file, skip=True)


def holds_arrays(path: PathLike) -> bool:
    """Return True for an ark, or for an scp that points at Kaldi arrays rather than at audio."""
    if not is_scp(path):
        return True
    place = next(keyed_lines(path))[1]
    return bool(re.search(r"(:\d+(\[.*\])?|\.(mat|vec))$|^\S*copy-(feats|vector|matrix)\b", place))


def holds_vectors(path: PathLike) -> bool:
    """Return True if the first entry of an ark or an scp is a vector."""
    if not holds_arrays(path):
        return False
    if (first := next(entries_of(path), None)) is None:
        raise FormatError(f"{path}: is empty")
    return first[1].read().ndim == 1


def keyed_lines(path: PathLike) -> Iterator[tuple[str, str, str]]:
    """Yield each line's first word, the rest of the line, and its location for error messages."""
    seen: dict[str, str] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", decode(read_bytes(path), path)), 1):
        if words := line.split(maxsplit=1):
            where = f"{path}, line {number}"
            if len(words) < 2 or "\0" in line:
                raise ListError(f"{where}: expected a key and its value")
            if words[0] not in seen:
                seen[words[0]] = words[1].rstrip()
                yield words[0], seen[words[0]], where
            elif seen[words[0]] != words[1].rstrip():
                raise ListError(f"{where}: the key {words[0]!r} stands twice with different values")
    if not seen:
        raise ListError(f"{path}: is empty")


def locator(listing: PathLike) -> Callable[[str], Path]:
    """Return a function that resolves the paths in a list.

    Like Kaldi, it looks in the working folder first. It then tries the list's folder and the three above that.
    """
    roots = [Path(), *Path(listing).absolute().parents[:4]]

    @cache
    def locate(name: str) -> Path:
        places = [] if Path(name).is_absolute() else [root / name for root in roots]
        return next(filter(os.path.isfile, places), Path(name))

    return locate


def write_archive(path: PathLike, arrays: Iterable[tuple[str, Floats]], encoding: Encoding = "binary") -> None:
    """Write arrays to an ark that only its owner can read. An `.scp` path gets that list and the ark beside it."""
    archive = archive_of(path)
    if archive == Path(path) and archive.exists() and (stale := archive.with_suffix(".scp")).exists():
        log.warning(
            f"{stale}: any offsets that it has into {archive} no longer hold; writing {stale} renews both files"
        )
    with ExitStack() as stack:
        listing = None if archive == Path(path) else stack.enter_context(atomic_write(path, private=True))
        file = stack.enter_context(atomic_write(archive, private=True))
        for key, array in arrays:
            if key.split() != [key] or not key.isprintable():
                raise FormatError(f"{path}: the id {key!r} has a blank in it, which a Kaldi key cannot")
            file.write(f"{key} ".encode())
            if listing:
                listing.write(f"{key} {archive.absolute()}:{file.tell()}\n".encode())
            file.write(encoded(array, encoding))


def _entry(place: str, locate: Callable[[str], Path], where: str) -> Entry:
    """Parse `file:offset[rows,columns]`. Kaldi's ranges include their ends."""
    if place.endswith("|") or place.startswith("|") or not (match := _PLACE.fullmatch(place)):
        raise ListError(f"{where}: is a command; write its output to an archive first")
    name, offset, *ends = match.groups()
    return Entry(locate(name), int(offset or 0), tuple(end and int(end) + at % 2 for at, end in enumerate(ends)))  # type: ignore[misc]
