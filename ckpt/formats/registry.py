"""Works out what lies at a path. Files are told apart by their content."""

import re
from collections.abc import Mapping

from ckpt.core.background import overlapped
from ckpt.core.catalog import Globals
from ckpt.core.errors import (
    CheckpointError,
    IncompleteError,
    MissingFileError,
    NotACheckpointError,
    StorageError,
    some,
    suggestion,
)
from ckpt.core.reader import Reader
from ckpt.formats.dcp.parts import join_parts
from ckpt.formats.dcp.reader import is_dcp, read_dcp
from ckpt.formats.manifest import READABLE_COPY
from ckpt.formats.names import is_leftover
from ckpt.formats.safetensors import reader as safetensors
from ckpt.formats.safetensors.header import Header
from ckpt.formats.safetensors.index import INDEX, SHARD_FILE, is_index, read_index
from ckpt.formats.source import Source
from ckpt.formats.torch_save import rank_files
from ckpt.formats.torch_save.file import TorchFile, is_torch
from ckpt.formats.torchsnapshot.reader import SNAPSHOT_METADATA, read_snapshot
from ckpt.storage.location import Location
from ckpt.storage.store import Info

_FORMATS = "DCP, safetensors, torch.save and TorchSnapshot can be read"
_HEAD_BYTES = 256


def existing(location: Location) -> Location:
    _info(location)
    return location


def _info(location: Location) -> Info:
    if (info := location.info()) is None:
        nearby = suggestion(location.name, location.parent.children()) if location.store.is_local else ""
        raise MissingFileError(f"{location} does not exist.{nearby if 'mean' in nearby else ' Check the path.'}")
    return info


def read_source(location: Location, allow: Globals) -> Source:
    info = _info(location)
    if info.is_folder:
        return _read_folder(location, allow)
    if is_dcp([location.name]) or location.name == READABLE_COPY or location.name == SNAPSHOT_METADATA:
        return _read_folder(location.parent, allow)
    head = _head(location, info)
    source = _read_file(location, info, head, allow)
    source.owns_folder = is_index(head)
    return source


def _head(file: Location, info: Info) -> bytes:
    with Reader() as reader:
        return reader.read(file, 0, min(info.size, _HEAD_BYTES))


def _read_file(file: Location, info: Info, head: bytes, allow: Globals, with_other_ranks: bool = True) -> Source:
    """A file of one rank stands for those of all."""
    if safetensors.is_safetensors(head):
        header = safetensors.header_of(file)
        if with_other_ranks and safetensors.is_rank_file(header):
            return safetensors.read_rank_files(file.parent, _rank_headers(file))
        return safetensors.read_safetensors(file, header, info.size)
    if is_torch(head):
        return _read_torch(TorchFile(file, info.size, allow), allow, with_other_ranks)
    if is_index(head) and with_other_ranks:
        return read_index(file, lambda shard: _read_shard(shard, allow))
    if head.startswith(b"version https://git-lfs"):
        raise NotACheckpointError(f"{file} is only a Git LFS pointer. Fetch its content with `git lfs pull`.")
    raise NotACheckpointError(f"{file} is not a checkpoint, or its start is damaged. {_FORMATS}.")


def _rank_headers(file: Location) -> dict[str, Header]:
    pattern = rank_files.name_pattern(file.name)
    names = (name for name in file.parent.children() if rank_files.name_pattern(name) == pattern)
    return {name: safetensors.header_of(file.parent / name) for name in names}


def _read_shard(file: Location, allow: Globals) -> Source:
    if (info := file.info()) is None or info.is_folder:
        raise MissingFileError(f"{file} is missing, although the index lists it. Restore it from another copy.")
    return _read_file(file, info, _head(file, info), allow, with_other_ranks=False)


def _read_torch(first: TorchFile, allow: Globals, with_other_ranks: bool) -> Source:
    folder, files = first.file.parent, [first]
    if first.is_sharded and with_other_ranks:
        children = folder.children()
        files = _torch_files(folder, children, rank_files.siblings(first, children), allow)
    return rank_files.read_torch_files(folder, files)


def _torch_files(folder: Location, infos: Mapping[str, Info], names: list[str], allow: Globals) -> list[TorchFile]:
    return overlapped(lambda name: TorchFile(folder / name, infos[name].size, allow), names, folder.requests)


def _read_folder(folder: Location, allow: Globals) -> Source:
    children = folder.children()
    files = {name: info for name, info in children.items() if not info.is_folder}
    if SNAPSHOT_METADATA in files:
        return read_snapshot(folder)
    if is_dcp([name for name in files if not (INDEX in files and is_leftover(name))]):
        return read_dcp(folder, files, allow)
    listings = {name: (folder / name).children() for name, info in children.items() if info.is_folder}
    if INDEX not in files and (inner := [name for name, listing in listings.items() if is_dcp(listing)]):
        if any(character.isdigit() for name in inner for character in name):
            raise several(folder, inner)
        return join_parts(folder, {name: read_dcp(folder / name, listings[name], allow) for name in inner})
    if INDEX not in files and any(map(is_leftover, files)):
        raise IncompleteError(f"{folder} is incomplete: the job that writes it has not finished. Run it again.")
    if source := _read_loose_files(folder, files, allow):
        return source
    if inner := [name for name, listing in listings.items() if any(map(_looks_like_weights, listing))]:
        raise several(folder, inner)
    held = f"it holds {some(children, 5)}" if children else "it is empty"
    raise NotACheckpointError(f"{folder} is not a checkpoint: {held}. {_FORMATS}.")


def _looks_like_weights(name: str) -> bool:
    return name == SNAPSHOT_METADATA or name.endswith((".safetensors", ".pt", ".pth", ".bin"))


def _read_loose_files(folder: Location, files: Mapping[str, Info], allow: Globals) -> Source | None:
    """Files that belong together win over single ones, which then count as side files."""
    groups: dict[str, list[str]] = {}
    for name in sorted(files, key=lambda name: [part.zfill(20) for part in re.split(r"([0-9]+)", name)]):
        groups.setdefault(rank_files.name_pattern(name), []).append(name)
    heads = {names[0]: _head(folder / names[0], files[names[0]]) for names in groups.values()}
    found = [
        name for name, head in heads.items() if is_index(head) or is_torch(head) or safetensors.is_safetensors(head)
    ]
    preferred = [name for name in (INDEX, *["model.safetensors"] * ("config.json" in files)) if name in files]
    sets = preferred[:1] or [n for n in found if is_index(heads[n]) or safetensors.RANK_FILE.fullmatch(n)]
    if not sets and (
        ranked := _rank_groups(folder, files, [g for g in groups.values() if is_torch(heads[g[0]])], allow)
    ):
        return rank_files.read_torch_files(folder, _torch_files(folder, files, ranked, allow))
    if not sets and any(map(SHARD_FILE.fullmatch, found)):
        raise IncompleteError(f"{folder} is incomplete: it has shards but no {INDEX}. Restore it, or write them again.")
    names = sets or [name for first in found for name in groups[rank_files.name_pattern(first)]]
    if len(names) > 1:
        raise several(folder, names)
    return _read_file(folder / names[0], files[names[0]], heads[names[0]], allow) if names else None


def _rank_groups(folder: Location, files: Mapping[str, Info], groups: list[list[str]], allow: Globals) -> list[str]:
    numbered = [names for names in groups if re.search("[0-9]", names[0])]
    sharded = [names for names in numbered if TorchFile(folder / names[0], files[names[0]].size, allow).is_sharded]
    if len(sharded) > 1:
        raise several(folder, [names[0] for names in sharded])
    return sharded[0] if sharded else []


def several(folder: Location, names: list[str]) -> NotACheckpointError:
    return NotACheckpointError(
        f"{folder} is a folder of checkpoints ({some(names)}). Name one of them, such as {folder / names[-1]}."
    )


def committed(location: Location) -> Source | None:
    """Raises only if the store fails, since then nothing is known."""
    try:
        return read_source(location, {})
    except CheckpointError as error:
        if type(error) is StorageError:
            raise
        return None
