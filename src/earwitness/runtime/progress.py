"""Progress bars and notes, both on standard error.

Notes are warnings on the ``earwitness`` logger. Each finished stage is logged at the INFO level.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

log = logging.getLogger("earwitness")

Advance: TypeAlias = Callable[[int], object]


def no_progress(steps: int) -> None:
    """Stands in for a bar's ``advance`` when nobody is watching."""


@contextmanager
def captured_notes() -> Iterator[list[str]]:
    """Keep this thread's notes in a list, for work that would repeat ones already given or that runs elsewhere."""
    thread, notes = threading.get_ident(), list[str]()

    def passes(record: logging.LogRecord) -> bool:
        if is_own := record.thread == thread and record.levelno >= logging.WARNING:
            notes.append(record.getMessage())
        return not is_own

    log.addFilter(passes)
    try:
        yield notes
    finally:
        log.removeFilter(passes)


@contextmanager
def stage(label: str, steps: int) -> Iterator[Advance]:
    """Show a bar in a terminal or notebook. Any thread may call the yielded ``advance(steps)``."""
    start = time.perf_counter()
    if (sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules:
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=steps)
            yield lambda done: bar.advance(task, done)
    else:
        yield no_progress
    log.info("%s: %.1f s", label, time.perf_counter() - start)
