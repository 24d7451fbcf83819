"""The file that lets one job at a time commit to a destination."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckpt.core.errors import ExistsError, StorageError
from ckpt.formats.names import CLAIM, SCRATCH
from ckpt.formats.output import Footprint


class Claim:
    """A file that is created exclusively before a commit, and removed after it."""

    def __init__(self, footprint: Footprint) -> None:
        self._location = footprint.location
        self.file = footprint.folder / CLAIM.replace(SCRATCH, footprint.scratch)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Holds the claim for a block, or raises if another job does."""
        try:
            self.file.write_bytes(secrets.token_hex(8).encode(), exclusive=True)
        except ExistsError:
            raise self.lost() from None
        try:
            yield
        finally:
            with suppress(StorageError):
                self.file.remove()

    def lost(self) -> ExistsError:
        """Returns the error for a job that another has beaten to the commit."""
        return ExistsError(
            f"Another job has committed to {self._location} while this one ran, so this one's work is discarded. "
            "Give each job its own destination."
        )
