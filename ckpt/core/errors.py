"""The failures that users are expected to meet. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class CheckpointError(Exception):
    """The base of every expected failure."""


class UsageError(CheckpointError, ValueError):
    """The request itself is wrong: an option, a plan or a name."""


class DamagedError(CheckpointError):
    """The stored bytes are corrupt or cut short."""


class IncompleteError(DamagedError):
    """A file of the checkpoint is missing or short, as after a save or a copy that did not finish."""


class LimitError(CheckpointError):
    """The input may well be sound, but it is past a stated limit."""


class NotACheckpointError(CheckpointError):
    """The path exists, but holds no checkpoint, or several."""


class StorageError(CheckpointError):
    """The file system or object store failed."""


class MissingFileError(StorageError):
    """A file does not exist."""


class ExistsError(StorageError):
    """The destination is taken."""


class CheckpointWarning(UserWarning):
    """A save or load went through, but not exactly as it might be assumed to."""


@contextmanager
def parsing(what: object) -> Iterator[None]:
    """Parsers assume well-formed input and let Python object; this names the input that was not."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:200]
        raise DamagedError(f"{what} is damaged or cut short ({cause}). Restore it from another copy.") from error


def suggestion(name: str, known: Iterable[str]) -> str:
    """' Did you mean ...?' for the nearest known name, or a few of the names if none is near."""
    names = list(dict.fromkeys(known))
    if nearest := difflib.get_close_matches(name, names, n=1, cutoff=0.5):
        return f" Did you mean {nearest[0]!r}?"
    return f" There are: {some(names)}." if names else ""


def some(names: Iterable[object], limit: int = 8) -> str:
    """A list that is short enough for a message."""
    shown = [str(name) for name in names]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


def sentence(clauses: Iterable[str]) -> str:
    text = "; ".join(clauses)
    return text if text.endswith("?") else f"{text}."
