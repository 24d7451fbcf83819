"""Reads `torch.save` files as one checkpoint: a single file, or one for each rank."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from ckpt.core.catalog import KeyPath
from ckpt.core.errors import CheckpointError, IncompleteError, parsing, some
from ckpt.core.topology import MAX_WORLD_SIZE
from ckpt.formats.codecs.unpickle import check_limit
from ckpt.formats.merging import Merger
from ckpt.formats.source import Source
from ckpt.formats.torch_save.file import TorchFile
from ckpt.formats.torch_save.sharded_standins import Local
from ckpt.storage.location import Location

_NUMBER = re.compile(r"([0-9]+)")
Leaves = list[tuple[KeyPath, Any]]


def name_pattern(name: str) -> str:
    return _NUMBER.sub("0", name)


def siblings(file: TorchFile, names: Collection[str]) -> list[str]:
    """The files of the other ranks and its own: those whose names differ from its own in the rank's number."""
    own, rank = _NUMBER.split(file.file.name), _recorded(file.leaves())[0]
    place = _rank_place([own], rank)
    return [name for name in names if _without(_NUMBER.split(name), place) == _without(own, place)]


def _without(name: list[str], place: int) -> list[str]:
    return name[:place] + name[place + 1 :]


def read_torch_files(folder: Location, files: Sequence[TorchFile]) -> Source:
    contents = {file: file.leaves() for file in files}
    with parsing(folder):
        ranks, world_size = _ranks(folder, contents) if files[0].is_sharded else ({0: files[0]}, 1)
    merger = Merger(folder if len(files) > 1 else files[0].file)
    for rank, file in sorted(ranks.items()):
        file.add_to(merger, contents[file], rank)
    sizes = {file.file.name: file.size for _, file in sorted(ranks.items())}
    kind = "torch, one file for each rank" if files[0].is_sharded else "torch"
    return Source(
        kind,
        folder,
        merger.catalog(),
        list(sizes),
        sizes,
        world_size,
        files[0].manifest,
        value_replicas=merger.replicas,
        notes=merger.notes,
    )


def _recorded(leaves: Leaves) -> tuple[int | None, int]:
    """The rank, if the file says, and the least world size."""
    sharded = [leaf for _, leaf in leaves if isinstance(leaf, Local)]
    return next((t.rank for t in sharded if t.rank is not None), None), max((t.world_size for t in sharded), default=1)


def _rank_place(names: list[list[str]], rank: int | None) -> int:
    """Which of a name's numbers is the rank. The names are split into text and numbers by turns."""
    places = range(1, len(names[0]), 2)
    varying = [place for place in places if len({name[place] for name in names}) > 1]
    called = [place for place in places if re.search(r"(?i)(rank|shard)[-_.]?$", names[0][place - 1])]
    fitting = [place for place in places if int(names[0][place]) == rank]
    return [len(names[0]), *places, *fitting, *called, *varying][-1]


def _ranks(folder: Location, contents: dict[TorchFile, Leaves]) -> tuple[dict[int, TorchFile], int]:
    recorded = {file: _recorded(leaves) for file, leaves in contents.items()}
    names = {file: _NUMBER.split(file.file.name) for file in contents}
    first = next(iter(contents))
    place = _rank_place(list(names.values()), recorded[first][0])
    numbers = {file: int(name[place]) if place < len(name) else 0 for file, name in names.items()}
    ranks: dict[int, TorchFile] = {}
    for file, (rank, _) in recorded.items():
        other = ranks.setdefault(numbers[file] if rank is None else rank, file)
        if other is not file or _without(names[file], place) != _without(names[first], place):
            clash = first if other is file else other
            raise CheckpointError(
                f"{folder} holds several checkpoints: {clash.file.name} and {file.file.name} come from different "
                f"saves. Name one file of the one that you mean, such as {file.file}."
            )
    world_size = max(max(ranks) + 1, *(size for _, size in recorded.values()))
    check_limit(folder, "ranks", world_size, MAX_WORLD_SIZE)
    if missing := [rank for rank in range(world_size) if rank not in ranks]:
        rank, file = min(ranks.items())
        expected = (f"{_with_number(names[file], place, m + numbers[file] - rank)} (rank {m})" for m in missing)
        raise IncompleteError(
            f"{folder} is incomplete: of {world_size} ranks' files it lacks {some(expected)}. Restore what is missing."
        )
    return ranks, world_size


def _with_number(name: list[str], place: int, number: int) -> str:
    if place >= len(name):
        return "a file"
    width = len(name[place]) if name[place].startswith("0") else 0
    return "".join([*name[:place], str(number).zfill(width), *name[place + 1 :]])
