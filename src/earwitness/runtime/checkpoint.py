"""Save the arrays of a finished training step, so that interrupted training can resume from them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from earwitness.runtime.files import atomic_write

_COUNT = "number of arrays"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint is a file of named arrays.

    The file's name must be a digest of everything that the arrays depend on. If `path` is None, nothing is stored.
    """

    path: Path | None = None

    def load(self) -> dict[str, Any]:
        """Return the saved arrays by name.

        The result is empty if the file is missing or fails its checksum, since the arrays can be computed again.
        """
        if self.path is None:
            return {}
        with (
            suppress(Exception),  # damage to a ZIP file's headers raises errors of many kinds
            self.path.open("rb") as file,
            np.lib.npyio.NpzFile(file, allow_pickle=False) as archive,
        ):
            # NumPy alone stops short of the checksum if a header's shape is damaged, and none covers the list of names.
            if archive.zip and archive.zip.testzip() is None and archive[_COUNT] == len(archive) - 1:
                return {name: archive[name] for name in archive if name != _COUNT}
        return {}

    def save(self, **arrays: Any) -> None:
        """Write the arrays atomically. The file, and the folder if it is new, are private to their owner."""
        if self.path:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with atomic_write(self.path, private=True) as file:
                arrays[_COUNT] = len(arrays)
                np.savez(file, **arrays)

    def kept(self, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return the saved arrays, or compute them with `make` and save them if there are none."""
        if not (arrays := self.load()):
            self.save(**(arrays := make()))
        return arrays

    def discard(self) -> None:
        """Delete the file if it exists."""
        if self.path:
            self.path.unlink(missing_ok=True)


NO_CHECKPOINT = Checkpoint()
