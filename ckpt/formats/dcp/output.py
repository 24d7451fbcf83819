"""Writes a stock DCP checkpoint with our manifest."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from ckpt.deltas.selection import as_stored
from ckpt.engine.pool import Unit
from ckpt.engine.receipts import Receipt, files_of
from ckpt.engine.resources import unit_bytes
from ckpt.engine.writing import WriteUnit
from ckpt.formats.base import Format
from ckpt.formats.dcp.handover import UnitRecord
from ckpt.formats.dcp.metadata import METADATA, EncodedChunks, Item, encode_chunks, encode_metadata
from ckpt.formats.dcp.packer import DcpPacker
from ckpt.formats.dcp.parts import split_parts
from ckpt.formats.manifest import READABLE_COPY, Manifest
from ckpt.formats.output import Attempt, Footprint, Output, OutputRequest, Publication
from ckpt.formats.restructure import structure_notes
from ckpt.formats.reuse import CloneUnit


class WrittenPart(NamedTuple):
    """One DCP folder whose data files are written. `prefix` is its name and a slash, or empty for the top folder.

    `items` has at least its plain values.
    """

    prefix: str
    chunks: EncodedChunks
    items: list[Item]
    manifest: Manifest


class DcpOutput(Output):
    def __init__(self, format: Format, request: OutputRequest) -> None:
        self._catalog = request.catalog
        self._flat = request.flat
        self._reuse = request.reuse
        self._clones: set[str] = set()
        self._provenance = request.provenance
        self._provenance.notes += structure_notes(request.catalog, request.origin)
        self._parts = split_parts(request.catalog, request.parts)
        self._items: dict[str, list[Item]] = {}
        super().__init__(Footprint(request.location, format, [prefix + METADATA for prefix in self._parts]))

    def units(self, attempt: Attempt) -> Sequence[Unit]:
        world_size = self._catalog.topology.world_size
        tensors = as_stored(self._catalog, self._flat).tensors()
        size = unit_bytes(sum(tensor.nbytes for tensor in tensors.values()), world_size)
        units: list[Unit] = []
        for prefix, part in self._parts.items():
            packer = DcpPacker(self.footprint.folder, prefix, attempt.save_id, size, attempt.resources)
            packer.add_catalog(as_stored(part, self._flat), world_size, self._reuse)
            self._items[prefix] = packer.items
            self._clones.update(file.name for file in packer.clones.values())
            units += [CloneUnit(file, target) for file, target in packer.clones.items()]
            units += packer.units
        return units

    @property
    def hands_over_units(self) -> bool:
        return not self._reuse.items  # to choose the files to reuse, every worker has looked at all chunks

    def record_of(self, unit: Unit) -> UnitRecord:
        assert isinstance(unit, WriteUnit)
        return UnitRecord.of(unit)

    def units_from(self, attempt: Attempt, records: Sequence[UnitRecord]) -> Sequence[Unit]:
        parts = {prefix: as_stored(part, self._flat) for prefix, part in self._parts.items()}
        return [record.unit(self.footprint.folder, parts) for record in records]

    def finish(self, attempt: Attempt, receipts: Sequence[Receipt]) -> Publication:
        files = files_of(receipts)
        written = []
        for prefix, part in self._parts.items():
            manifest = self._provenance.manifest(part, attempt.save_id)
            manifest.files = {name.removeprefix(prefix): files[name] for name in files if name.startswith(prefix)}
            manifest.parts = [name.rstrip("/") for name in self._parts if name]
            chunks = encode_chunks(as_stored(part, self._flat), self._items[prefix])
            written.append(WrittenPart(prefix, chunks, self._items[prefix], manifest))
        return replace(dcp_publication(written), clones=self._clones)


def dcp_publication(parts: Iterable[WrittenPart]) -> Publication:
    publication = Publication({})
    for prefix, chunks, items, manifest in parts:
        publication.written.update({prefix + name: record.size for name, record in manifest.files.items()})
        publication.contents[prefix + METADATA] = encode_metadata(chunks, items, manifest)
        publication.contents[prefix + READABLE_COPY] = msgspec.json.format(manifest.to_json())
    return publication
