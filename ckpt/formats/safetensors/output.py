"""Writes safetensors: one file, or shards and their index."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeVar

from ckpt.core.errors import CheckpointError
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Catalog
from ckpt.core.tensors.file_layout import FileLayout
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.engine.pool import Unit
from ckpt.engine.receipts import Receipt, files_of
from ckpt.engine.writing import OutFile
from ckpt.formats.base import Format
from ckpt.formats.file_output import file_output
from ckpt.formats.in_order import InOrderUnit, row_origin
from ckpt.formats.manifest import MANIFEST_ATTRIBUTE
from ckpt.formats.output import Attempt, Footprint, Output, OutputRequest, Publication
from ckpt.formats.restructure import structure_notes
from ckpt.formats.safetensors.header import CODES, METADATA, safetensors_layout
from ckpt.formats.safetensors.index import INDEX, encode_index

T = TypeVar("T")
Tensors = dict[str, LazyTensor]


def safetensors_output(format: Format, request: OutputRequest) -> Output:
    catalog = request.catalog
    _check_tensors(catalog)
    request.provenance.notes += structure_notes(catalog, request.origin)
    request.provenance.notes += [Note("dropped", key, "safetensors holds only tensors") for key in catalog.values()]
    metadata = {"format": "pt", **request.origin.metadata}
    if request.shard_bytes:
        shards = _fill_shards(catalog.tensors(), request.shard_bytes)
        return ShardedOutput(Footprint(request.location, format, [INDEX]), request, shards, metadata)

    def lay_out(save_id: str) -> FileLayout:
        manifest = request.provenance.manifest(catalog, save_id)
        with_manifest = {**metadata, MANIFEST_ATTRIBUTE: manifest.to_json().decode()}
        return safetensors_layout(catalog.tensors(), with_manifest, holds_crcs=True)

    return file_output(Footprint(request.location, format), lay_out)


def _check_tensors(catalog: Catalog) -> None:
    for key, tensor in catalog.tensors().items():
        if tensor.dtype.name not in CODES or key == METADATA:
            raise CheckpointError(
                f"safetensors cannot hold {key!r}, of {tensor.dtype}. Leave it out with --exclude, or use --to torch."
            )


def _fill_shards(tensors: Mapping[str, LazyTensor], max_bytes: int) -> list[list[Tensors]]:
    """Deals the tensors out in order. None is split, so one above `max_bytes` gets a shard to itself.

    Returns the shards of each unit. Tensors that share an origin are in one unit, and if they fit in one shard.
    """
    families: dict[object, Tensors] = {}
    for key, tensor in tensors.items():
        families.setdefault(row_origin(tensor) or key, {})[key] = tensor
    sizes = [_bytes_of(family) for family in families.values()]
    units = []
    for together in _fill(list(families.values()), sizes, max_bytes):
        members = [member for family in together for member in family.items()]
        shards = _fill(members, [tensor.nbytes for _, tensor in members], max_bytes)
        units.append([dict(shard) for shard in shards])
    return units


def _bytes_of(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _fill(items: Sequence[T], sizes: Sequence[int], max_bytes: int) -> list[list[T]]:
    groups: list[list[T]] = [[]]
    filled = 0
    for item, size in zip(items, sizes):
        if filled and filled + size > max_bytes:
            groups.append([])
            filled = 0
        groups[-1].append(item)
        filled += size
    return groups


class ShardedOutput(Output):
    """Shards have the save id in their names. They lose it at the commit where that is free and replaces nothing."""

    def __init__(
        self,
        footprint: Footprint,
        request: OutputRequest,
        shards_by_unit: Sequence[Sequence[Tensors]],
        metadata: Mapping[str, str],
    ) -> None:
        super().__init__(footprint)
        self._request = request
        self._shards_by_unit = shards_by_unit
        self._shards = [shard for shards in shards_by_unit for shard in shards]
        self._metadata = metadata

    def _names(self, suffix: str) -> list[str]:
        count = len(self._shards)
        return [f"model-{number:05d}-of-{count:05d}{suffix}.safetensors" for number in range(1, count + 1)]

    def units(self, attempt: Attempt) -> Sequence[Unit]:
        files = (OutFile(self.footprint.folder, name) for name in self._names(f"-{attempt.save_id}"))
        units = []
        for shards in self._shards_by_unit:
            layouts = {next(files): safetensors_layout(shard, self._metadata, holds_crcs=False) for shard in shards}
            units.append(InOrderUnit(layouts))
        return units

    def finish(self, attempt: Attempt, receipts: Sequence[Receipt]) -> Publication:
        written = files_of(receipts)
        keeps_save_id = self.footprint.folder.is_remote or attempt.replaces
        names = list(written) if keeps_save_id else self._names("")
        manifest = self._request.provenance.manifest(self._request.catalog, attempt.save_id)
        manifest.files = dict(zip(names, written.values()))
        crcs = (crc for receipt in receipts for crc in receipt.crcs)
        for name, shard in zip(names, self._shards, strict=True):
            _, *manifest.tensor_crcs[name] = itertools.islice(crcs, 1 + len(shard))  # the first is the header's
        weight_map = {key: name for name, shard in zip(names, self._shards) for key in shard}
        total_size = sum(map(_bytes_of, self._shards))
        return Publication(
            written={name: record.size for name, record in written.items()},
            moves={} if keeps_save_id else dict(zip(written, names)),
            contents={INDEX: encode_index(weight_map, total_size, manifest)},
        )
