"""Fetches the id maps of managed-collision tables that change their shards, once for all ranks.

An id may go to any new shard, so each rank's plan looks through the whole map, and a plan waits for no other rank.
"""

from collections.abc import Iterable, Mapping

import torch

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.arrays import Array
from ckpt.core.boxes import Box
from ckpt.core.reading.blobs import Extent
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import DerivedTensor, LazyTensor
from ckpt.engine.ranks.team import Team
from ckpt.engine.resources import Resources
from ckpt.live.tensors import LiveTensor, torch_dtype
from ckpt.tables.kinds.managed_collision import id_map_of
from ckpt.tables.table import Table
from ckpt.training.loading.filling import fill_targets, plan_fills
from ckpt.training.loading.targets import Targets
from ckpt.training.loading.warm_start import WarmStart


class _Fetched(DerivedTensor):
    """A saved tensor with its saved shards, whose values are read from a copy in memory."""

    def __init__(self, key: str, source: LazyTensor) -> None:
        super().__init__(source)
        self.copy = LiveTensor.of(key, torch.empty(source.shape, dtype=torch_dtype(source.dtype), device="cpu"))

    def read(self, box: Box, out: Array, context: Context) -> None:
        self.copy.read(box, out, context)

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        return ()

    def stored_under(self, box: Box) -> Iterable[tuple[LazyTensor, Box]]:
        return ()


def fetch_id_maps(
    checkpoint: Checkpoint, warm_start: WarmStart, tables: Mapping[str, Table], team: Team, resources: Resources
) -> dict[str, LazyTensor]:
    """Returns the buffers of those id maps by key, as far as they fit the budget. Every rank must call it."""
    if team.size == 1 or not any(map(id_map_of, checkpoint.catalog.tables.values())):
        return {}
    buffers = team.run_on_all(lambda: _moving_buffers(warm_start, tables, resources.memory // 2))
    targets = Targets()
    for key, buffer in buffers.items():
        targets.add(key, buffer.source, buffer.copy)
    fill_targets(plan_fills(targets, warm_start.catalog, checkpoint, team, resources), checkpoint, team)
    return dict(buffers)


def _moving_buffers(warm_start: WarmStart, tables: Mapping[str, Table], room: int) -> dict[str, _Fetched]:
    """Makes room for as many as fit. A rank reads any other itself, one saved shard at a time."""
    catalog = warm_start.catalog
    buffers = {}
    for old in catalog.tables.values():
        id_map = id_map_of(old)
        new = tables.get(warm_start.pairs.live_key(old.key) or "")
        if id_map is None or not id_map.is_sorted or new is None or new.heights == old.heights:
            continue
        for key in id_map.per_slot.values():
            tensor = catalog.tensor(key)
            if key not in catalog.ranks and tensor.nbytes <= room:
                buffers[key] = _Fetched(key, tensor)
                room -= tensor.nbytes
    return buffers
