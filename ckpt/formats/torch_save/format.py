"""`torch.save` as an entry of the registry."""

from collections.abc import Mapping, Sequence

from ckpt.core.background import overlapped
from ckpt.core.errors import DamagedError, NotACheckpointError
from ckpt.core.tensors.catalog import Globals
from ckpt.core.tensors.file_layout import FileLayout
from ckpt.formats.base import Format
from ckpt.formats.codecs.objects import torch_layout
from ckpt.formats.file_output import file_output
from ckpt.formats.manifest import READABLE_COPY, Manifest, fits_json
from ckpt.formats.output import Footprint, Output, OutputRequest
from ckpt.formats.restructure import is_bare_value
from ckpt.formats.source import Source
from ckpt.formats.torch_save.file import TorchFile, is_torch
from ckpt.formats.torch_save.rank_files import read_torch_files, siblings
from ckpt.formats.torch_save.writer import torch_tree
from ckpt.storage.location import Location
from ckpt.storage.store import Info


class TorchSaveFormat(Format):
    name = "torch"

    def recognizes(self, head: bytes, name: str) -> bool:
        return is_torch(head)

    def read(self, location: Location, allow: Globals) -> Source:
        """Reads a file. That of one rank stands for those of all."""
        file = TorchFile(location, location.size(), allow)
        if not file.is_sharded:
            return read_torch_files(location.parent, [file])
        listing = location.parent.children()
        return self.read_ranks(location.parent, listing, siblings(file, listing), allow)

    def read_alone(self, file: Location, size: int, allow: Globals) -> Source:
        return read_torch_files(file.parent, [TorchFile(file, size, allow)])

    def read_ranks(self, folder: Location, listing: Mapping[str, Info], names: Sequence[str], allow: Globals) -> Source:
        files = overlapped(lambda name: TorchFile(folder / name, listing[name].size, allow), names, folder.requests)
        return read_torch_files(folder, files)

    def is_other_zip(self, file: Location, size: int) -> bool:
        """Returns whether a file that starts as torch's do is some other archive, such as a `.npz`."""
        try:
            TorchFile(file, size, {})
        except NotACheckpointError:
            return True
        except DamagedError:
            pass  # which is reported if this file turns out to be the checkpoint
        return False

    def is_rank_file(self, file: Location, size: int, allow: Globals) -> bool:
        return TorchFile(file, size, allow).is_sharded

    def output(self, request: OutputRequest) -> Output:
        catalog = request.catalog
        tree, notes = torch_tree(catalog, request.origin, request.allow)
        request.provenance.notes += notes
        keys = {tensor: key for key, tensor in catalog.tensors().items()}

        def lay_out(save_id: str) -> FileLayout:
            return torch_layout(tree, keys, {READABLE_COPY: file_manifest(request, save_id).to_json()})

        return file_output(Footprint(request.location, self), lay_out)


def file_manifest(request: OutputRequest, save_id: str) -> Manifest:
    """Returns the manifest that goes into the zip."""
    manifest = request.provenance.manifest(request.catalog, save_id)
    value_keys = list(request.catalog.values())
    if fits_json(value_keys) and not is_bare_value(request.catalog, request.origin):
        manifest.value_keys = value_keys
    return manifest


TORCH_SAVE = TorchSaveFormat()
