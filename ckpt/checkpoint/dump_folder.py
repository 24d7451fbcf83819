"""A folder that holds the dumps of dynamic tables and no checkpoint, as one that warm-starts a job does."""

from ckpt.checkpoint.folder import FolderListing
from ckpt.checkpoint.registry import looks_like_checkpoint
from ckpt.checkpoint.undo_log import UNDO_LOG
from ckpt.core.errors import StorageError
from ckpt.core.tensors.catalog import Catalog, Globals
from ckpt.core.topology import MAX_WORLD_SIZE
from ckpt.formats.base import Format
from ckpt.formats.output import Footprint, Output, OutputRequest
from ckpt.formats.side_files import NoFiles
from ckpt.formats.source import Source
from ckpt.storage.location import Location
from ckpt.tables.dumps import DUMP_FOLDERS, Dump, find_dumps

# TorchEasyRec and NVIDIA's examples keep the vectors of dynamic tables in a folder beside the model's.
_MODEL_FOLDERS = ("model", "torch_module")


class DumpFolderFormat(Format):
    """It has no keys and no files of its own: the dumps are side files, as they are in a step.

    It is not in the registry, so nothing prunes such a folder, or resumes from it, as if it were a checkpoint.
    """

    name = "dynamicemb"

    def is_at(self, location: Location) -> bool:
        """Whether it is the folder of one module's dumps, of all modules', or of a step with nothing else."""
        info = location.info()
        if info is None or not info.is_folder:
            return False
        listing = FolderListing(location)
        if UNDO_LOG in listing.files:
            return False
        has_checkpoint = any(map(looks_like_checkpoint, (listing.files, *listing.subfolders.values())))
        return not has_checkpoint and bool(_dumps_in(listing))

    def read(self, location: Location, allow: Globals) -> Source:
        world_sizes = [file.world_size for dump in _dumps_in(FolderListing(location)) for file in dump.array_files()]
        world_size = min(max([1, *world_sizes]), MAX_WORLD_SIZE)
        return Source(self.name, location, Catalog.of([]), markers=[], data_files={}, world_size=world_size)

    def output(self, request: OutputRequest) -> Output:
        # The library reads a table's meta record before its arrays, so these can stand for the markers.
        markers = [dump.meta_file for dump in request.catalog.dumps()]
        return NoFiles(Footprint(request.location, self, markers))


def _dumps_in(listing: FolderListing) -> list[Dump]:
    """It looks no deeper than a step has them, since a folder of steps is no dump."""
    paths = list(listing.all_files())
    for name in listing.subfolders.keys() & DUMP_FOLDERS:
        paths += [f"{name}/{path}" for path in FolderListing(listing.location / name).all_files()]
    return find_dumps(paths)


DUMP_FOLDER = DumpFolderFormat()


def neighbouring_dump_files(folder: Location) -> dict[str, int]:
    """Returns the files of dynamic tables beside a checkpoint, with their sizes, if it is a step's model folder."""
    if folder.name not in _MODEL_FOLDERS:
        return {}
    try:
        listings = {name: (folder.parent / name).walk() for name in DUMP_FOLDERS}
    except StorageError:
        return {}  # the right to read a checkpoint need not reach beyond it, and placeholders still show
    return {f"../{name}/{file}": info.size for name, files in listings.items() for file, info in files.items()}
