"""A temporary file whose parts are written in any order."""

import os

from ckpt.core.arrays import Array, raw_bytes
from ckpt.storage.spill import SpillFile


class SpillRegions(SpillFile):
    """What is reserved and never written takes no room. Only what has been written may be read."""

    def reserve(self, nbytes: int) -> int:
        """Returns the position of a new region."""
        with self._lock:
            position = self._size
            self._size += nbytes
        return position

    def write(self, position: int, values: Array) -> None:
        """Writes a contiguous array into a region."""
        data = raw_bytes(values).data
        with self._descriptor() as descriptor:
            done = 0
            while done < len(data):
                done += os.pwrite(descriptor, data[done:], position + done)
