"""Rank 0's part of a save: who holds what, whether replicas agree, and who writes which piece."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckpt.core.arrays import dtype_named, is_float
from ckpt.core.boxes import Box, Shape, Shard, tiles_exactly
from ckpt.core.catalog import Catalog, Entry, KeyPath
from ckpt.core.errors import CheckpointError, UsageError, some
from ckpt.core.notes import Note
from ckpt.core.tensors import ArrayTensor
from ckpt.core.topology import Topology
from ckpt.formats.torch_save.values import PickledValue
from ckpt.state.compat.collisions import Routing
from ckpt.tables.classify import follows_ids, is_id_map_key
from ckpt.tables.recognize import recognize, with_distinct_names
from ckpt.tables.sharding import DATA_PARALLEL
from ckpt.tables.table import Table, TableCatalog
from ckpt.training.id_maps import id_map_prefix

PieceId = tuple[str, Box | None]  # a plain value has no box
POLICIES = ("mean", "first", "raise")
_OUTCOMES = {
    "mean": "the 2D replicas differ, so their mean is stored, as sync() would give; the live model is unchanged",
    "first": "the 2D replicas differ, so replica 0 is stored",
    "whole": "the 2D replicas differ, and managed-collision tables and integer state cannot be averaged, "
    "nor pruned tables, so they come whole from replica 0",
    "plain": "the ranks hold different values, and the lowest rank's are stored; use ckpt.PerRank for state that is "
    "meant to differ",
}


@dataclass
class Holdings:
    """What one rank has, without the values."""

    paths: dict[str, KeyPath]
    tensors: dict[str, tuple[str, Shape, list[Box]]]
    values: list[str]
    settings: dict[str, dict[str, dict[str, Any]]]
    tables: dict[str, Table]  # from rank 0 only, since all ranks have the same
    uncompared: list[str]
    routings: dict[str, Routing]


@dataclass
class Assignment:
    writes: list[PieceId] = field(default_factory=list)
    means: list[tuple[str, Box, Topology]] = field(default_factory=list)  # in the same order on all replicas


class Census:
    def __init__(self, holdings: list[Holdings]) -> None:
        self._size, self._uncompared = len(holdings), tuple(f"{key}." for key in holdings[0].uncompared)
        self._holders: dict[PieceId, list[int]] = {}
        self._entries: dict[str, Entry] = {}
        self._paths: dict[str, KeyPath] = {}
        for rank, held in enumerate(holdings):
            self._count(rank, held)
        placeholders = {key: entry for key, entry in self._entries.items() if isinstance(entry, _Placeholder)}
        for (key, box), ranks in self._holders.items():
            if box is not None:
                placeholders[key].held_shards.append(Shard(box, ranks[0]))
        for key, tensor in placeholders.items():
            if not tiles_exactly([box for box, _ in tensor.held_shards if box.numel], tensor.shape):
                raise CheckpointError(f"The ranks' shards do not add up to {key!r}. Every rank must save it.")
        self.catalog, self.notes = self._with_tables(Catalog(self._entries, self._paths), holdings)

    def _count(self, rank: int, held: Holdings) -> None:
        for key, (name, shape, boxes) in held.tensors.items():
            if boxes or rank == 0:  # without a shard, a rank may not know the dtype
                if key not in self._entries or (boxes and not getattr(self._entries[key], "is_held", True)):
                    self._entries[key] = _Placeholder(shape, name, bool(boxes))
                    self._paths[key] = held.paths[key]
                known = self._entries[key]
                if boxes and not (isinstance(known, _Placeholder) and (known.shape, known.dtype.name) == (shape, name)):
                    raise UsageError(f"{key!r} has another shape or dtype on rank {rank}. Wrap it in ckpt.PerRank.")
            for box in dict.fromkeys(boxes):
                self._holders.setdefault((key, box), []).append(rank)
        for key in held.values:
            if isinstance(self._entries.get(key), _Placeholder):
                raise UsageError(f"{key!r} is a tensor on some ranks only. Wrap it in ckpt.PerRank.")
            if key not in self._entries:
                self._entries[key] = PickledValue.of_bytes(key, b"")
                self._paths[key] = held.paths[key]
            self._holders.setdefault((key, None), []).append(rank)

    def _with_tables(self, plain: Catalog, holdings: list[Holdings]) -> tuple[TableCatalog, list[Note]]:
        tables = with_distinct_names(holdings[0].tables)
        spanning = (table.topology for table in tables.values() if table.topology.world_size == self._size)
        topology = next(spanning, Topology(self._size))
        tables = {key: replace(t, topology=within(t.topology, self._size)) for key, t in tables.items()}
        catalog, notes = recognize(plain, topology, tables)
        tables = dict(catalog.tables)
        for key, table in catalog.tables.items():
            if routing := holdings[0].routings.get(id_map_prefix(table)):
                table = table.with_record(
                    input_hash_size=routing.input_hash_size, decay_exponent=routing.decay_exponent
                )
                tables[key] = replace(table, inferred=False)
        settings: dict[str, dict[str, dict[str, Any]]] = {}
        for held in reversed(holdings):
            for key, own in held.settings.items():
                settings.setdefault(key, {}).update(own)
        return replace(catalog, topology=topology, tables=tables, settings=settings), notes

    def replicated(self) -> list[list[PieceId]]:
        """For each rank, the pieces that some other rank holds too."""
        pieces: list[list[PieceId]] = [[] for _ in range(self._size)]
        for (key, box), ranks in self._holders.items():
            if len(ranks) > 1 and not (box is None and key.startswith(self._uncompared)):
                for rank in ranks:
                    pieces[rank].append((key, box))
        return pieces

    def assign(self, crcs: list[dict[PieceId, int]], policy: str) -> list[Assignment]:
        """Replicas that agree share the writing. `notes` gets one for each key on which they do not."""
        differing = [p for p, ranks in self._holders.items() if len({crcs[rank].get(p) for rank in ranks}) > 1]
        outcomes = self._outcomes({key for key, _ in differing}, policy)
        differs, assignments, loads = set(differing), [Assignment() for _ in crcs], [0] * self._size
        for piece in sorted(self._holders, key=lambda piece: len(self._holders[piece])):
            (key, box), ranks = piece, self._holders[piece]
            outcome, table = outcomes[key] if piece in differs else ("", None)
            writer = min(ranks, key=loads.__getitem__) if box and outcome in ("", "mean") else ranks[0]
            loads[writer] += box.numel * self.catalog.tensor(key).dtype.itemsize if box else 0
            assignments[writer].writes.append(piece)
            for rank in ranks if outcome == "mean" else ():
                assert box and table
                assignments[rank].means.append((key, box, table.topology))
        return assignments

    def _outcomes(self, keys: set[str], policy: str) -> dict[str, tuple[str, Table | None]]:
        catalog = self.catalog
        replicated = [t for t in catalog.tables.values() if t.topology.replicas > 1]
        tables = {k: t for t in replicated if t.sharding.sharding_type != DATA_PARALLEL for k in catalog.keys_of(t)}
        outcomes: dict[str, tuple[str, Table | None]] = {}
        for key in filter(keys.__contains__, catalog.entries):
            table = tables.get(key)
            if replicated and is_id_map_key(key):
                outcomes[key] = "whole", None
            elif table is None:
                outcomes[key] = "plain", None
            else:
                averages = is_float(catalog.tensor(key).dtype) and table.kind.can_average and not follows_ids(table.key)
                outcomes[key] = policy if averages else "whole", table
        if policy == "raise" and (refused := [key for key, (outcome, _) in outcomes.items() if outcome != "plain"]):
            raise CheckpointError(f"The 2D replicas differ in {some(refused)}. Call sync() before saving.")
        for key, (outcome, _) in outcomes.items():
            self.notes.append(Note("diverged", key, _OUTCOMES[outcome]))
        return outcomes


def within(topology: Topology, world_size: int) -> Topology:
    """A 1D model that is sharded over a part of the world is recorded as one of several such groups."""
    if topology.world_size >= world_size:
        return topology
    return Topology(world_size, sharding_group_size=topology.group_size, node_size=topology.node_size, inter_host=True)


class _Placeholder(ArrayTensor):
    def __init__(self, shape: Shape, dtype: str, is_held: bool) -> None:
        super().__init__(ArrayTensor.full(shape, 0, dtype_named(dtype)).array)
        self.is_held = is_held
        self.held_shards: list[Shard] = []

    @property
    def shards(self) -> Sequence[Shard]:
        """The ranks' real shards, from which the tables of a bare state dict get their column blocks."""
        return self.held_shards or super().shards
