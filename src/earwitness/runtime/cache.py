"""The folder in which training keeps features, statistics and checkpoints.

Memory then does not grow with the corpus. Every file is named by a digest of its inputs, so none is ever stale.
"""

import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

from earwitness.runtime.checkpoint import NO_CHECKPOINT, Checkpoint
from earwitness.runtime.errors import EarwitnessError, WriteError
from earwitness.runtime.files import PathLike, atomic_write
from earwitness.runtime.threads import check_not_cancelled
from earwitness.runtime.workers import workers

Result = TypeVar("Result")

_CHECKPOINT = ".checkpoint"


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
        return self.place if isinstance(self.place, Path) else Path(tempfile.gettempdir(), self.place)

    def for_workers(self) -> Self:
        """Return the cache without the parts that only the coordinating process uses."""
        return replace(self, checkpoints=None, memory=None)

    def checkpoint(self, key: str) -> Checkpoint:
        """Return the checkpoint of this key, which keeps nothing if there is no folder for checkpoints."""
        return Checkpoint(self.checkpoints / f"{key}{_CHECKPOINT}") if self.checkpoints else NO_CHECKPOINT

    def remembered(self, key: str, make: Callable[[], Result]) -> Result:
        """Return `make()`, calling it only once for each key if the cache has a `memory`."""
        if self.memory is None:
            return make()
        if key not in self.memory:
            self.memory[key] = make()
        return self.memory[key]

    def holds(self, name: str, size: int) -> bool:
        """Return True if the cache has this file, and it has the expected size in bytes."""
        return (path := self.folder / name).exists() and path.stat().st_size == size

    @contextmanager
    def writing(self, *names: str) -> Iterator[list[BinaryIO]]:
        """Open files that appear whole or not at all, the first of them last. A new folder is private."""
        check_not_cancelled()
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            with ExitStack() as stack:
                yield [stack.enter_context(atomic_write(self.folder / name)) for name in names]
        except WriteError as error:
            cause = getattr(error.__cause__, "strerror", error.__cause__)
            remedy = "make room there, or name another folder with --cache or TMPDIR"
            raise WriteError(f"{self.folder}: the training cache cannot be written ({cause}); {remedy}") from error

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def open_cache(folder: PathLike | None, resume: PathLike | None = None) -> Iterator[Cache]:
    """Use and keep `folder`, or else a temporary one. Checkpoints go to `resume`, or else into a kept cache."""
    for path in (folder, resume):
        if path is not None and Path(path).exists() and not Path(path).is_dir():
            raise EarwitnessError(f"{path}: is a file, but training needs a folder there")
    checkpoints = next((Path(path) for path in (resume, folder) if path is not None), None)
    cache = Cache(f"earwitness-{secrets.token_hex(12)}" if folder is None else Path(folder), checkpoints)
    try:
        yield cache
    finally:
        if folder is None:
            workers().everywhere(cache.for_workers().remove)


def discard_checkpoints(folder: Path) -> None:
    """Delete a folder's checkpoints, and the folder itself unless it holds something else."""
    for path in [*folder.glob(f"*{_CHECKPOINT}"), *folder.glob(".*.partial")]:
        path.unlink()
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()
