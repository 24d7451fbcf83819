"""What a finished unit leaves behind. It is plain data, so it can cross processes and outlive a kill."""

from collections.abc import Iterable

import msgspec

from ckpt.core.errors import DamagedError
from ckpt.core.reading.blobs import Payload
from ckpt.core.reading.checksums import Run, combine
from ckpt.core.reading.context import Context
from ckpt.core.reading.stats import Stats
from ckpt.core.tensors.file_layout import FileRecord
from ckpt.core.tensors.stored import StoredTensor
from ckpt.core.text import printable


class PayloadName(msgspec.Struct, frozen=True):
    """Names a payload in a way that other processes understand. Its texts are escaped, to be valid UTF-8."""

    key: str
    file: str
    start: int
    crc: int | None
    size: int | None = None

    @staticmethod
    def of(payload: Payload) -> "PayloadName":
        file = printable(str(payload.blob))
        return PayloadName(printable(payload.key), file, payload.start, payload.crc, payload.size)


class Finding(msgspec.Struct, frozen=True):
    """Damage in a file, and the keys that it affects."""

    file: str
    keys: list[str]
    problem: str


class Receipt(msgspec.Struct):
    """The result of one unit.

    Attributes:
        crcs: the CRC of each piece that it has written.
        files: the files that it has written, by name.
        unsettled: the source payloads of which it has read only a part, with the runs that it has read.
        stats: what transforms have counted.
        findings: the damage that it has found.
    """

    crcs: list[int] = []
    files: dict[str, FileRecord] = {}
    unsettled: list[tuple[PayloadName, list[Run]]] = []
    stats: Stats = msgspec.field(default_factory=Stats)
    findings: list[Finding] = []

    def close(self, context: Context) -> None:
        """Takes over what the unit's context has gathered."""
        unsettled = context.reader.ledger.unsettled()
        self.unsettled = [(PayloadName.of(payload), runs) for payload, runs in unsettled.items()]
        self.stats = context.stats


def in_order(shares: Iterable[dict[int, Receipt]]) -> list[Receipt]:
    """Returns the receipts of several workers, sorted by the number of the unit."""
    merged: dict[int, Receipt] = {}
    for share in shares:
        merged.update(share)
    return [merged[index] for index in sorted(merged)]


def files_of(receipts: Iterable[Receipt]) -> dict[str, FileRecord]:
    """Returns all files that these units have written, by name."""
    files: dict[str, FileRecord] = {}
    for receipt in receipts:
        files.update(receipt.files)
    return files


def settle(receipts: Iterable[Receipt], sources: Iterable[StoredTensor], context: Context) -> None:
    """Checks the CRC of each source payload that no single unit has read whole."""
    runs: dict[PayloadName, list[Run]] = {}
    for receipt in receipts:
        for name, parts in receipt.unsettled:
            runs.setdefault(name, []).extend(parts)
    runs = {name: parts for name, parts in runs.items() if not _is_sound(name, parts)}
    if not runs:
        sources = ()  # to list them could mean decoding the metadata of every ancestor
    files_by_key: dict[str, set[str]] = {}
    for name in runs:
        files_by_key.setdefault(name.key, set()).add(name.file)

    for tensor in sources:
        files = files_by_key.get(printable(tensor.key))
        if not files:
            continue
        for chunk in tensor.all_chunks():
            if printable(str(chunk.extent.blob)) not in files:
                continue  # finding its payload could cost a read
            payload = tensor.payload(chunk, context.reader)
            name = PayloadName.of(payload)
            if name in runs:
                context.reader.ledger.absorb(payload, runs.pop(name))
    if runs:
        file = next(iter(runs)).file
        raise DamagedError(f"{file} changed while it was read, or workers see it under different paths. Run again.")
    context.reader.settle()


def _is_sound(name: PayloadName, runs: list[Run]) -> bool:
    """Whether the runs make up the payload and its CRC. Then not even its headers have to be read again."""
    position = 0
    parts = []
    for start, stop, crc in sorted(runs, key=lambda run: (run[0], -run[1])):
        if start == position:
            parts.append((crc, stop - start))
            position = stop
    return position == name.size and combine(parts) == name.crc


def total_stats(receipts: Iterable[Receipt]) -> Stats:
    total = Stats()
    for receipt in receipts:
        total.merge(receipt.stats)
    return total
