"""Writes safetensors: one file, or shards and their index."""

from collections.abc import Mapping, Sequence

from ckpt.core.errors import CheckpointError
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Catalog
from ckpt.core.tensors.file_layout import FileLayout
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.engine.pool import Unit
from ckpt.engine.receipts import Receipt, files_of
from ckpt.engine.writing import OutFile, WriteUnit
from ckpt.formats.base import Format
from ckpt.formats.file_output import file_output
from ckpt.formats.manifest import MANIFEST_ATTRIBUTE
from ckpt.formats.output import Attempt, Footprint, Output, OutputRequest, Publication
from ckpt.formats.restructure import structure_notes
from ckpt.formats.safetensors.header import CODES, METADATA, safetensors_layout
from ckpt.formats.safetensors.index import INDEX, encode_index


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


def _fill_shards(tensors: Mapping[str, LazyTensor], max_bytes: int) -> list[dict[str, LazyTensor]]:
    """Deals the tensors out in order. None is split, so one above `max_bytes` gets a shard to itself."""
    shards: list[dict[str, LazyTensor]] = [{}]
    size = 0
    for key, tensor in tensors.items():
        if size and size + tensor.nbytes > max_bytes:
            shards.append({})
            size = 0
        shards[-1][key] = tensor
        size += tensor.nbytes
    return shards


class ShardedOutput(Output):
    """Shards have the save id in their names. They lose it at the commit where that is free and replaces nothing."""

    def __init__(
        self,
        footprint: Footprint,
        request: OutputRequest,
        shards: Sequence[Mapping[str, LazyTensor]],
        metadata: Mapping[str, str],
    ) -> None:
        super().__init__(footprint)
        self._request = request
        self._shards = shards
        self._metadata = metadata

    def _names(self, suffix: str) -> list[str]:
        count = len(self._shards)
        return [f"model-{number:05d}-of-{count:05d}{suffix}.safetensors" for number in range(1, count + 1)]

    def units(self, attempt: Attempt) -> Sequence[Unit]:
        units = []
        for name, shard in zip(self._names(f"-{attempt.save_id}"), self._shards):
            layout = safetensors_layout(shard, self._metadata, holds_crcs=False)
            units.append(WriteUnit.of_layout(OutFile(self.footprint.folder, name), layout))
        return units

    def finish(self, attempt: Attempt, receipts: Sequence[Receipt]) -> Publication:
        written = files_of(receipts)
        keeps_save_id = self.footprint.folder.is_remote or attempt.replaces
        names = list(written) if keeps_save_id else self._names("")
        manifest = self._request.provenance.manifest(self._request.catalog, attempt.save_id)
        manifest.files = dict(zip(names, written.values()))
        for name, receipt in zip(names, receipts, strict=True):
            manifest.tensor_crcs[name] = receipt.crcs[1:]  # the first is the header's
        weight_map = {key: name for name, shard in zip(names, self._shards) for key in shard}
        total_size = sum(tensor.nbytes for shard in self._shards for tensor in shard.values())
        return Publication(
            written={name: record.size for name, record in written.items()},
            moves={} if keeps_save_id else dict(zip(written, names)),
            contents={INDEX: encode_index(weight_map, total_size, manifest)},
        )
