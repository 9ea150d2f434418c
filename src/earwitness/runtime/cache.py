"""Where training keeps features, statistics and checkpoints, so that memory does not grow with the corpus.

Every file is named by a digest of what it was made from, so none is ever stale.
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
    """``place`` is a folder, or the name of one in each machine's temporary folder.

    A study gives it a ``memory``, so that its systems share their UBM and extractors as well.
    """

    place: Path | str
    checkpoints: Path | None = None
    memory: dict[str, Any] | None = None

    @property
    def folder(self) -> Path:
        return self.place if isinstance(self.place, Path) else Path(tempfile.gettempdir(), self.place)

    def for_workers(self) -> Self:
        return replace(self, checkpoints=None, memory=None)

    def checkpoint(self, key: str) -> Checkpoint:
        return Checkpoint(self.checkpoints / f"{key}{_CHECKPOINT}") if self.checkpoints else NO_CHECKPOINT

    def remembered(self, key: str, make: Callable[[], Result]) -> Result:
        if self.memory is None:
            return make()
        if key not in self.memory:
            self.memory[key] = make()
        return self.memory[key]

    @contextmanager
    def writing(self, *names: str) -> Iterator[list[BinaryIO]]:
        """Files that appear whole or not at all, the first of them last. A new folder is private to its owner."""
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
    """Use the given folder and keep it, or else a temporary one. Checkpoints go to ``resume``, or with a kept cache."""
    for each in (folder, resume):
        if each is not None and Path(each).exists() and not Path(each).is_dir():
            raise EarwitnessError(f"{each}: is a file, but training needs a folder there")
    checkpoints = next((Path(each) for each in (resume, folder) if each is not None), None)
    cache = Cache(f"earwitness-{secrets.token_hex(12)}" if folder is None else Path(folder), checkpoints)
    try:
        yield cache
    finally:
        if folder is None:
            workers().everywhere(cache.for_workers().remove)


def discard_checkpoints(folder: Path) -> None:
    """The folder goes too, unless it holds something else."""
    for path in [*folder.glob(f"*{_CHECKPOINT}"), *folder.glob(".*.partial")]:
        path.unlink()
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()
