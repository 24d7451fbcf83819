"""`reshard --link`: chooses the files of the source that the result takes over as they are.

Stock DCP reads a chunk whole. So a chunk is kept only if it is a row band of a new shard, as a written one would be.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ckpt.checkpoint.files import StoredFiles
from ckpt.commit.destination import Destination
from ckpt.core.box_index import BoxIndex
from ckpt.core.boxes import Box, Shard
from ckpt.core.notes import Note
from ckpt.core.reading.blobs import Blob, Extent
from ckpt.core.tensors.catalog import Catalog, Entry
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.tensors.stored import Chunk, StoredTensor
from ckpt.core.text import format_size
from ckpt.engine.ranks.team import Team
from ckpt.formats.dcp.format import DCP
from ckpt.formats.dcp.items import CompressedItem
from ckpt.formats.dcp.reader import writer_of
from ckpt.formats.names import has_save_id
from ckpt.formats.reuse import Reuse, ReusedFile, ReusedItem
from ckpt.formats.source import Source
from converters.formats import OutputTarget

_MAX_UNUSED = 0.25  # of a reused file. Nobody reads those bytes, but each copy of the result carries them.

_NOT_OURS = "another program wrote the source, and may write its files again in place"
_NOT_DCP = "only DCP files can be reused, and the source or the result has another layout"
_DELTA = "the source is a delta, and the result is whole"
_ELSEWHERE = "the source and the result are not on one file system, or in one store"
_RECUT = "their shards or values are not those of the source"
_AMONG_RECUT = "more than a quarter of their file is in shards that change"
_AMONG_DROPPED = "their file also holds values that are no part of the result"
_TOO_OPEN = "the result must be more private than their file, whose mode a link would share"
_REFUSED = "the file system or the store has refused to link or clone their file"


class Linking(NamedTuple):
    """What is reused, and the bytes of tensors that are not, by the reason."""

    reuse: Reuse
    copied: Mapping[str, int]

    def notes(self, uncloned_bytes: int) -> list[Note]:
        """Returns a note for each reason. `uncloned_bytes` were meant to be reused, and had to be copied."""
        copied = {**self.copied, _REFUSED: uncloned_bytes}
        return [Note("copied", "", f"{format_size(size)}, because {why}") for why, size in copied.items() if size]


class _NewShard(NamedTuple):
    """A shard of the result, with the stored chunks that make it up. It has none if it must be written."""

    shard: Shard
    chunks: Sequence[Chunk]


class _Kept(NamedTuple):
    """A stored item that the result could use: a chunk, or with no box a plain value."""

    entry: Entry
    box: Box | None
    extent: Extent
    tensor_bytes: int


def plan_links(
    files: StoredFiles, catalog: Catalog, target: OutputTarget, destination: Destination, team: Team
) -> Linking:
    """Returns the same answer on every worker, and in every attempt. It reads no data.

    Args:
        files: those of the source.
        catalog: the result, in its new shards.
    """
    source = files.source
    total = sum(tensor.nbytes for tensor in catalog.tensors().values())
    obstacle = _obstacle(source, target)
    if obstacle:
        return Linking(Reuse(), {obstacle: total})

    unchanged = {key for key, entry in source.catalog.entries.items() if _is_same(entry, catalog.entries.get(key))}
    tensors = {
        catalog.tensor(key): _new_shards(stored, catalog.tensor(key))
        for key, stored in source.keyed_tensors()
        if key in unchanged
    }
    ranks = _new_ranks(tensors)
    tensors = {tensor: shards for tensor, shards in tensors.items() if _stay_apart(shards, ranks)}
    kept = _kept_by_file(source, tensors, unchanged)
    harmless = _bytes_by_file(source, unchanged)
    refusals = team.run_on_rank0(lambda: _refusals(files, destination))

    items: dict[Entry, list[ReusedItem]] = defaultdict(list)
    copied = Counter({_RECUT: total})
    for name in source.data_files:
        file = source.folder / name
        size = files.listing[name].size
        tensor_bytes = sum(item.tensor_bytes for item in kept[file])
        copied[_RECUT] -= tensor_bytes
        if name in refusals:
            copied[refusals[name]] += tensor_bytes
        elif harmless[file] != size:
            copied[_AMONG_DROPPED] += tensor_bytes
        elif sum(item.extent.stop - item.extent.start for item in kept[file]) < (1 - _MAX_UNUSED) * size:
            copied[_AMONG_RECUT] += tensor_bytes
        else:
            assert source.manifest
            rank = ranks.get(writer_of(file.name) or 0, 0)
            reused = ReusedFile(file, source.manifest.files[name], rank, tensor_bytes)
            for item in kept[file]:
                items[item.entry].append(ReusedItem(reused, item.box, item.extent))
    rest = {tensor: _rest(shards, items[tensor], ranks) for tensor, shards in tensors.items() if tensor in items}
    return Linking(Reuse(dict(items), rest), copied)


def _obstacle(source: Source, target: OutputTarget) -> str | None:
    """Says why no file at all can be reused."""
    if source.format != DCP.name or target.trainer_step:
        return _NOT_DCP
    if source.manifest is None:
        return _NOT_OURS
    if source.parents:
        return _DELTA
    if source.folder.store is not target.location.store:
        return _ELSEWHERE
    return None


def _refusals(files: StoredFiles, destination: Destination) -> dict[str, str]:
    """Returns the data files that cannot be shared safely whatever they hold, each with the reason."""
    source = files.source
    assert source.manifest
    refusals = {}
    for name in source.data_files:
        file = source.folder / name
        record = source.manifest.files.get(name)
        if not has_save_id(file.resolved().path) or record is None or record.size != files.listing[name].size:
            refusals[name] = _NOT_OURS
        elif not file.store.can_clone(file.path, destination.folder.path):
            refusals[name] = _ELSEWHERE
        elif not destination.is_private_enough(file):
            refusals[name] = _TOO_OPEN
    return refusals


def _is_same(old: Entry, new: Entry | None) -> bool:
    """Whether the result has all the values of a stored entry, in whichever shards."""
    if isinstance(old, StoredTensor) and isinstance(new, LazyTensor):
        return new.shape == old.shape and all(new.stored_as(chunk.box) is chunk for chunk in old.chunks)
    return new is old


def _new_shards(stored: StoredTensor, tensor: LazyTensor) -> list[_NewShard]:
    stored.check_coverage()
    index = BoxIndex([chunk.box for chunk in stored.chunks])
    shards = []
    for shard in tensor.shards:
        near = [stored.chunks[number] for number in index.near(shard.box)] if shard.box.numel else []
        chunks = [chunk for chunk in near if chunk.box.intersect(shard.box)]
        # The chunks of several ranks were several shards, which a copy would store in fewer pieces.
        is_one_shard = len({chunk.rank for chunk in chunks}) == 1
        is_kept = is_one_shard and all(_is_band(chunk, shard.box) for chunk in chunks)
        shards.append(_NewShard(shard, chunks if is_kept else []))
    return shards


def _is_band(chunk: Chunk, shard: Box) -> bool:
    is_inside = chunk.box.intersect(shard) == chunk.box
    return is_inside and chunk.box.sizes[1:] == shard.sizes[1:] and not isinstance(chunk, CompressedItem)


def _new_ranks(tensors: Mapping[LazyTensor, Sequence[_NewShard]]) -> dict[int, int]:
    """Returns the rank that takes over each old rank's files: the one that is to hold most of their bytes."""
    votes: dict[int, Counter[int]] = defaultdict(Counter)
    for tensor, shards in tensors.items():
        for shard, chunks in shards:
            if chunks:
                # The rank of what is stored whole says little, so it only settles a tie.
                weight = shard.box.numel * tensor.dtype.itemsize if len(shards) > 1 else 0
                votes[chunks[0].rank][shard.rank] += weight
    return {old: counts.most_common(1)[0][0] for old, counts in votes.items()}


def _rank_of(new: _NewShard, ranks: Mapping[int, int]) -> int:
    return ranks[new.chunks[0].rank] if new.chunks else new.shard.rank


def _stay_apart(shards: Sequence[_NewShard], ranks: Mapping[int, int]) -> bool:
    """Readers take consecutive bands in the files of one rank for one shard. Whether they still see these shards."""
    filled = [new for new in shards if new.shard.box.numel]
    filled.sort(key=lambda new: (new.shard.box.offsets[1:], new.shard.box.offsets))
    for upper, lower in itertools.pairwise(filled):
        are_stacked = upper.shard.box.offsets[1:] == lower.shard.box.offsets[1:]
        if are_stacked and upper.shard.rank != lower.shard.rank and _rank_of(upper, ranks) == _rank_of(lower, ranks):
            return False
    return True


def _kept_by_file(
    source: Source, tensors: Mapping[LazyTensor, Sequence[_NewShard]], unchanged: set[str]
) -> dict[Blob, list[_Kept]]:
    kept: dict[Blob, list[_Kept]] = defaultdict(list)
    for tensor, shards in tensors.items():
        for chunk in _chunks_in(shards):
            nbytes = chunk.box.numel * tensor.dtype.itemsize
            kept[chunk.extent.blob].append(_Kept(tensor, chunk.box, chunk.extent, nbytes))
    for key, value in source.pickled_values():
        if key in unchanged:
            kept[value.stored.blob].append(_Kept(value, None, value.stored, 0))
    return kept


def _chunks_in(shards: Sequence[_NewShard]) -> Iterator[Chunk]:
    for new in shards:
        yield from new.chunks


def _bytes_by_file(source: Source, keys: set[str]) -> Counter[Blob]:
    """Returns how much of each file these keys take."""
    sizes: Counter[Blob] = Counter()
    for key, extent in source.extents():
        if key in keys:
            sizes[extent.blob] += extent.stop - extent.start
    return sizes


def _rest(shards: Sequence[_NewShard], reused: Sequence[ReusedItem], ranks: Mapping[int, int]) -> list[Shard]:
    """Returns what is left to write of a tensor. DCP finds a chunk by its offsets, so no empty one may share them."""
    taken = {item.box.offsets for item in reused if item.box is not None}
    rest = []
    for new in shards:
        boxes = [chunk.box for chunk in new.chunks] or [new.shard.box]
        rest += [Shard(box, _rank_of(new, ranks)) for box in boxes if box.offsets not in taken]
    return rest
