"""Whether a result can fit at its destination, which is asked before any work is planned."""

from ckpt.core.errors import LimitError, StorageError
from ckpt.core.text import GiB, format_size
from ckpt.storage.location import Location

MAX_RESULT_BYTES = 128 * 1024 * GiB  # a bucket is never full, but the plan of a larger job would fill the memory


def require_room(destination: Location, nbytes: int, *, written: int = 0) -> None:
    """Raises if a result is past the limit, or larger than the free space where the store tells that.

    What it is to replace makes no room, since that stays until the commit.

    Args:
        destination: the file or folder, which need not exist.
        nbytes: the least that the result takes.
        written: how much of that is there already.
    """
    if nbytes > MAX_RESULT_BYTES:
        raise LimitError(
            f"{destination} would take at least {format_size(nbytes)}, past the limit of "
            f"{format_size(MAX_RESULT_BYTES)} for one result. Check the sizes of its tables, or write it in parts."
        )
    require_free(str(destination), nbytes - written, destination.store.free_bytes(destination.path))


def require_free(place: str, nbytes: int, free: int | None) -> None:
    """Raises if a disk is known to have less room than a place on it needs."""
    if free is not None and nbytes > free:
        raise StorageError(
            f"{place} needs at least {format_size(nbytes)}, and its disk has {format_size(free)} "
            "free. Nothing has been written. Free some space or choose another destination."
        )
