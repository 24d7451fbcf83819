"""safetensors as an entry of the registry. It includes Hugging Face's index, whose shards may be `torch.save` files."""

from collections.abc import Collection

from ckpt.core.errors import DamagedError, MissingFileError
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.base import Format, head_of
from ckpt.formats.manifest import Manifest
from ckpt.formats.output import Output, OutputRequest
from ckpt.formats.safetensors.index import INDEX, SHARD_FILE, is_index, read_index
from ckpt.formats.safetensors.output import safetensors_output
from ckpt.formats.safetensors.reader import (
    header_of,
    is_rank_file,
    is_safetensors,
    read_our_shard,
    read_rank_files,
    read_safetensors,
)
from ckpt.formats.source import Source
from ckpt.formats.torch_save.format import TORCH_SAVE
from ckpt.formats.torch_save.rank_files import name_pattern
from ckpt.storage.location import Location

SINGLE_FILE = "model.safetensors"  # what Hugging Face loads in preference to an index


class SafetensorsFormat(Format):
    name = "safetensors"

    def markers(self, listing: Collection[str]) -> list[str]:
        return [name for name in listing if name == INDEX]

    def owned_files(self, listing: Collection[str]) -> list[str]:
        return [name for name in listing if name in (INDEX, SINGLE_FILE) or SHARD_FILE.fullmatch(name)]

    def recognizes(self, head: bytes, name: str) -> bool:
        return is_safetensors(head) or is_index(head, name)

    def read(self, location: Location, allow: Globals) -> Source:
        """The file of one rank stands for those of all."""
        info = location.info()
        if info is None or info.is_folder:
            return self._read_index(location / INDEX, allow)
        if not is_safetensors(head_of(location, info.size)):
            return self._read_index(location, allow)
        header = header_of(location)
        if not is_rank_file(header):
            return read_safetensors(location, header, info.size)
        folder = location.parent
        names = [name for name in folder.children() if name_pattern(name) == name_pattern(location.name)]
        return read_rank_files(folder, {name: header_of(folder / name) for name in names})

    def _read_index(self, file: Location, allow: Globals) -> Source:
        return read_index(file, lambda name, manifest: _read_shard(file.parent, name, manifest, allow))

    def output(self, request: OutputRequest) -> Output:
        return safetensors_output(self, request)


def _read_shard(folder: Location, name: str, manifest: Manifest | None, allow: Globals) -> Source:
    file = folder / name
    info = file.info()
    if info is None or info.is_folder:
        raise MissingFileError(f"{file} is missing, although the index lists it. Restore it from another copy.")
    head = head_of(file, info.size)
    if is_safetensors(head):
        header = header_of(file)
        if manifest is None or name not in manifest.files:
            return read_safetensors(file, header, info.size)
        return read_our_shard(file, header, info.size, manifest.files[name], manifest.tensor_crcs.get(name, []))
    if TORCH_SAVE.recognizes(head, file.name):
        return TORCH_SAVE.read_alone(file, info.size, allow)
    refuse_lfs_pointer(file, head)
    raise DamagedError(f"{file} is listed in the index, but does not start as a shard does. Restore it.")


def refuse_lfs_pointer(file: Location, head: bytes) -> None:
    """A clone of a model repository has these in place of its weights, until they are fetched."""
    if head.startswith(b"version https://git-lfs"):
        raise MissingFileError(f"{file} is only a Git LFS pointer. Fetch its content with `git lfs pull`.")


SAFETENSORS = SafetensorsFormat()
