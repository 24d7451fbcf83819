"""Gives tensors new shards. No value changes: the engine reads whatever box a shard asks for."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Callable, Collection, Iterator, Sequence

from ckpt.core.arrays import Array
from ckpt.core.boxes import Box, Shape, Shard, boundaries, even_split
from ckpt.core.tensors import DerivedTensor, LazyTensor
from ckpt.tables.sharding import DATA_PARALLEL
from ckpt.tables.table import Form, Table, TableCatalog


class Recut(DerivedTensor):
    """The shards are made on demand: a dry run for thousands of ranks never needs them."""

    def __init__(self, source: LazyTensor, cut: Callable[[], Iterator[Shard]]) -> None:
        super().__init__(source)
        self._cut = cut

    @property
    def shards(self) -> Sequence[Shard]:
        return list(self._cut())

    def view(self, box: Box) -> Array | None:
        return self.source.view(box)


def recut(catalog: TableCatalog, only: Collection[str] | None = None) -> TableCatalog:
    """Cuts tables by their plans and FSDP tensors over the world, and deals out what is stored whole.

    With `only`, all but the tables of these keys keep their shards.
    """
    result, world_size = catalog.copy(), catalog.topology.world_size
    cuts: dict[str, Callable[[], Iterator[Shard]]] = {}
    for turn, table in enumerate(catalog.tables.values()):
        if table.sharding.sharding_type != DATA_PARALLEL:
            forms = {table.key: Form.ELEMENT_WISE, **{state.key: state.form for state in table.states}}
            sharded = {key: form for key, form in forms.items() if form not in (Form.SCALAR, Form.COLUMN)}
            cuts.update({key: functools.partial(table_shards, table, form, turn) for key, form in sharded.items()})
            for key in table.id_map.per_slot.values() if table.id_map else ():
                cuts[key] = functools.partial(_slot_shards, table, catalog.tensor(key).shape, turn)
    for key, dim in catalog.sharded_dense.items():
        cuts[key] = functools.partial(_even_shards, catalog.tensor(key).shape, dim, world_size)
    loads = [(0, rank) for rank in range(world_size)]
    tensors = catalog.tensors()
    for key in tensors if only is None else (key for table in only for key in catalog.keys_of(catalog.tables[table])):
        tensor = tensors[key]
        if key not in cuts:
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + tensor.nbytes, rank))
            cuts[key] = functools.partial(iter, [Shard(Box.whole(tensor.shape), rank)])
        result.entries[key] = Recut(tensor, cuts[key])
    return result


def table_shards(table: Table, form: Form, turn: int) -> Iterator[Shard]:
    """The shards of a weight or of its state. In 2D each is stored once, and the replicas take turns."""
    sharding, topology = table.sharding, table.topology
    blocks = {column: k for k, column in enumerate(boundaries(sharding.widths))}
    for index, (box, rank) in enumerate(zip(sharding.boxes(topology), sharding.shard_ranks(topology))):
        if form is Form.ROW_WISE:
            box = Box((blocks[box.offsets[1]] * table.rows + box.offsets[0],), box.sizes[:1])
        elif form is Form.PER_SHARD:
            box = Box((index,), (1,))
        yield Shard(box, topology.global_rank(rank, (turn + index) % topology.replicas))


def _slot_shards(table: Table, shape: Shape, turn: int) -> Iterator[Shard]:
    for box, rank in table_shards(table, Form.ELEMENT_WISE, turn):
        yield Shard(Box.whole(shape).along(0, box.rows.start, box.rows.stop), rank)


def _even_shards(shape: Shape, dim: int, world_size: int) -> Iterator[Shard]:
    edges = boundaries(even_split(shape[dim], world_size))
    for rank in range(world_size):
        yield Shard(Box.whole(shape).along(dim, edges[rank], edges[rank + 1]), rank)
