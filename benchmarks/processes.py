"""Timing whole processes, from their start to their end."""

import os
import subprocess
import sys
from pathlib import Path

# A small go-between measures the memory, since a child's peak starts from its parent's size.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(status, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1.024e-6)
"""


def python(*arguments: object, folder: Path | None = None, statuses: tuple[int, ...] = (0,)) -> tuple[float, float]:
    """Run Python, and return its seconds and the peak gigabytes of its largest process."""
    os.sync()
    command = [sys.executable, "-c", _MEASURE, sys.executable, *map(str, arguments)]
    status, seconds, gigabytes = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=folder).stdout.split()
    if int(status) not in statuses:
        sys.exit(f"exit status {int(status)} from {arguments}")
    return float(seconds), float(gigabytes)


def earwitness(*arguments: object, folder: Path | None = None, quiet: bool = True) -> tuple[float, float]:
    """Time a command as `python` does, taking any verdict for success."""
    return python("-m", "earwitness", *["--quiet"] * quiet, *arguments, folder=folder, statuses=(0, 1, 3))
