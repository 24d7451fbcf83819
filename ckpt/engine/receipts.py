"""What a finished unit leaves behind. It is plain data, so it can cross processes and outlive a kill."""

from collections import defaultdict
from collections.abc import Iterable

import msgspec

from ckpt.core.blobs import Payload
from ckpt.core.checksums import Run
from ckpt.core.errors import DamagedError
from ckpt.core.file_layout import FileRecord
from ckpt.core.reader import Reader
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
    tally: list[tuple[str, str, float]] = []
    findings: list[Finding] = []

    def close(self, reader: Reader) -> None:
        self.unsettled = [(PayloadName.of(payload), runs) for payload, runs in reader.ledger.unsettled().items()]
        self.tally = [(key, what, float(amount)) for (key, what), amount in reader.tally.items()]


def in_order(shares: Iterable[dict[int, Receipt]]) -> list[Receipt]:
    """The receipts of several workers, by the number of the unit."""
    merged = {index: receipt for share in shares for index, receipt in share.items()}
    return [merged[index] for index in sorted(merged)]


def files_of(receipts: Iterable[Receipt]) -> dict[str, FileRecord]:
    return {name: record for receipt in receipts for name, record in receipt.files.items()}


def settle(receipts: Iterable[Receipt], sources: Iterable[StoredTensor], reader: Reader) -> None:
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
                payload = tensor.payload(chunk, reader)
                if (name := PayloadName.of(payload)) in runs:
                    reader.ledger.absorb(payload, runs.pop(name))
    if runs:
        file = next(iter(runs)).file
        raise DamagedError(f"{file} changed while it was read, or workers see it under different paths. Run again.")
    reader.settle()


def total_tally(receipts: Iterable[Receipt]) -> dict[tuple[str, str], float]:
    """Amounts whose name starts with `max` keep the largest, and the others add up."""
    total: dict[tuple[str, str], float] = defaultdict(float)
    for key, what, amount in (entry for receipt in receipts for entry in receipt.tally):
        total[key, what] = max(total[key, what], amount) if what.startswith("max") else total[key, what] + amount
    return total
