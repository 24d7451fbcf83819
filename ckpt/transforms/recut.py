"""Gives tensors new shards. No value changes: the engine reads whatever box a shard asks for."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from ckpt.core.arrays import Array
from ckpt.core.boxes import Box, Shape, Shard, boundaries, even_split
from ckpt.core.tensors.lazy import DerivedTensor, LazyTensor, StoredPart
from ckpt.tables.kinds.managed_collision import id_map_of
from ckpt.tables.kinds.pruned import Pruned
from ckpt.tables.sharding import DATA_PARALLEL
from ckpt.tables.table import Form, Table, TableCatalog

Cut = Callable[[], Iterator[Shard]]


class Recut(DerivedTensor):
    """A tensor in other shards. They are made on demand: a dry run for thousands of ranks never needs them."""

    def __init__(self, source: LazyTensor, cut: Cut) -> None:
        super().__init__(source)
        self.is_direct = source.is_direct
        self._cut = cut

    @property
    def shards(self) -> Sequence[Shard]:
        return list(self._cut())

    def view(self, box: Box) -> Array | None:
        return self.source.view(box)

    def stored_as(self, box: Box) -> StoredPart | None:
        return self.source.stored_as(box)


def recut(catalog: TableCatalog, only: Collection[str] | None = None) -> TableCatalog:
    """Cuts tables by their plans and FSDP tensors over the world, and deals out what is stored whole.

    Args:
        catalog: The tables with their new shardings.
        only: The keys of the weights whose tables are to be cut, if all else is to keep its shards.
    """
    world_size = catalog.topology.world_size
    cuts = _cuts(catalog)
    if only is None:
        keys = list(catalog.tensors())
    else:
        keys = [key for weight in only for key in catalog.keys_of(catalog.tables[weight])]
    entries = dict(catalog.entries)
    loads = [(0, rank) for rank in range(world_size)]  # a heap, with the emptiest rank first
    for key in keys:
        tensor = catalog.tensor(key)
        if key not in cuts:
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + tensor.nbytes, rank))
            cuts[key] = functools.partial(iter, [Shard(Box.whole(tensor.shape), rank)])
        entries[key] = Recut(tensor, cuts[key])
    return replace(catalog, entries=entries)


def sharded_keys(catalog: TableCatalog) -> set[str]:
    """Returns the keys that are sharded tensors in a job, even if they have only one shard."""
    return set(_cuts(catalog))


def _cuts(catalog: TableCatalog) -> dict[str, Cut]:
    cuts: dict[str, Cut] = {}
    for turn, table in enumerate(catalog.tables.values()):
        if table.sharding.sharding_type != DATA_PARALLEL:
            cuts.update(_table_cuts(catalog, table, turn))
    for key, dim in catalog.sharded_dense.items():
        cuts[key] = functools.partial(_even_shards, catalog.tensor(key).shape, dim, catalog.topology.world_size)
    return cuts


def _table_cuts(catalog: TableCatalog, table: Table, turn: int) -> dict[str, Cut]:
    """Returns the cut of each of the table's tensors that TorchRec shards with it."""
    sharded_forms = [Form.ELEMENT_WISE]
    if table.has_known_blocks:  # otherwise the table's shards do not show the blocks that these forms have
        sharded_forms += [Form.ROW_WISE, Form.PER_SHARD]
    cuts: dict[str, Cut] = {table.key: functools.partial(_table_shards, table, Form.ELEMENT_WISE, turn)}
    for state in table.states:
        if state.form in sharded_forms:
            cuts[state.key] = functools.partial(_table_shards, table, state.form, turn)
    id_map = id_map_of(table)
    if id_map:
        for key in id_map.per_slot.values():
            cuts[key] = functools.partial(_buffer_shards, table, catalog.tensor(key).shape, table.heights, turn)
    elif isinstance(table.kind, Pruned) and len(table.heights) > 1:
        for key in table.kind.buffers.values():  # these have a slot for each id, and not for each row
            shape = catalog.tensor(key).shape
            cuts[key] = functools.partial(_buffer_shards, table, shape, even_split(shape[0], len(table.heights)), turn)
    return cuts


def _table_shards(table: Table, form: Form, turn: int) -> Iterator[Shard]:
    """Yields the shards of a weight or of its state. In 2D each is stored once, and the replicas take turns."""
    sharding = table.sharding
    topology = table.topology
    block_at = {column: block for block, column in enumerate(boundaries(sharding.widths))}
    for index, (box, rank) in enumerate(zip(sharding.boxes(topology), sharding.shard_ranks(topology))):
        if form is Form.ROW_WISE:
            box = Box((block_at[box.offsets[1]] * table.rows + box.offsets[0],), box.sizes[:1])
        elif form is Form.PER_SHARD:
            box = Box((index,), (1,))
        yield Shard(box, topology.global_rank(rank, (turn + index) % topology.replicas))


def _buffer_shards(table: Table, shape: Shape, heights: Shape, turn: int) -> Iterator[Shard]:
    """Yields parts of these heights, on the ranks of the table's row shards."""
    for start, height, shard in zip(boundaries(heights), heights, _table_shards(table, Form.ELEMENT_WISE, turn)):
        yield Shard(Box.whole(shape).along(0, start, start + height), shard.rank)


def _even_shards(shape: Shape, dim: int, world_size: int) -> Iterator[Shard]:
    edges = boundaries(even_split(shape[dim], world_size))
    for rank in range(world_size):
        yield Shard(Box.whole(shape).along(dim, edges[rank], edges[rank + 1]), rank)
