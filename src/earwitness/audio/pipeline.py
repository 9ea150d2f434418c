"""Audio that programs write, where the user has allowed them to run. No shell takes part."""

import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from earwitness.runtime.errors import AudioError


@dataclass(frozen=True)
class Pipeline:
    """Each of the ``stages`` is a program and its arguments, and reads what the one before wrote."""

    stages: tuple[tuple[str, ...], ...]

    def __str__(self) -> str:
        return " | ".join(map(shlex.join, self.stages))

    @contextmanager
    def output(self) -> Iterator[Path]:
        """A temporary file with what the last stage wrote."""
        with tempfile.TemporaryDirectory(prefix="earwitness-") as folder:
            (given := Path(folder, "input")).touch()
            for number, stage in enumerate(self.stages):
                written = Path(folder, str(number))
                try:
                    with given.open("rb") as source, written.open("wb") as sink:
                        done = subprocess.run(stage, stdin=source, stdout=sink, stderr=subprocess.PIPE, check=False)
                except OSError as error:
                    raise AudioError(f"{stage[0]} cannot be run ({error.strerror})") from error
                if done.returncode:
                    said = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
                    raise AudioError(": ".join([f"{stage[0]} failed with status {done.returncode}", *said]))
                given = written
            yield given
