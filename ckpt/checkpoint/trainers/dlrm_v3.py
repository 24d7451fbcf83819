"""A step of DLRMv3: a DCP folder `sparse/` with the sharded tables, and `non_sparse.ckpt` with all else.

Rank 0 alone writes that file, with `torch.save`, and every rank reads it. Its keys get `non_sparse.` in front.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from msgspec import structs

from ckpt.checkpoint.folder import FolderListing
from ckpt.checkpoint.trainers.base import TrainerStep
from ckpt.core.boxes import tiles_exactly
from ckpt.core.errors import UsageError
from ckpt.core.notes import Note
from ckpt.core.reading.blobs import Payload
from ckpt.core.tensors.catalog import Catalog, Entry, Globals, key_of
from ckpt.core.tensors.file_layout import FileLayout
from ckpt.formats.base import head_of
from ckpt.formats.codecs.objects import torch_layout
from ckpt.formats.codecs.unpickle import ForbiddenGlobalError
from ckpt.formats.codecs.unsupported import unsupported_notes
from ckpt.formats.dcp.format import DCP
from ckpt.formats.dcp.parts import join_parts, part_of
from ckpt.formats.merging import Merger
from ckpt.formats.output import Output, OutputRequest
from ckpt.formats.side_files import WithSideFiles, copy_of, one_file
from ckpt.formats.source import Source
from ckpt.formats.structure import Structure
from ckpt.formats.torch_save.file import TorchFile, is_torch
from ckpt.formats.torch_save.rank_writer import RankFiles
from ckpt.formats.torch_save.sharded_standins import LocalShards
from ckpt.formats.torch_save.writer import torch_tree
from ckpt.storage.location import Location
from ckpt.tables.sharding import DATA_PARALLEL
from ckpt.tables.table import TableCatalog
from ckpt.transforms.recut import Recut, sharded_keys

SPARSE = "sparse"
NON_SPARSE_FILE = "non_sparse.ckpt"
_NON_SPARSE = "non_sparse"

_ONLY_RANK0 = "DLRMv3 saves only rank 0's optimizer, so any state of the other ranks' shards is in no file"
_PARTIAL = "only rank 0's shards of it were saved, so it is left out; the table's optimizer has to start afresh"
_WHOLE = "it is written as one plain tensor, since only one rank could load a ShardedTensor from this file"

_Item = TypeVar("_Item")


def is_step(listing: FolderListing) -> bool:
    if NON_SPARSE_FILE not in listing.files or SPARSE not in listing.subfolders:
        return False
    return listing.dcp_subfolders() in ([], [SPARSE])


def read_step(listing: FolderListing, sparse: Source, allow: Globals) -> Source:
    """Returns the whole step, given its DCP folder."""
    folder = listing.location
    dcp_alone = join_parts(folder, {SPARSE: sparse})
    file = folder / NON_SPARSE_FILE
    size = listing.files[NON_SPARSE_FILE].size
    if size and not is_torch(head_of(file, size)):
        return _with_unread_file(dcp_alone, "it does not start as a file of torch.save does")
    try:
        non_sparse = _read_file_of_rank0(file, size, allow)
    except ForbiddenGlobalError as error:
        return _with_unread_file(dcp_alone, str(error))

    leaves = [(dcp_alone.catalog.paths[key], entry) for key, entry in dcp_alone.catalog.entries.items()]
    for key, entry in non_sparse.catalog.entries.items():
        leaves.append(((_NON_SPARSE, *non_sparse.catalog.paths[key]), entry))
    notes = [*dcp_alone.notes, *(replace(note, key=_in_step(note.key)) for note in non_sparse.notes)]
    if sparse.world_size > 1:
        notes.append(Note("skipped", NON_SPARSE_FILE, _ONLY_RANK0))
    structure = Structure(
        containers=_by_key_in_step(non_sparse.structure.containers),
        tensor_extras=_by_key_in_step(non_sparse.structure.tensor_extras),
        container_extras=_by_key_in_step(non_sparse.structure.container_extras),
    )
    manifest = dcp_alone.manifest
    if manifest:  # it describes the DCP folder alone
        containers = {**manifest.containers, **structure.containers}
        manifest = structs.replace(manifest, containers=containers, roles_are_complete=False)
    return replace(
        dcp_alone,
        catalog=Catalog.of(leaves),
        data_files={**dcp_alone.data_files, **non_sparse.data_files},
        manifest=manifest,
        notes=notes,
        structure=structure,
        trainer_step=DlrmV3Step(dcp_alone, non_sparse),
    )


def _with_unread_file(dcp_alone: Source, reason: str) -> Source:
    """The tables can be used without the dense part, which then is a side file like any other."""
    return replace(dcp_alone, notes=[*dcp_alone.notes, Note("unchecked", NON_SPARSE_FILE, f"it is not read: {reason}")])


def _in_step(key: str) -> str:
    return f"{_NON_SPARSE}.{key}" if key else _NON_SPARSE


def _by_key_in_step(by_key: Mapping[str, _Item]) -> dict[str, _Item]:
    return {_in_step(key): item for key, item in by_key.items()}


def _read_file_of_rank0(location: Location, size: int, allow: Globals) -> Source:
    """Reads the file without those of its sharded tensors that other ranks had a part of."""
    file = TorchFile(location, size, allow)
    leaves, structure = file.decode()
    kept = []
    notes = []
    sharded = set()
    for path, leaf in leaves:
        if isinstance(leaf, LocalShards):
            sharded.add(key_of(path))
            if not tiles_exactly([box for box, _ in leaf.shards if box.numel], leaf.shape):
                notes.append(Note("dropped", key_of(path), _PARTIAL))
                continue
        kept.append((path, leaf))
    merger = Merger(location)
    file.add_to(merger, kept, rank=0)
    catalog = merger.catalog()
    return Source(
        "torch",
        location.parent,
        catalog,
        markers=[location.name],
        data_files={location.name: size},
        notes=[*notes, *unsupported_notes(catalog)],
        structure=structure,
        sharded_keys=frozenset(sharded),
    )


class DlrmV3Step(TrainerStep):
    trainer = "DLRMv3"
    format = DCP.name

    def __init__(self, dcp_alone: Source, non_sparse: Source) -> None:
        self.dcp_alone = dcp_alone
        self.whole_keys = frozenset(map(_in_step, non_sparse.catalog.tensors().keys() - non_sparse.sharded_keys))
        self._parts = dcp_alone.parts
        self._non_sparse = non_sparse

    def misfit(self, catalog: Catalog) -> str | None:
        for key, path in catalog.paths.items():
            is_sparse = key.startswith(f"{SPARSE}.") and path[: len(self._parts[SPARSE])] == self._parts[SPARSE]
            if not is_sparse and (path[0] != _NON_SPARSE or len(path) == 1):
                return f"{key!r} is in neither {SPARSE} nor {_NON_SPARSE}"
        has_both = {key.partition(".")[0] for key in catalog.paths} == {SPARSE, _NON_SPARSE}
        return None if has_both else f"it lacks {SPARSE} or {_NON_SPARSE}"

    def output(self, request: OutputRequest) -> Output:
        catalog = request.catalog
        non_sparse = part_of(catalog, _NON_SPARSE)
        for table in non_sparse.tables.values():
            if table.sharding.sharding_type != DATA_PARALLEL:
                raise UsageError(
                    f"Table {table.name!r} is data-parallel, and {self.trainer} would look for a sharded one in "
                    f"{SPARSE}/ and not in {NON_SPARSE_FILE}. Add --sharding {table.name}=data_parallel."
                )
        layout, notes = self._file_of_rank0(non_sparse, catalog, request.allow)
        request.provenance.notes += [replace(note, key=_in_step(note.key)) for note in notes]
        request.provenance.side_files.append(NON_SPARSE_FILE)  # so that `verify` misses it, if it is lost

        paths = {key: path for key, path in catalog.paths.items() if path[0] != _NON_SPARSE}
        sparse = replace(catalog, entries={key: catalog.entries[key] for key in paths}, paths=paths)
        folder = DCP.output(replace(request, catalog=sparse, parts=self._parts))
        return WithSideFiles(folder, [one_file(NON_SPARSE_FILE, layout)])

    def _file_of_rank0(self, own: TableCatalog, step: TableCatalog, allow: Globals) -> tuple[FileLayout, list[Note]]:
        """Returns `non_sparse.ckpt` with the entries `own`, as every rank of the step's job can load it."""
        old = self._non_sparse
        entries = {key: _without_recut(entry) for key, entry in own.entries.items()}
        if not old.sharded_keys and entries == old.catalog.entries:
            size = old.data_files[NON_SPARSE_FILE]
            return copy_of(Payload(old.folder / NON_SPARSE_FILE, 0, size, None, NON_SPARSE_FILE)), []
        tree, notes = torch_tree(own, old, allow)
        sharded_in_step = sharded_keys(step)
        sharded = {key for key in own.entries if _in_step(key) in sharded_in_step}
        if step.topology.world_size == 1:
            return RankFiles(tree, own, sharded).layout(rank=0), notes
        notes += [Note("changed", key, _WHOLE) for key in own.entries if key in sharded]
        return torch_layout(tree, {tensor: key for key, tensor in own.tensors().items()}), notes


def _without_recut(entry: Entry) -> Entry:
    return entry.source if isinstance(entry, Recut) else entry
