"""The folder in which training keeps features, statistics and checkpoints.

Memory then does not grow with the corpus. Every file is named by a digest of its inputs, so none is ever stale. It ends
with a CRC-32 of its name and content, so none is used damaged. They describe voices, so only their owner can read them.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

from earwitness.runtime import temporary
from earwitness.runtime.checkpoint import NO_CHECKPOINT, Checkpoint
from earwitness.runtime.errors import EarwitnessError, WriteError
from earwitness.runtime.files import PathLike, atomic_write
from earwitness.runtime.threads import check_not_cancelled
from earwitness.runtime.workers import workers

_CHECKPOINT = ".checkpoint"
_CHECKSUM_BYTES, _BLOCK_BYTES = 4, 1 << 20

_intact: dict[Path, tuple[int, ...]] = {}  # the `_stamp` of each file when this process wrote or checked it


class CacheFile:
    """This class writes a file of the cache, and computes its checksum on the way."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._checksum = file, zlib.crc32(name.encode())

    def write(self, *buffers: bytes | memoryview) -> None:
        """Append the buffers, which must be contiguous."""
        for buffer in buffers:
            self._file.write(buffer)
            self._checksum = zlib.crc32(buffer, self._checksum)

    def finish(self) -> None:
        """Append the checksum."""
        self._file.write(self._checksum.to_bytes(_CHECKSUM_BYTES))


@dataclass(frozen=True)
class Cache:
    """A training cache.

    Attributes:
        place: A folder, or the name of one in each machine's temporary folder.
        checkpoints: The folder for checkpoints, if they are kept.
        memory: Results to keep in this process. A study's systems share their UBMs and extractors through it.
    """

    place: Path | str
    checkpoints: Path | None = None
    memory: dict[str, Any] | None = None

    @property
    def folder(self) -> Path:
        """Return the cache's folder on this machine."""
        return self.place if isinstance(self.place, Path) else temporary.claim(self.place)

    def for_workers(self) -> Self:
        """Return the cache without the parts that only the coordinating process uses."""
        return replace(self, checkpoints=None, memory=None)

    def checkpoint(self, key: str) -> Checkpoint:
        """Return the checkpoint of this key, which keeps nothing if there is no folder for checkpoints."""
        return Checkpoint(self.checkpoints / f"{key}{_CHECKPOINT}") if self.checkpoints else NO_CHECKPOINT

    def remembered[Result](self, key: str, make: Callable[[], Result]) -> Result:
        """Return `make()`, calling it only once for each key if the cache has a `memory`."""
        if self.memory is None:
            return make()
        if key not in self.memory:
            self.memory[key] = make()
        return self.memory[key]

    def holds(self, name: str) -> bool:
        """Return True if the cache has this file intact. A process reads it to check that only if it has changed."""
        path = self.folder / name
        with suppress(OSError):
            if (stamp := _stamp(path)) == _intact.get(path) or _passes_checksum(path):
                _intact[path] = stamp
                return True
        return False

    def read(self, name: str) -> bytes | None:
        """Return the content of a file, or None if it is missing or damaged."""
        return (self.folder / name).read_bytes()[:-_CHECKSUM_BYTES] if self.holds(name) else None

    @contextmanager
    def writing(self, *names: str) -> Iterator[list[CacheFile]]:
        """Open private files that appear whole or not at all, the first of them last. A new folder is private."""
        check_not_cancelled()
        folder = self.folder
        if isinstance(self.place, Path):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            with ExitStack() as stack:
                files = [CacheFile(stack.enter_context(atomic_write(folder / n, private=True)), n) for n in names]
                yield files
                for file in files:
                    file.finish()
        except WriteError as error:
            cause = getattr(error.__cause__, "strerror", error.__cause__)
            remedy = "make room there, or name another folder with --cache or TMPDIR"
            raise WriteError(f"{folder}: the training cache cannot be written ({cause}); {remedy}") from error
        _intact.update({folder / name: _stamp(folder / name) for name in names})


def _stamp(path: Path) -> tuple[int, ...]:
    """Return numbers that change whenever the file is written or replaced."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _passes_checksum(path: Path) -> bool:
    checksum, size = zlib.crc32(path.name.encode()), path.stat().st_size - _CHECKSUM_BYTES
    with path.open("rb") as file:
        for start in range(0, size, _BLOCK_BYTES):
            checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, size - start)), checksum)
        return file.read() == checksum.to_bytes(_CHECKSUM_BYTES)


@contextmanager
def open_cache(folder: PathLike | None, resume: PathLike | None = None) -> Iterator[Cache]:
    """Use and keep `folder`, or else a temporary one. Checkpoints go to `resume`, or else into a kept cache."""
    for path in (folder, resume):
        if path is not None and Path(path).exists() and not Path(path).is_dir():
            raise EarwitnessError(f"{path}: is a file, but training needs a folder there")
    checkpoints = next((Path(path) for path in (resume, folder) if path is not None), None)
    temporary.remove_abandoned()
    try:
        if folder is None:
            with workers().releasing(name := temporary.new_name()):
                yield Cache(name, checkpoints)
        else:
            yield Cache(Path(folder), checkpoints)
    finally:
        _intact.clear()


def discard_checkpoints(folder: Path) -> None:
    """Delete a folder's checkpoints, and the folder itself unless it holds something else."""
    for path in [*folder.glob(f"*{_CHECKPOINT}"), *folder.glob(".*.partial")]:
        path.unlink()
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()
