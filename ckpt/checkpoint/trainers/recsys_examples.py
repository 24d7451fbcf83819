"""A step of NVIDIA's recsys-examples: `torch_module/model.R.pth` for each rank R, and a dump of dynamic tables.

A rank loads only the file with its own number. The dump is among the step's side files.
"""

import re
from collections.abc import Collection
from dataclasses import replace

from ckpt.checkpoint.folder import FolderListing
from ckpt.checkpoint.trainers.base import TrainerStep
from ckpt.core.errors import CheckpointError, IncompleteError, UsageError, some
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Catalog, Globals, key_of
from ckpt.core.tensors.file_layout import FileLayout
from ckpt.core.tensors.records import copied_key, original_path, rank_copy_key
from ckpt.formats.manifest import READABLE_COPY
from ckpt.formats.output import Footprint, Output, OutputRequest
from ckpt.formats.side_files import LaidOut, NoFiles, WithSideFiles
from ckpt.formats.source import Source
from ckpt.formats.torch_save.format import TORCH_SAVE, file_manifest
from ckpt.formats.torch_save.rank_writer import RankFiles
from ckpt.formats.torch_save.writer import torch_tree
from ckpt.tables.classify import sharded_weights_without_state
from ckpt.tables.table import TableCatalog
from ckpt.transforms.recut import sharded_keys

_RANK_FOLDER = "torch_module"
_DUMP_FOLDER = "dynamicemb_module"
_RANK_FILE = re.compile(rf"{_RANK_FOLDER}/model\.[0-9]+\.pth")
_TOP_LEVEL_NAMES = ("model_state_dict", "optimizer_state_dict")


def rank_files(names: Collection[str]) -> list[str]:
    """Returns the ranks' files among paths that start from a step."""
    return [name for name in names if _RANK_FILE.fullmatch(name)]


def is_step(listing: FolderListing) -> bool:
    """The dump is written first, so a step that holds nothing else is one that was not finished."""
    if not {_RANK_FOLDER, _DUMP_FOLDER} & listing.subfolders.keys() or listing.dcp_subfolders():
        return False
    if rank_files(listing.all_files()):
        return True
    return not listing.files and not listing.subfolders.get(_RANK_FOLDER)


def read_step(listing: FolderListing, allow: Globals) -> Source:
    folder = listing.location
    names = [name.partition("/")[2] for name in rank_files(listing.all_files())]
    if not names:
        raise IncompleteError(
            f"{folder} is incomplete: it has no {_RANK_FOLDER}/model.0.pth. Restore it, or use an earlier step."
        )
    ranks = TORCH_SAVE.read_ranks(folder / _RANK_FOLDER, listing.subfolders[_RANK_FOLDER], sorted(names), allow)
    sizes = {f"{_RANK_FOLDER}/{name}": size for name, size in ranks.data_files.items()}
    step = RecsysExamplesStep(frozenset(ranks.catalog.tensors().keys() - ranks.sharded_keys))
    notes = [*ranks.notes, *_missing_state_notes(ranks)]
    return replace(ranks, folder=folder, markers=list(sizes), data_files=sizes, notes=notes, trainer_step=step)


def _missing_state_notes(ranks: Source) -> list[Note]:
    message = "recsys-examples saves only its dense optimizer, so this table's optimizer state is in no file"
    keys = sharded_weights_without_state(ranks.catalog, ranks.sharded_keys)
    # A dynamic table has a placeholder of one column here, and its state in the dump.
    return [Note("skipped", key, message) for key in keys if ranks.catalog.tensor(key).shape[1] > 1]


class RecsysExamplesStep(TrainerStep):
    trainer = "recsys-examples"
    format = TORCH_SAVE.name

    def __init__(self, whole_keys: frozenset[str]) -> None:
        self.whole_keys = whole_keys

    def misfit(self, catalog: Catalog) -> str | None:
        for key, path in catalog.paths.items():
            if original_path(path)[0] not in _TOP_LEVEL_NAMES:
                return f"{key!r} is in neither {' nor '.join(_TOP_LEVEL_NAMES)}"
        return None

    def output(self, request: OutputRequest) -> Output:
        catalog = request.catalog
        world_size = catalog.topology.world_size
        if any(table.topology.replicas > 1 for table in catalog.tables.values()):
            raise UsageError(
                f"{request.origin.folder} is a step of {self.trainer}, whose files for each rank have no place for "
                "2D sharding. Leave out --sharding-group-size, or first make it DCP with `ckpt convert --to dcp`."
            )
        self._refuse_misplaced_copies(catalog, request.origin)
        is_alike = all(len(record.groups) == 1 for record in catalog.ranks.values())
        catalogs = [catalog] if is_alike else [_as_on_rank(catalog, rank) for rank in range(world_size)]
        files = []
        for own in catalogs:
            tree, notes = torch_tree(own, request.origin, request.allow)
            request.provenance.notes += [note for note in notes if note not in request.provenance.notes]
            files.append(RankFiles(tree, own, sharded_keys(own)))
        names = [f"{_RANK_FOLDER}/model.{rank}.pth" for rank in range(world_size)]

        def lay_out(save_id: str) -> list[FileLayout]:
            extra = {READABLE_COPY: file_manifest(replace(request, catalog=catalogs[0]), save_id).to_json()}
            return [files[0 if is_alike else rank].layout(rank, extra) for rank in range(world_size)]

        return WithSideFiles(NoFiles(Footprint(request.location, TORCH_SAVE, markers=names)), [LaidOut(names, lay_out)])

    def _refuse_misplaced_copies(self, catalog: TableCatalog, origin: Source) -> None:
        """Values that differ between ranks have a place only on the ranks that saved them, and in their own shape."""
        sharded = set(sharded_keys(catalog))
        keys = []
        for key, record in catalog.ranks.items():
            if len(record.groups) > 1 and (record.world_size != catalog.topology.world_size or key in sharded):
                keys.append(key)
        if keys:
            raise CheckpointError(
                f"The {origin.world_size} ranks of {origin.folder} hold different values of {some(keys)}, as under "
                "tensor parallelism, and nothing says how to cut them anew. Keep the world size and their sharding, "
                "or leave them out with `ckpt convert --exclude`."
            )
        parents = {key_of(path[:-1]) for path in catalog.paths.values()}
        uneven = sorted(origin.uneven_keys & parents)
        if uneven:
            raise CheckpointError(
                f"The ranks of {origin.folder} hold {some(uneven)} in different shapes, which cannot be written as a "
                f"step of {self.trainer}. `ckpt convert --to dcp` keeps each rank's."
            )


def _as_on_rank(catalog: TableCatalog, rank: int) -> TableCatalog:
    """Returns the catalog with one rank's own value under each key, and without those of the others."""
    entries = {key: entry for key, entry in catalog.entries.items() if copied_key(key) is None}
    for key, record in catalog.ranks.items():
        for group in record.groups[1:]:
            if rank in group:
                entries[key] = catalog.entries[rank_copy_key(key, group)]
    return replace(catalog, entries=entries, paths={key: catalog.paths[key] for key in entries}, ranks={})
