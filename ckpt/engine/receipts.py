"""What a finished unit leaves behind. It is plain data, so it can cross processes and outlive a kill."""

from collections.abc import Iterable

import msgspec

from ckpt.core.blobs import Payload
from ckpt.core.checksums import Run
from ckpt.core.context import Context
from ckpt.core.errors import DamagedError
from ckpt.core.file_layout import FileRecord
from ckpt.core.stats import Stats
from ckpt.core.stored import StoredTensor


class PayloadName(msgspec.Struct, frozen=True):
    key: str
    file: str
    start: int
    crc: int | None

    @staticmethod
    def of(payload: Payload) -> "PayloadName":
        return PayloadName(payload.key, str(payload.blob), payload.start, payload.crc)


class Finding(msgspec.Struct, frozen=True):
    file: str
    keys: list[str]
    problem: str


class Receipt(msgspec.Struct):
    crcs: list[int] = []  # of each piece
    files: dict[str, FileRecord] = {}
    unsettled: list[tuple[PayloadName, list[Run]]] = []  # source payloads that other units have read a part of
    stats: Stats = msgspec.field(default_factory=Stats)
    is_copied: bool = False  # for a file that is synced: whether the destination lacked it
    findings: list[Finding] = []

    def close(self, context: Context) -> None:
        self.unsettled = [
            (PayloadName.of(payload), runs) for payload, runs in context.reader.ledger.unsettled().items()
        ]
        self.stats = context.stats


def in_order(shares: Iterable[dict[int, Receipt]]) -> list[Receipt]:
    """The receipts of several workers, by the number of the unit."""
    merged = {index: receipt for share in shares for index, receipt in share.items()}
    return [merged[index] for index in sorted(merged)]


def files_of(receipts: Iterable[Receipt]) -> dict[str, FileRecord]:
    return {name: record for receipt in receipts for name, record in receipt.files.items()}


def settle(receipts: Iterable[Receipt], sources: Iterable[StoredTensor], context: Context) -> None:
    """Checks the CRC of each source payload that no single unit has read whole."""
    runs: dict[PayloadName, list[Run]] = {}
    for receipt in receipts:
        for name, parts in receipt.unsettled:
            runs.setdefault(name, []).extend(parts)
    wanted = {(name.key, name.file) for name in runs}
    keys = {key for key, _ in wanted}
    for tensor in (tensor for tensor in sources if tensor.key in keys):
        for chunk in tensor.all_chunks():
            if (tensor.key, str(chunk.extent.blob)) in wanted:
                payload = tensor.payload(chunk, context.reader)
                if (name := PayloadName.of(payload)) in runs:
                    context.reader.ledger.absorb(payload, runs.pop(name))
    if runs:
        file = next(iter(runs)).file
        raise DamagedError(f"{file} changed while it was read, or workers see it under different paths. Run again.")
    context.reader.settle()


def total_stats(receipts: Iterable[Receipt]) -> Stats:
    total = Stats()
    for receipt in receipts:
        total.merge(receipt.stats)
    return total
