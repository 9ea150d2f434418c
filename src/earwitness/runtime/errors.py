"""Define the errors that a user can correct. Each message is one line that names the file and the cause."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from earwitness.runtime.terminal import printable


class EarwitnessError(ValueError):
    """This is the base class of every error that earwitness raises for bad input.

    It is a `ValueError`. Its message is one line that names the file, if there is one, and the cause. Any control
    characters in it are written out, so that it is safe to print.
    """

    def __str__(self) -> str:
        return printable(super().__str__())


class AudioError(EarwitnessError):
    """A recording cannot be read, or lacks the requested span or channel."""


class ListError(EarwitnessError):
    """A manifest, trial list, enrolment list or score file is malformed, or does not match the data."""


class FormatError(EarwitnessError):
    """A file is not valid in the format of another tool, such as Kaldi or HTK."""


class ModelError(EarwitnessError):
    """A model or embeddings file is damaged, was not written by earwitness, or does not match its counterpart."""


class RecipeError(EarwitnessError):
    """A recipe or one of its settings is invalid."""


class StoreError(EarwitnessError):
    """A voiceprint store cannot be used as asked.

    It is damaged, was not written by earwitness, belongs to another model, or lacks the requested speaker.
    """


class DataError(EarwitnessError):
    """The data are readable, but are not suitable or sufficient for the requested operation."""


class WriteError(EarwitnessError):
    """A file cannot be written, for example because the disk is full. An earlier file of that name is left intact."""


class ClusterError(EarwitnessError):
    """A cluster cannot be reached, or cannot finish the work."""


@contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import within the block into an error that names the `extra` to install for `purpose`."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f'install earwitness with its {extra} extra, as `pip install ".[{extra}]"` does in a clone'
        raise EarwitnessError(f"{purpose} needs {error.name}; {remedy}") from error


def first_few(names: Sequence[object], shown: int = 5) -> str:
    """Join the first names for a message and count the rest, as in `a, b, c, d, e and 7 more`."""
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(map(str, names[:shown])) + rest
