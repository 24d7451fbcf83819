"""Checks stored CRCs against bytes that are read in pieces, in any order, by any number of workers."""

from collections.abc import Callable, Iterable

from zlib_ng.zlib_ng import crc32, crc32_combine

from ckpt.core.arrays import Array
from ckpt.core.blobs import Payload
from ckpt.core.errors import DamagedError

__all__ = ["Ledger", "Run", "combine", "crc32", "crc32_combine", "mismatch"]

Run = tuple[int, int, int]  # start, stop and CRC of bytes that were read in sequence


def combine(parts: Iterable[tuple[int, int]]) -> int:
    """The CRC of consecutive parts, from the CRC and size of each."""
    total = 0
    for crc, size in parts:
        total = crc32_combine(total, crc, size)
    return total


def mismatch(payload: Payload) -> DamagedError:
    return DamagedError(
        f"{payload.blob} is corrupt: the bytes of {payload.key!r} do not match their CRC. "
        "Restore the file from another copy; `ckpt verify` lists all the damage."
    )


class Ledger:
    """What has been read of each payload that is not yet checked."""

    def __init__(self) -> None:
        self._open: dict[Payload, dict[int, tuple[int, int]]] = {}  # stop -> (start, CRC)
        self.checked: set[Payload] = set()

    def record(self, payload: Payload, start: int, data: Array) -> None:
        """`start` is the position of `data` in the payload. Raises once a whole payload has shown a wrong CRC."""
        if payload.crc is None or payload in self.checked:
            return
        runs = self._open.setdefault(payload, {})
        first, crc = runs.pop(start, (start, 0))
        if first == 0 and start + len(data) == payload.size:
            self._close(payload, crc32(data.data, crc))
        else:
            self.absorb(payload, [(first, start + len(data), crc32(data.data, crc))])

    def unsettled(self) -> dict[Payload, list[Run]]:
        return {p: [(start, stop, crc) for stop, (start, crc) in runs.items()] for p, runs in self._open.items()}

    def absorb(self, payload: Payload, runs: Iterable[Run]) -> None:
        """Takes over what has been read, here or by another worker. Of two runs with one end, the longer stays."""
        known = self._open.setdefault(payload, {})
        for start, stop, crc in runs:
            known[stop] = min(known.get(stop, (start, crc)), (start, crc))

    def settle(self, payload: Payload, crc_of: Callable[[int, int], int]) -> None:
        """Checks a payload from its runs, and from `crc_of(start, stop)` for what nobody has read."""
        position, parts = 0, []
        runs = sorted((start, -stop, crc) for stop, (start, crc) in self._open[payload].items())
        for start, minus_stop, crc in [*runs, (payload.size, -payload.size, 0)]:
            if start > position:
                parts.append((crc_of(position, start), start - position))
            if start >= position:
                parts.append((crc, -minus_stop - start))
                position = -minus_stop
        self._close(payload, combine(parts))

    def _close(self, payload: Payload, crc: int) -> None:
        del self._open[payload]
        if crc != payload.crc:
            raise mismatch(payload)
        self.checked.add(payload)
