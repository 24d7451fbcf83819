"""Checks stored CRCs against bytes that are read in pieces, in any order, by any number of workers."""

from collections.abc import Callable, Iterable

from zlib_ng.zlib_ng import crc32, crc32_combine

from ckpt.core.arrays import Array
from ckpt.core.errors import DamagedError
from ckpt.core.reading.blobs import Payload

__all__ = ["Ledger", "Run", "check_whole", "combine", "crc32", "crc32_combine", "cut_at", "mismatch"]

Run = tuple[int, int, int]  # start, stop and CRC of bytes that were read in sequence


def combine(parts: Iterable[tuple[int, int]]) -> int:
    """Returns the CRC of consecutive parts, from the CRC and size of each."""
    total = 0
    for crc, size in parts:
        total = crc32_combine(total, crc, size)
    return total


def mismatch(payload: Payload) -> DamagedError:
    """Returns the error for a payload whose bytes do not match their CRC."""
    what = "its bytes" if payload.is_shared else f"the bytes of {payload.key!r}"
    return DamagedError(
        f"{payload.blob} is corrupt: {what} do not match their CRC. "
        "Restore the file from another copy; `ckpt verify` lists all the damage."
    )


def check_whole(payload: Payload, crc: int) -> None:
    """Raises if a payload has a checksum, and its bytes have given another."""
    if payload.crc not in (None, crc):
        raise mismatch(payload)


def cut_at(whole: Payload, inner: Iterable[Payload]) -> list[Payload]:
    """Returns a whole file as consecutive parts: those of `inner` that lie in it as they are, and what is between."""
    parts = []
    position = 0
    for payload in sorted(inner, key=lambda payload: payload.start):
        if payload.blob == whole.blob and payload.start >= position:
            parts.append(Payload(whole.blob, position, payload.start - position, None, whole.key))
            parts.append(payload)
            position = payload.start + payload.size
    parts.append(Payload(whole.blob, position, whole.size - position, None, whole.key))
    return parts


class Ledger:
    """Keeps the CRCs of what has been read of each payload, until the payload can be checked whole.

    Attributes:
        checked: the payloads that have been found sound.
    """

    def __init__(self) -> None:
        self._runs: dict[Payload, dict[int, tuple[int, int]]] = {}  # for each run: stop -> (start, CRC)
        self.checked: set[Payload] = set()

    def record(self, payload: Payload, start: int, data: Array) -> None:
        """Counts `data`, which lies at `start` in the payload. Raises once a whole payload has shown a wrong CRC."""
        if payload.crc is None or payload in self.checked:
            return
        runs = self._runs.setdefault(payload, {})
        run_start, crc = runs.pop(start, (start, 0))
        crc = crc32(data.data, crc)
        stop = start + len(data)
        if run_start == 0 and stop == payload.size:
            self._check(payload, crc)
        else:
            self.absorb(payload, [(run_start, stop, crc)])

    def postpone(self, payload: Payload) -> None:
        """Notes that bytes of a payload were used without being counted, so that `settle` must check them."""
        if payload.crc is not None and payload not in self.checked:
            self._runs.setdefault(payload, {})

    def unsettled(self) -> dict[Payload, list[Run]]:
        """Returns the payloads that have been used but not yet checked, each with what has been read of it."""
        unsettled = {}
        for payload, runs in self._runs.items():
            unsettled[payload] = [(start, stop, crc) for stop, (start, crc) in runs.items()]
        return unsettled

    def absorb(self, payload: Payload, runs: Iterable[Run]) -> None:
        """Takes over what has been read, here or by another worker. Of two runs with one end, the longer stays."""
        known = self._runs.setdefault(payload, {})
        for start, stop, crc in runs:
            if stop not in known or start < known[stop][0]:
                known[stop] = (start, crc)

    def settle(self, payload: Payload, crc_of: Callable[[int, int], int]) -> None:
        """Checks a payload from its runs, and from `crc_of(start, stop)` for what nobody has read."""
        runs = [(start, stop, crc) for stop, (start, crc) in self._runs[payload].items()]
        runs.sort(key=lambda run: (run[0], -run[1]))  # of two that start together, the longer comes first
        position = 0
        parts = []
        for start, stop, crc in runs:
            if start < position:
                continue
            if start > position:
                parts.append((crc_of(position, start), start - position))
            parts.append((crc, stop - start))
            position = stop
        if position < payload.size:
            parts.append((crc_of(position, payload.size), payload.size - position))
        self._check(payload, combine(parts))

    def _check(self, payload: Payload, crc: int) -> None:
        del self._runs[payload]
        if crc != payload.crc:
            raise mismatch(payload)
        self.checked.add(payload)
