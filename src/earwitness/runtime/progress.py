"""Report progress bars and notes on standard error.

Notes are warnings on the `earwitness` logger. Each finished stage is logged at the INFO level.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from earwitness.runtime.terminal import printable


def _make_printable(record: logging.LogRecord) -> bool:
    """Write out the control characters in a message, whichever handler is to show it."""
    record.msg, record.args = printable(record.getMessage(), one_line=True), ()
    return True


log = logging.getLogger("earwitness")
log.addFilter(_make_printable)

type Advance = Callable[[int], object]


def no_progress(steps: int) -> None:
    """Do nothing. This is the `advance` callback to use when there is no progress bar."""


@contextmanager
def captured_notes() -> Iterator[list[str]]:
    """Collect this thread's warnings in a list instead of logging them.

    This is for work that would repeat warnings already given, or that runs in another process.
    """
    thread, notes = threading.get_ident(), list[str]()

    def capture(record: logging.LogRecord) -> bool:
        if is_captured := record.thread == thread and record.levelno >= logging.WARNING:
            notes.append(record.getMessage())
        return not is_captured

    log.addFilter(capture)
    try:
        yield notes
    finally:
        log.removeFilter(capture)


@contextmanager
def stage(label: str, steps: int) -> Iterator[Advance]:
    """Show a progress bar in a terminal or notebook, and log the time taken at the end.

    Any thread may call the yielded `advance(steps)`.
    """
    start = time.perf_counter()
    if (sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules:
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(escape(printable(label, one_line=True)), total=steps)
            yield lambda done: bar.advance(task, done)
    else:
        yield no_progress
    log.info("%s: %.1f s", label, time.perf_counter() - start)
