"""Writes safetensors shards and their index."""

from collections.abc import Mapping, Sequence

from ckpt.commit.destination import Destination
from ckpt.core.tensors import LazyTensor
from ckpt.engine.pool import Unit
from ckpt.engine.receipts import Receipt, files_of
from ckpt.engine.resources import Resources
from ckpt.engine.writing import OutFile, WriteUnit
from ckpt.formats.output import Finished, Output
from ckpt.formats.provenance import Provenance
from ckpt.formats.safetensors.header import safetensors_layout
from ckpt.formats.safetensors.index import INDEX, encode_index
from ckpt.storage.location import Location
from ckpt.tables.table import TableCatalog


class ShardedOutput(Output):
    """Shards have the save id in their names. They lose it at the commit where that is free and replaces nothing."""

    def __init__(
        self,
        folder: Location,
        catalog: TableCatalog,
        provenance: Provenance,
        max_bytes: int,
        metadata: Mapping[str, str],
    ) -> None:
        super().__init__(Destination(folder, [INDEX]))
        self._catalog, self._provenance, self._metadata = catalog, provenance, metadata
        self._shards: list[dict[str, LazyTensor]] = [{}]
        size = 0
        for key, tensor in catalog.tensors().items():
            if size and size + tensor.nbytes > max_bytes:
                self._shards.append({})
                size = 0
            self._shards[-1][key] = tensor
            size += tensor.nbytes

    def _names(self, suffix: str) -> list[str]:
        count = len(self._shards)
        return [f"model-{number:05d}-of-{count:05d}{suffix}.safetensors" for number in range(1, count + 1)]

    def units(self, save_id: str, resources: Resources) -> Sequence[Unit]:
        files = [OutFile(self.destination.folder, name) for name in self._names(f"-{save_id}")]
        return [
            WriteUnit.of_layout(file, safetensors_layout(shard, self._metadata))
            for file, shard in zip(files, self._shards)
        ]

    def finish(self, save_id: str, receipts: Sequence[Receipt]) -> Finished:
        folder, written = self.destination.folder, files_of(receipts)
        names = self._names("") if folder.store.is_local and self.destination.is_new(INDEX) else list(written)
        manifest = self._provenance.manifest(self._catalog, save_id)
        manifest.files = dict(zip(names, written.values()))
        homes = {key: name for name, shard in zip(names, self._shards) for key in shard}
        index = encode_index(homes, sum(tensor.nbytes for tensor in self._catalog.tensors().values()), manifest)

        def publish() -> list[str]:
            for old, new in zip(written, names):
                if old != new:
                    (folder / old).move_to(folder / new)
            folder.sync_folder()
            self.destination.write_marker(INDEX, index)
            return names

        return Finished({name: record.size for name, record in written.items()}, publish)
