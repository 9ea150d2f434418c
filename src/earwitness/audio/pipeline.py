"""Read audio from the output of programs that the user has allowed to run. No shell is involved."""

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
    """A pipeline is a sequence of `stages`, each a program and its arguments, that reads the previous one's output."""

    stages: tuple[tuple[str, ...], ...]

    def __str__(self) -> str:
        return " | ".join(map(shlex.join, self.stages))

    @contextmanager
    def output(self) -> Iterator[Path]:
        """Run the stages, and yield a temporary file that holds the output of the last one."""
        with tempfile.TemporaryDirectory(prefix="earwitness-") as folder:
            (previous := Path(folder, "input")).touch()
            for number, stage in enumerate(self.stages):
                written = Path(folder, str(number))
                try:
                    with previous.open("rb") as source, written.open("wb") as sink:
                        process = subprocess.run(stage, stdin=source, stdout=sink, stderr=subprocess.PIPE, check=False)
                except OSError as error:
                    raise AudioError(f"{stage[0]} cannot be run ({error.strerror})") from error
                if process.returncode:
                    last_line = process.stderr.decode(errors="replace").strip().splitlines()[-1:]
                    raise AudioError(": ".join([f"{stage[0]} failed with status {process.returncode}", *last_line]))
                previous = written
            yield previous
