"""Rank 0's part of a save: who holds what, whether replicas agree, and who writes which piece."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from ckpt.core.arrays import dtype_named, is_float
from ckpt.core.boxes import Box, Shape, cut_dims, tiles_exactly
from ckpt.core.catalog import Catalog, KeyPath
from ckpt.core.errors import CheckpointError, UsageError, some
from ckpt.core.tensors import ArrayTensor
from ckpt.core.topology import Topology
from ckpt.formats.torch_save.values import PickledValue
from ckpt.state.internals import Routing
from ckpt.tables.id_maps import follows_ids, is_id_map_key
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
    "so they come whole from replica 0",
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
        plain = Catalog()
        for rank, held in enumerate(holdings):
            self._count(rank, held, plain)
        self._boxes: dict[str, list[Box]] = {key: [] for key in plain.tensors()}
        for key, box in self._holders:
            if box is not None and box.numel:
                self._boxes[key].append(box)
        for key, boxes in self._boxes.items():
            if not tiles_exactly(boxes, plain.tensor(key).shape):
                raise CheckpointError(f"The ranks' shards do not add up to {key!r}. Every rank must save it.")
        self.catalog = self._with_tables(plain, holdings)

    def _count(self, rank: int, held: Holdings, plain: Catalog) -> None:
        for key, (name, shape, boxes) in held.tensors.items():
            if boxes or rank == 0:  # without a shard, a rank may not know the dtype
                if key not in plain.entries or (boxes and not self._is_held(key, plain)):
                    plain.add(held.paths[key], _Placeholder(shape, name, bool(boxes)))
                known = plain.entries[key]
                if boxes and not (isinstance(known, _Placeholder) and (known.shape, known.dtype.name) == (shape, name)):
                    raise UsageError(f"{key!r} has another shape or dtype on rank {rank}. Wrap it in ckpt.PerRank.")
            for box in dict.fromkeys(boxes):
                self._holders.setdefault((key, box), []).append(rank)
        for key in held.values:
            if isinstance(plain.entries.get(key), _Placeholder):
                raise UsageError(f"{key!r} is a tensor on some ranks only. Wrap it in ckpt.PerRank.")
            if key not in plain.entries:
                plain.add(held.paths[key], PickledValue.of_bytes(key, b""))
            self._holders.setdefault((key, None), []).append(rank)

    @staticmethod
    def _is_held(key: str, plain: Catalog) -> bool:
        return getattr(plain.entries[key], "is_held", True)

    def _with_tables(self, plain: Catalog, holdings: list[Holdings]) -> TableCatalog:
        tables = with_distinct_names(holdings[0].tables)
        spanning = (table.topology for table in tables.values() if table.topology.world_size == self._size)
        topology = next(spanning, Topology(self._size))
        tables = {key: replace(t, topology=within(t.topology, self._size)) for key, t in tables.items()}
        catalog = replace(recognize(plain, topology, tables), topology=topology)
        for key, table in catalog.tables.items():
            if routing := holdings[0].routings.get(id_map_prefix(table)):
                record = structs.replace(
                    table.record, input_hash_size=routing.input_hash_size, decay_exponent=routing.decay_exponent
                )
                catalog.tables[key] = replace(table, record=record, inferred=False)
        owned = catalog.table_keys()
        for key, boxes in self._boxes.items():
            if len(boxes) > 1 and key not in owned:
                catalog.sharded_dense[key] = cut_dims(boxes, catalog.tensor(key).shape)[0]
        for held in reversed(holdings):
            for key, settings in held.settings.items():
                catalog.settings.setdefault(key, {}).update(settings)
        return catalog

    def replicated(self) -> list[list[PieceId]]:
        """For each rank, the pieces that some other rank holds too."""
        pieces: list[list[PieceId]] = [[] for _ in range(self._size)]
        for (key, box), ranks in self._holders.items():
            if len(ranks) > 1 and not (box is None and key.startswith(self._uncompared)):
                for rank in ranks:
                    pieces[rank].append((key, box))
        return pieces

    def assign(self, crcs: list[dict[PieceId, int]], policy: str) -> list[Assignment]:
        """Replicas that agree share the writing. The catalog gets a note for each key on which they do not."""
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
                averages = is_float(catalog.tensor(key).dtype) and not follows_ids(table.key)
                outcomes[key] = policy if averages else "whole", table
        if policy == "raise" and (refused := [key for key, (outcome, _) in outcomes.items() if outcome != "plain"]):
            raise CheckpointError(f"The 2D replicas differ in {some(refused)}. Call sync() before saving.")
        for key, (outcome, _) in outcomes.items():
            catalog.note("diverged", key, _OUTCOMES[outcome])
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
