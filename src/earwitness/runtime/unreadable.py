"""Report the audio that a pass skips, so that a cluster can tell a bad file from a worker that lacks it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class ReadFailure(NamedTuple):
    """This class holds the message of an `AudioError`, and a function that raises it again unless the audio is read."""

    message: str
    retry: Callable[[], object]


_read_failures: ContextVar[list[ReadFailure]] = ContextVar("read failures")


def report_unreadable(message: str, retry: Callable[[], object]) -> None:
    """Report that a pass is skipping some audio. A cluster fails the pass if `retry` succeeds on another machine."""
    _read_failures.get([]).append(ReadFailure(message, retry))


@contextmanager
def collected_read_failures() -> Iterator[list[ReadFailure]]:
    """Collect in a list what is given to `report_unreadable` within the block."""
    token = _read_failures.set(failures := list[ReadFailure]())
    try:
        yield failures
    finally:
        _read_failures.reset(token)
