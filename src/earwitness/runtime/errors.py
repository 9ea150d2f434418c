"""Errors that a user can mend. Each message is one line that names the file and the cause."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class EarwitnessError(ValueError):
    """Base of every error that earwitness raises for bad input."""


class AudioError(EarwitnessError):
    """A recording cannot be read as asked."""


class ListError(EarwitnessError):
    """A manifest, trial list, enrolment list or score file is malformed, or does not fit the data."""


class FormatError(EarwitnessError):
    """A file is not in the format of another tool that it should be in."""


class ModelError(EarwitnessError):
    """A model or embeddings file is damaged, foreign, or does not fit its counterpart."""


class RecipeError(EarwitnessError):
    """A recipe or one of its settings is invalid."""


class StoreError(EarwitnessError):
    """A voiceprint store is damaged, foreign or another model's, or lacks the speaker asked for."""


class DataError(EarwitnessError):
    """The data are readable, but cannot support what was asked."""


class WriteError(EarwitnessError):
    """A file cannot be written, as on a full disk. Any earlier file of its name is whole."""


class ClusterError(EarwitnessError):
    """A cluster cannot be reached, or cannot finish the work."""


@contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    """For the imports that the base install lacks."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f'install earwitness with its {extra} extra, as `pip install ".[{extra}]"` does in a clone'
        raise EarwitnessError(f"{purpose} needs {error.name}; {remedy}") from error


def first_few(names: Sequence[object], shown: int = 5) -> str:
    """List names for a message: ``a, b, c, d, e and 7 more``."""
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(map(str, names[:shown])) + rest
