"""Writes a stock DCP checkpoint with our manifest."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

import msgspec

from ckpt.commit.destination import Destination
from ckpt.core.catalog import Catalog
from ckpt.core.errors import StorageError
from ckpt.engine.pool import Unit
from ckpt.engine.receipts import Receipt, files_of
from ckpt.engine.resources import Resources, unit_bytes
from ckpt.formats.dcp.metadata import METADATA, Item, encode_metadata
from ckpt.formats.dcp.packer import DcpPacker
from ckpt.formats.dcp.parts import split_parts
from ckpt.formats.manifest import READABLE_COPY, Manifest
from ckpt.formats.output import Finished, Output
from ckpt.formats.provenance import Provenance
from ckpt.storage.location import Location
from ckpt.tables.table import TableCatalog

_log = logging.getLogger("ckpt")


class DcpOutput(Output):
    def __init__(
        self, folder: Location, catalog: TableCatalog, provenance: Provenance, parts: Mapping[str, tuple[str, ...]]
    ) -> None:
        self._catalog, self._parts, self._provenance = catalog, split_parts(catalog, parts), provenance
        self._items: dict[str, list[Item]] = {}
        super().__init__(Destination(folder, [prefix + METADATA for prefix in self._parts]))

    def units(self, save_id: str, resources: Resources) -> Sequence[Unit]:
        world_size = self._catalog.topology.world_size
        size = unit_bytes(sum(tensor.nbytes for tensor in self._catalog.tensors().values()), world_size)
        units: list[Unit] = []
        for prefix, part in self._parts.items():
            packer = DcpPacker(self.destination.folder, prefix, save_id, size, resources)
            packer.add_catalog(part, world_size)
            self._items[prefix] = packer.items
            units += packer.units
        return units

    def finish(self, save_id: str, receipts: Sequence[Receipt]) -> Finished:
        files = files_of(receipts)
        contents = {}
        for prefix, part in self._parts.items():
            manifest = self._provenance.manifest(part, save_id)
            manifest.files = {name.removeprefix(prefix): f for name, f in files.items() if name.startswith(prefix)}
            manifest.parts = [name.rstrip("/") for name in self._parts if name]
            contents[prefix] = part, self._items[prefix], manifest
        return finish_dcp(self.destination, contents)


def finish_dcp(destination: Destination, parts: Mapping[str, tuple[Catalog, list[Item], Manifest]]) -> Finished:
    """`parts` go by the prefix of their file names, which is empty for a checkpoint of one folder."""
    encoded = {prefix: encode_metadata(*contents) for prefix, contents in parts.items()}
    manifests = {prefix: manifest for prefix, (_, _, manifest) in parts.items()}

    def publish() -> list[str]:
        for prefix, data in encoded.items():
            destination.write_marker(prefix + METADATA, data)
        for prefix, manifest in manifests.items():
            try:
                (destination.folder / prefix / READABLE_COPY).write_bytes(msgspec.json.format(manifest.to_json()))
            except StorageError as error:
                _log.warning("The checkpoint is complete, but has no readable copy of its manifest: %s", error)
        return [prefix + READABLE_COPY for prefix in parts]

    sizes = {prefix + name: file.size for prefix, m in manifests.items() for name, file in m.files.items()}
    return Finished(sizes, publish)
