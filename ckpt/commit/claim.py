"""The file that lets one job at a time commit to a destination."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckpt.core.errors import ExistsError, StorageError
from ckpt.formats.output import Footprint


class Claim:
    def __init__(self, footprint: Footprint) -> None:
        self._location = footprint.location
        self.file = footprint.folder / f"{footprint.scratch}claim"

    def is_held(self) -> bool:
        return self.file.info() is not None

    def release_stale(self) -> None:
        """A claim is held for moments, so one that is there at the start of a job belongs to a job that died."""
        if self.is_held():
            self.file.remove()

    @contextmanager
    def held(self) -> Iterator[None]:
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
        return ExistsError(
            f"Another job has committed to {self._location} while this one ran, so this one's work is discarded. "
            "Give each job its own destination."
        )
