"""Reads `torch.save` files as one checkpoint: a single file, or one for each rank."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ckpt.core.errors import IncompleteError, NotACheckpointError, check_limit, parsing, some
from ckpt.core.tensors.catalog import key_of
from ckpt.core.topology import MAX_WORLD_SIZE
from ckpt.formats.codecs.unsupported import unsupported_notes
from ckpt.formats.merging import Merger
from ckpt.formats.source import Source
from ckpt.formats.torch_save.file import TorchFile
from ckpt.formats.torch_save.flatten import Leaves
from ckpt.formats.torch_save.sharded_standins import LocalShards
from ckpt.storage.location import Location

_NUMBER = re.compile(r"([0-9]+)")
_RANK_WORD = re.compile(r"(?i)(rank|shard)[-_.]?$")

NameParts = list[str]  # a file name, split into text and numbers by turns


class _Recorded(NamedTuple):
    """What the sharded tensors in a file say about the job: the rank if they know it, and the least world size."""

    rank: int | None
    world_size: int


def name_pattern(name: str) -> str:
    """Returns what the names of files that differ only in their numbers have in common."""
    return _NUMBER.sub("0", name)


def siblings(file: TorchFile, names: Collection[str]) -> list[str]:
    """Returns the files of all ranks: those whose names differ from this file's only in the rank's number."""
    leaves, _ = file.decode()
    own = _NUMBER.split(file.file.name)
    position = _rank_position([own], _recorded(leaves).rank)
    return [name for name in names if _without(_NUMBER.split(name), position) == _without(own, position)]


def read_torch_files(folder: Location, files: Sequence[TorchFile]) -> Source:
    """Returns one file, or the files of all ranks, as a checkpoint."""
    leaves = {}
    structures = {}
    for file in files:
        leaves[file], structures[file] = file.decode()
    if files[0].is_sharded or len(files) > 1:
        variant = "one file for each rank"
        with parsing(folder):
            in_rank_order = _in_rank_order(folder, {file: _recorded(leaves[file]) for file in files})
    else:
        variant = ""
        in_rank_order = [files[0]]
    merger = Merger(folder if len(files) > 1 else files[0].file)
    for rank, file in enumerate(in_rank_order):
        file.add_to(merger, leaves[file], rank)
    catalog = merger.catalog()
    sizes = {file.file.name: file.size for file in in_rank_order}
    return Source(
        "torch",
        folder,
        catalog,
        variant=variant,
        markers=list(sizes),
        data_files=sizes,
        world_size=len(in_rank_order),
        manifest=files[0].manifest,
        value_replicas=merger.replicas,
        notes=[*merger.notes, *unsupported_notes(catalog)],
        uneven_keys=frozenset(merger.uneven_keys),
        structure=structures[in_rank_order[0]],
        sharded_keys=frozenset(key_of(path) for path, leaf in leaves[files[0]] if isinstance(leaf, LocalShards)),
    )


def _recorded(leaves: Leaves) -> _Recorded:
    sharded = [leaf for _, leaf in leaves if isinstance(leaf, LocalShards)]
    ranks = [tensor.rank for tensor in sharded if tensor.rank is not None]
    world_size = max((tensor.world_size for tensor in sharded), default=1)
    return _Recorded(ranks[0] if ranks else None, world_size)


def _without(name: NameParts, position: int) -> NameParts:
    return name[:position] + name[position + 1 :]


def _rank_position(names: list[NameParts], rank: int | None) -> int:
    """Returns which part of the names is the rank's number, or a position past their end if they have no number."""
    first = names[0]
    numbers = list(range(1, len(first), 2))
    varying = [position for position in numbers if len({name[position] for name in names}) > 1]
    called_rank = [position for position in numbers if _RANK_WORD.search(first[position - 1])]
    equal_to_rank = [position for position in numbers if int(first[position]) == rank]
    for candidates in (varying, called_rank, equal_to_rank, numbers):
        if candidates:
            return candidates[-1]
    return len(first)


def _in_rank_order(folder: Location, recorded: Mapping[TorchFile, _Recorded]) -> list[TorchFile]:
    """Returns the file of each rank, and refuses a set that lacks one or mixes saves."""
    names = {file: _NUMBER.split(file.file.name) for file in recorded}
    first = next(iter(recorded))
    position = _rank_position(list(names.values()), recorded[first].rank)
    numbers = {file: int(name[position]) if position < len(name) else 0 for file, name in names.items()}
    files: dict[int, TorchFile] = {}
    for file, (rank, _) in recorded.items():
        other = files.setdefault(numbers[file] if rank is None else rank, file)
        if other is not file:
            raise _several_saves(folder, other, file)
        if _without(names[file], position) != _without(names[first], position):
            raise _several_saves(folder, first, file)
        if _save_id(file) != _save_id(first):
            raise IncompleteError(
                f"{folder} is incomplete: {first.file.name} and {file.file.name} come from different saves. "
                "Restore the files of one save, or use another checkpoint."
            )
    world_size = max(max(files) + 1, *(own.world_size for own in recorded.values()))
    check_limit(folder, "ranks", world_size, MAX_WORLD_SIZE)
    lowest = files[min(files)]
    number_of_rank0 = numbers[lowest] - min(files)
    missing = [
        f"{_with_number(names[lowest], position, number_of_rank0 + rank)} (rank {rank})"
        for rank in range(world_size)
        if rank not in files
    ]
    if missing:
        raise IncompleteError(
            f"{folder} is incomplete: of {world_size} ranks' files it lacks {some(missing)}. Restore what is missing."
        )
    return [files[rank] for rank in range(world_size)]


def _save_id(file: TorchFile) -> str | None:
    return file.manifest.save_id if file.manifest else None


def _several_saves(folder: Location, one: TorchFile, other: TorchFile) -> NotACheckpointError:
    return NotACheckpointError(
        f"{folder} holds several checkpoints: {one.file.name} and {other.file.name} come from different "
        f"saves. Name one file of the one that you mean, such as {other.file}."
    )


def _with_number(name: NameParts, position: int, number: int) -> str:
    """Returns the name that the file with another number would have."""
    if position >= len(name):
        return "a file"
    width = len(name[position]) if name[position].startswith("0") else 0
    return "".join([*name[:position], str(number).zfill(width), *name[position + 1 :]])
