"""This process's limit of open files."""

import os
import resource
from contextlib import suppress

from ckpt.core.errors import LimitError

_SPARE_FILES = 1024  # for the files that a save or a load opens, and for the job's own


def make_room_for(sockets: int) -> None:
    """Raises this process's soft limit of open files, as far as the hard limit lets it, if the sockets need that.

    gloo connects each end to every other, and the usual soft limit of 1024 does not last for a few hundred ranks.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return
    needed = _open_files() + sockets
    wanted = needed + _SPARE_FILES
    if hard != resource.RLIM_INFINITY:
        if needed > hard:
            raise LimitError(
                f"The connections between the ranks need {sockets} more sockets, and this process may open only {hard} "
                f"files. Start the job with `ulimit -n {wanted}` or more."
            )
        wanted = min(wanted, hard)
    if wanted > soft:
        with suppress(ValueError, OSError):  # macOS has a further limit, and gloo will say if this one is too low
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _open_files() -> int:
    try:
        return len(os.listdir("/dev/fd"))
    except OSError:
        return 0
