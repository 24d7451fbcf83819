"""A step of NVIDIA's recsys-examples: `torch_module/model.R.pth` for each rank R, and a dump of dynamic tables.

A rank loads only the file with its own number. The dump is among the step's side files.
"""

import re
from collections.abc import Collection
from dataclasses import replace

from ckpt.checkpoint.folder import FolderListing
from ckpt.checkpoint.trainers.base import TrainerStep
from ckpt.core.errors import IncompleteError, UsageError
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Catalog, Globals
from ckpt.core.tensors.file_layout import FileLayout
from ckpt.formats.manifest import READABLE_COPY
from ckpt.formats.output import Footprint, Output, OutputRequest
from ckpt.formats.side_files import LaidOut, NoFiles, WithSideFiles
from ckpt.formats.source import Source
from ckpt.formats.torch_save.format import TORCH_SAVE, file_manifest
from ckpt.formats.torch_save.rank_writer import RankFiles
from ckpt.formats.torch_save.writer import torch_tree
from ckpt.tables.classify import sharded_weights_without_state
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
            if path[0] not in _TOP_LEVEL_NAMES:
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
        tree, notes = torch_tree(catalog, request.origin, request.allow)
        request.provenance.notes += notes
        files = RankFiles(tree, catalog, sharded_keys(catalog))
        names = [f"{_RANK_FOLDER}/model.{rank}.pth" for rank in range(world_size)]

        def lay_out(save_id: str) -> list[FileLayout]:
            extra = {READABLE_COPY: file_manifest(request, save_id).to_json()}
            return [files.layout(rank, extra) for rank in range(world_size)]

        return WithSideFiles(NoFiles(Footprint(request.location, TORCH_SAVE, markers=names)), [LaidOut(names, lay_out)])
