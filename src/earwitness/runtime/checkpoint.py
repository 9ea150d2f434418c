"""Checkpoints: the arrays of a finished step, from which training goes on after a kill."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from earwitness.runtime.files import atomic_write


@dataclass(frozen=True)
class Checkpoint:
    """Its name must be a digest of all that the arrays depend on. With no ``path`` it keeps nothing."""

    path: Path | None = None

    def load(self) -> dict[str, Any]:
        """Nothing, if it is missing or fails its checksum, since it can be made again."""
        if self.path is None or not self.path.exists():
            return {}
        try:
            with self.path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
        except (zipfile.BadZipFile, EOFError, ValueError):
            return {}

    def save(self, **arrays: Any) -> None:
        if self.path:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with atomic_write(self.path) as file:
                np.savez(file, **arrays)

    def kept(self, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """What it holds, or else what ``make`` gives, which it then holds."""
        if not (arrays := self.load()):
            self.save(**(arrays := make()))
        return arrays

    def discard(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)


NO_CHECKPOINT = Checkpoint()
