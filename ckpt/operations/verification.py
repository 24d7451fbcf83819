"""Reads every byte once, and lists all the damage instead of stopping at the first."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ckpt.core.blobs import Blob, Extent, Payload
from ckpt.core.checksums import combine
from ckpt.core.context import Context
from ckpt.core.errors import DamagedError, MissingFileError
from ckpt.core.file_layout import FileRecord
from ckpt.core.notes import Note
from ckpt.core.stored import Chunk, StoredTensor
from ckpt.core.text import MiB
from ckpt.engine.pool import Advance, Progress, run_units
from ckpt.engine.receipts import Finding, Receipt, in_order, total_stats
from ckpt.engine.resources import Resources
from ckpt.engine.team import Team
from ckpt.formats.checkpoint import Checkpoint
from ckpt.formats.torch_save.values import PickledValue
from ckpt.operations.id_maps import id_problems

_STRIDE = 64 * MiB  # between reports of progress


@dataclass(frozen=True)
class Verification:
    path: str
    ok: bool
    files: int
    bytes: int
    problems: list[Finding]
    notes: list[Note]


def verify(
    checkpoint: Checkpoint, resources: Resources, progress: Progress | None = None, team: Team | None = None
) -> Verification:
    team, resources = team or Team(), resources.between(checkpoint.location)
    checks, problems = _file_checks(checkpoint)
    mine = {index: check for index, check in enumerate(checks) if index % team.size == team.rank}
    receipts = team.gather_and_broadcast(lambda: run_units(mine, resources, progress), in_order)
    problems += [finding for receipt in receipts for finding in receipt.findings]
    if not problems:  # otherwise the ids may not be readable
        problems = team.run_on_rank0(lambda: _id_findings(checkpoint, resources))
    notes = [
        *checkpoint.source.notes,
        *([] if problems else checkpoint.divergence(checkpoint.source.catalog.entries)),
    ]
    if unchecked := total_stats(receipts).unchecked:
        message = f"{unchecked:,.0f} stored chunks have no checksum, so for them it could check structure only"
        notes.append(Note("unchecked", "", message))
    size = sum(check.nbytes for check in checks)
    return Verification(str(checkpoint.location), not problems, len(checks), size, problems, notes)


def _id_findings(checkpoint: Checkpoint, resources: Resources) -> list[Finding]:
    with resources.context() as context:
        found = id_problems(checkpoint.catalog, context)
        return [Finding(str(checkpoint.location), [key], problem) for key, problem in found]


def _file_checks(checkpoint: Checkpoint) -> tuple[list[_FileCheck], list[Finding]]:
    source, problems = checkpoint.source, []
    records = checkpoint.manifest.files if checkpoint.manifest else {}
    checks: dict[Blob, _FileCheck] = {}
    for name in dict.fromkeys([*source.data_files, *records]):
        info = checkpoint.files.listing.get(name)
        checks[source.folder / name] = _FileCheck(source.folder / name, info.size if info else None, records.get(name))
    for key, tensor in source.keyed_tensors():
        try:
            tensor.check_coverage()
        except DamagedError as error:
            problems.append(Finding(str(source.folder / source.markers[0]), [key], str(error)))
        for chunk in tensor.all_chunks():
            checks[chunk.extent.blob].items.append((key, chunk.extent, (tensor, chunk)))
    for key, value in source.pickled_values():
        checks[value.stored.blob].items.append((key, value.stored, value))
    return list(checks.values()), problems


def _first_needs(item: tuple[str, Extent, tuple[StoredTensor, Chunk] | PickledValue]) -> list[Extent]:
    _, extent, what = item
    return what[1].framing() if isinstance(what, tuple) and extent.stop - extent.start > 4 * MiB else [extent]


class _FileCheck:
    memory = 0

    def __init__(self, file: Blob, size: int | None, record: FileRecord | None) -> None:
        self.items: list[tuple[str, Extent, tuple[StoredTensor, Chunk] | PickledValue]] = []
        self.nbytes = size or 0
        self._file, self._size, self._record = file, size, record
        self._crcs: dict[Extent, int] = {}

    def run(self, context: Context, advance: Advance) -> Receipt:
        problems: dict[str, list[str]] = {}
        self.items.sort(key=lambda item: item[1].start)
        if self._size is None:
            problems["is missing"] = []
        for key, extent, item in context.reader.ahead(self.items, _first_needs):
            if problem := self._check(extent, item, context, advance):
                problems.setdefault(problem, []).append(key)
        if not problems and self._record and FileRecord(self.nbytes, self._file_crc(context)) != self._record:
            problems["does not match the size and CRC in the manifest"] = [key for key, _, _ in self.items]
        return Receipt(findings=[Finding(str(self._file), list(dict.fromkeys(k)), p) for p, k in problems.items()])

    def _check(
        self, extent: Extent, item: tuple[StoredTensor, Chunk] | PickledValue, context: Context, advance: Advance
    ) -> str:
        if self._size is None:
            return "is missing"
        if extent.stop > self._size:
            return f"is cut short at {self._size:,} bytes"
        try:
            if isinstance(item, PickledValue):
                encoded = item.encoded()
                encoded.chunks[0].elements(encoded, context.reader)  # which checks each member of its zip
                return ""
            payload = item[1].elements(item[0], context.reader).payload
            crc = self._payload_crc(payload, context, advance)
        except (DamagedError, MissingFileError) as error:
            cause = re.search(r"\((.*)\)", str(error))
            return f"is damaged: {cause[1]}" if cause else "does not match its CRC"
        context.stats.unchecked += payload.crc is None and payload.size > 0 and self._record is None
        return "" if payload.crc in (None, crc) else "does not match its CRC"

    def _payload_crc(self, payload: Payload, context: Context, advance: Advance) -> int:
        extent = Extent(payload.blob, payload.start, payload.start + payload.size)
        if extent not in self._crcs:
            parts = []
            for start in range(extent.start, extent.stop, _STRIDE):
                size = min(_STRIDE, extent.stop - start)
                parts.append((context.reader.crc(extent.blob, start, start + size), size))
                advance(size)
            self._crcs[extent] = combine(parts)
        return self._crcs[extent]

    def _file_crc(self, context: Context) -> int:
        """The payloads have been read, so only the headers between them are left."""
        edges = sorted({0, self.nbytes, *(edge for extent in self._crcs for edge in extent[1:])})
        extents = [Extent(self._file, start, stop) for start, stop in zip(edges, edges[1:])]
        return combine(
            (self._crcs[extent] if extent in self._crcs else context.reader.crc(*extent), extent.stop - extent.start)
            for extent in context.reader.ahead(extents, lambda extent: [extent] * (extent not in self._crcs))
        )
