"""What all ranks hold together. Rank 0 works it out from their reports, for a save and for a load alike."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ckpt.core.arrays import Array, dtype_named, name_of
from ckpt.core.boxes import Box, Shape, Shard
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Catalog, Entry, KeyPath
from ckpt.core.tensors.lazy import ArrayTensor
from ckpt.core.topology import Topology
from ckpt.formats.codecs.values import PickledValue
from ckpt.live.framework import Routing
from ckpt.live.shards import mesh_start
from ckpt.tables.kinds.managed_collision import id_map_of
from ckpt.tables.recognize import recognize, with_distinct_names
from ckpt.tables.table import Table, TableCatalog
from ckpt.training.capture.nodes import TensorLeaf


class Held(NamedTuple):
    """What one rank has under a key, without the values.

    Attributes:
        dtype: empty for a plain value.
        mesh_start: the lowest rank of its mesh, if it is an ordinary DTensor.
    """

    path: KeyPath
    dtype: str = ""
    shape: Shape = ()
    boxes: tuple[Box, ...] = ()
    is_sharded: bool = False
    mesh_start: int | None = None

    @staticmethod
    def of(leaf: TensorLeaf) -> Held:
        tensor = leaf.tensor
        boxes = tuple(dict.fromkeys(tensor.boxes))
        return Held(leaf.path, name_of(tensor.dtype), tensor.shape, boxes, leaf.is_sharded, mesh_start(leaf.value))


@dataclass
class RankState:
    """One rank's report.

    Attributes:
        tables: those that its modules describe, if it is to report them.
        routings: as `LiveState` has them.
    """

    entries: dict[str, Held]
    tables: dict[str, Table] = field(default_factory=dict)
    routings: dict[str, Routing] = field(default_factory=dict)


class JobLayout:
    """The keys of all ranks. Replicas are the ranks that report the same box, whatever their numbers are.

    Attributes:
        entries: each key as the first rank that has a part of it holds it.
        holders: the ranks that have each key at all.
        replicas: the ranks that hold each box of each sharded tensor.
    """

    def __init__(self, ranks: Sequence[RankState]) -> None:
        self.ranks = ranks
        self.entries: dict[str, Held] = {}
        self.holders: dict[str, list[int]] = {}
        self.replicas: dict[str, dict[Box, list[int]]] = {}
        for rank, state in enumerate(ranks):
            for key, held in state.entries.items():
                known = self.entries.setdefault(key, held)
                # Without a shard, a rank may not know the dtype.
                if held.boxes and known.is_sharded and not known.boxes:
                    self.entries[key] = held
                self.holders.setdefault(key, []).append(rank)
                if held.is_sharded:
                    by_box = self.replicas.setdefault(key, {})
                    for box in held.boxes:
                        by_box.setdefault(box, []).append(rank)

    def described_tables(self) -> dict[str, Table]:
        tables: dict[str, Table] = {}
        for state in self.ranks:
            for key, table in state.tables.items():
                tables.setdefault(key, table)
        return with_distinct_names(tables)

    def routing_of(self, table: Table) -> Routing | None:
        """Returns that of a table's managed-collision module, if it has one and some rank has seen the module."""
        id_map = id_map_of(table)
        if not id_map:
            return None
        name, key = next(iter(id_map.buffers.items()))
        prefix = key.removesuffix(name)
        return next((state.routings[prefix] for state in self.ranks if prefix in state.routings), None)

    def catalog(
        self, known: Mapping[str, Table], topology: Topology, side_files: Sequence[str] = ()
    ) -> tuple[TableCatalog, list[Note]]:
        """Returns a catalog without data. Tables that are not `known` are recognized by their keys and real shards."""
        entries = {key: placeholder(key, held, self._shards(key)) for key, held in self.entries.items()}
        paths = {key: held.path for key, held in self.entries.items()}
        catalog, notes = recognize(Catalog(entries, paths), topology, known, side_files=side_files)
        tables = dict(catalog.tables)
        for key, table in catalog.tables.items():
            routing = self.routing_of(table)
            if routing:
                table = table.with_record(
                    input_hash_size=routing.input_hash_size, decay_exponent=routing.decay_exponent
                )
                tables[key] = replace(table, inferred=table.inferred and key in self.replicas)
        return replace(catalog, topology=topology, tables=tables), notes

    def _shards(self, key: str) -> list[Shard]:
        """Leaves out the boxes of other meshes, where the key may stand for another tensor."""
        start = self.entries[key].mesh_start
        shards = []
        for box, ranks in self.replicas.get(key, {}).items():
            if start is None or any(self.ranks[rank].entries[key].mesh_start == start for rank in ranks):
                shards.append(Shard(box, ranks[0]))
        return shards


def placeholder(key: str, held: Held, shards: Sequence[Shard]) -> Entry:
    """Returns an entry that has a dtype, a shape and shards, but no data."""
    if not held.dtype:
        return PickledValue.of_bytes(key, b"")
    return _Placeholder(held, shards)


@functools.lru_cache(maxsize=1024)
def _zeros(shape: Shape, dtype: str) -> Array:
    """Returns an array that takes no memory and cannot be written, so that all of one shape can share it."""
    return ArrayTensor.full(shape, 0, dtype_named(dtype)).array


class _Placeholder(ArrayTensor):
    def __init__(self, held: Held, shards: Sequence[Shard]) -> None:
        super().__init__(_zeros(held.shape, held.dtype))
        self._shards = shards

    @property
    def shards(self) -> Sequence[Shard]:
        return self._shards or super().shards
