"""The failures that users are expected to meet. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ckpt.core.credentials import without_credentials

_NEAR = 0.6  # difflib's ratio for a slip of the hand
_CANDIDATES = 20


class CheckpointError(Exception):
    """The base of every expected failure."""

    def __init__(self, *args: object, **details: object) -> None:
        # A message may quote a library's words, or a URL that was typed where a name belongs.
        cleaned = [without_credentials(arg) if isinstance(arg, str) else arg for arg in args]
        super().__init__(*cleaned, **details)  # such as the `name` of an ImportError


class UsageError(CheckpointError, ValueError):
    """The request itself is wrong: an option, a plan or a name."""


class DamagedError(CheckpointError):
    """The stored bytes are corrupt or cut short.

    Attributes:
        cause: What is wrong with the bytes, in a few words and without the file's name, or None.
    """

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause


class IncompleteError(DamagedError):
    """A file of the checkpoint is missing or short, as after a save or a copy that did not finish."""


class LimitError(CheckpointError):
    """The input may well be sound, but it is past a stated limit or needs more memory than there is."""


class UnsupportedError(CheckpointError):
    """The input is sound, but holds something that cannot be read, such as a sparse tensor."""


class NotACheckpointError(CheckpointError):
    """The path exists, but holds no checkpoint, or several."""


class SourceChangedError(CheckpointError):
    """The checkpoint was saved again while it was read."""


class StorageError(CheckpointError):
    """The file system or object store failed."""


class MissingFileError(StorageError):
    """A file does not exist."""


class ExistsError(StorageError):
    """The destination is taken."""


class DeniedError(StorageError):
    """The credentials are missing or wrong, or do not allow the request."""


class CannotCopyError(StorageError):
    """The store does not copy this file by itself. Its bytes can still be read and written."""


class UploadConflictError(StorageError):
    """The store has dropped an upload because of another request for the same name. A new one may succeed."""


class CheckpointWarning(UserWarning):
    """A call has succeeded, but with a caveat, such as an inexact step."""


@contextmanager
def parsing(what: object) -> Iterator[None]:
    """Turns whatever a parser raises on malformed bytes into a DamagedError that names `what`.

    Parsers may therefore assume well-formed input. What is sound but cannot be read must be refused with an error of
    its own, which passes through.
    """
    try:
        yield
    except CheckpointError:
        raise
    except MemoryError as error:
        raise LimitError(f"{what} could not be read: memory ran out. Free some, or use a larger machine.") from error
    except RecursionError as error:
        raise LimitError(
            f"{what} could not be read: it nests so deeply that the stack ran out. Save it with fewer levels."
        ) from error
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:200]
        message = f"{what} is damaged or cut short ({cause}). Restore it from another copy."
        raise DamagedError(message, cause) from error


def check_limit(what: object, counted: str, count: int, limit: int) -> None:
    """Raises LimitError if `what` has more than `limit` of the things that `counted` names."""
    if count > limit:
        raise LimitError(f"{what} has {count:,} {counted}, past the limit of {limit:,}. Save it in smaller parts.")


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns ' Did you mean ...?' for the nearest known name, or a few of the names if none is near."""
    names = list(dict.fromkeys(known))
    endings = [other for other in names if other.endswith(f".{name}") or name.endswith(f".{other}")]
    candidates = [*endings, *difflib.get_close_matches(name, names, n=_CANDIDATES, cutoff=_NEAR)]
    nearest = next((other for other in candidates if _is_near(name, other)), None)
    if nearest is not None:
        return f" Did you mean {nearest!r}?"
    return f" There are: {some(names)}." if names else ""


def _is_near(name: str, other: str) -> bool:
    """Compares what is left without the segments that they share, which would make any two long keys look alike."""
    segments = name.split(".")
    other_segments = other.split(".")
    own = ".".join(segment for segment in segments if segment not in other_segments)
    others = ".".join(segment for segment in other_segments if segment not in segments)
    return not own or not others or difflib.SequenceMatcher(None, own.lower(), others.lower()).ratio() >= _NEAR


def some(names: Iterable[object], limit: int = 8) -> str:
    """Returns the names as a list that is short enough for a message."""
    shown = [str(name) for name in names]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


def sentence(clauses: Iterable[str]) -> str:
    """Joins clauses into one sentence."""
    text = "; ".join(clauses)
    return text if text.endswith("?") else f"{text}."
