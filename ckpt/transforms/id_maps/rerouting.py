"""Builds an MCH table's id map for other shards. Only this index is held in memory; the rows stream."""

from collections.abc import Collection, Iterator

import numpy as np

from ckpt.core.arrays import Array
from ckpt.core.background import overlapped
from ckpt.core.errors import CheckpointError, DamagedError, some
from ckpt.tables.kinds.managed_collision import IDS, ITERATION, MAPPING
from ckpt.transforms.gather import RowOrder
from ckpt.transforms.id_maps.saved_ids import EMPTY, SavedIds, receivers

COUNTS = "_mch_counts"
LAST_ACCESS = "_mch_last_access_iter"

_SORTERS = 2  # each holds a shard several times over

Slots = dict[str, Array]  # a buffer's name -> its values for some ids


def check_shard(saved: SavedIds, shard: int, ids: Array, mapping: Array | None, input_hash_size: int | None) -> None:
    """Refuses a shard whose id map is broken, or contradicts the input hash size."""
    name = saved.table.full_name
    for _, problem in saved.problems(shard, ids, mapping):
        raise DamagedError(f"In table {name!r}, {problem}, so its ids have lost their rows. Use an earlier checkpoint.")
    if input_hash_size is None:
        return
    problem = saved.misrouted_ids(shard, ids, input_hash_size)
    if problem:
        raise CheckpointError(
            f"The saved ids of table {name!r} contradict its input hash size: {problem}. "
            "Give the input_hash_size that its MCHManagedCollisionModule was trained with."
        )


class Rerouting:
    """Sends every saved id to its new shard.

    Only the `wanted` shards are filled in. The pages of the others are never touched, so they take no memory.

    Attributes:
        counts: How many ids each new shard receives.
        room: How many each can hold.
    """

    def __init__(self, saved: SavedIds, edges: list[int], input_hash_size: int | None, wanted: Collection[int]) -> None:
        self._saved = saved
        self._edges = edges
        self._input_hash_size = input_hash_size
        self._arrivals: dict[int, list[Slots]] = {shard: [] for shard in wanted}
        self.counts = np.zeros(len(edges) - 1, np.int64)
        self.room = np.diff(edges) - 1
        for shard, slots in enumerate(saved.shards):
            self._send(shard, slots)

    def _send(self, shard: int, slots: range) -> None:
        ids = self._saved.read(IDS, slots)
        targets = self._targets(shard, ids[: ids.searchsorted(EMPTY)])
        counts = np.bincount(targets, minlength=len(self.counts))
        self.counts += counts
        receiving = [target for target in np.flatnonzero(counts).tolist() if target in self._arrivals]
        names = (MAPPING, *self._saved.counters) if receiving else ()
        buffers = {IDS: ids, **{name: self._saved.read(name, slots) for name in names}}
        check_shard(self._saved, shard, ids, buffers.get(MAPPING), self._input_hash_size)
        by_target = targets.argsort(kind="stable")
        stops = counts.cumsum()
        for target in receiving:
            chosen = by_target[stops[target] - counts[target] : stops[target]]
            self._arrivals[target].append({name: values[chosen] for name, values in buffers.items()})

    def _targets(self, shard: int, ids: Array) -> Array:
        if self._input_hash_size is None:  # one shard, or as many as before
            return np.full(len(ids), min(shard, len(self.counts) - 1), np.uint16)
        return receivers(ids, self._input_hash_size, len(self.counts))

    def overflow(self) -> str:
        """Describes the shards that receive more ids than they can hold. Returns an empty string if none does."""
        problems = [
            f"shard {shard} would get {self.counts[shard]:,} ids and has room for {self.room[shard]:,}"
            for shard in np.flatnonzero(self.counts > self.room).tolist()
        ]
        return some(problems, 4)

    def build(self) -> tuple[Slots, RowOrder]:
        """Returns the new buffers, and the order of the rows. Ids that do not fit are left out."""
        buffers = {name: np.zeros(self._edges[-1], np.int64) for name in (IDS, MAPPING, *self._saved.counters)}
        order = RowOrder(self._edges, np.minimum(self.counts, self.room).tolist(), np.zeros(self._edges[-1], np.int64))
        shards = list(self._arrivals)
        for shard in shards:
            self._copy_fallback(shard, buffers, order.sources)
        overlapped(lambda shard: self._place(shard, buffers, order.sources), shards, _SORTERS)
        return buffers, order

    def _place(self, shard: int, buffers: Slots, sources: Array) -> None:
        start, stop = self._edges[shard : shard + 2]
        buffers[IDS][start:stop] = EMPTY
        buffers[MAPPING][start:stop] = np.arange(start, stop)
        for name, values in self._received(shard):
            if name == MAPPING:
                # Rows keep their order, so that they can be read and written from front to back.
                by_row = values.argsort()
                sources[start : start + len(values)] = values[by_row]
                buffers[MAPPING][start:stop][by_row] = np.arange(start, start + len(values))
            else:
                buffers[name][start : start + len(values)] = values

    def _copy_fallback(self, shard: int, buffers: Slots, sources: Array) -> None:
        stop = self._edges[shard + 1]
        last = self._saved.shards[shard * len(self._saved.shards) // len(self.counts)][-1]
        sources[stop - 1] = last
        for name in self._saved.counters:
            buffers[name][stop - 1] = self._saved.read(name, range(last, last + 1))[0]

    def _received(self, shard: int) -> Iterator[tuple[str, Array]]:
        """Yields each buffer's values for the ids that a shard keeps, in the order of the ids."""
        arrivals = self._arrivals.pop(shard)
        if not arrivals:
            return
        slots = {name: np.concatenate([part.pop(name) for part in arrivals]) for name in list(arrivals[0])}
        chosen = slots[IDS].argsort(kind="stable")
        if len(chosen) > self.room[shard]:
            best = (-self._eviction_scores(slots)[chosen]).argsort(kind="stable")[: self.room[shard]]
            chosen = chosen[np.sort(best)]
        while slots:
            name, values = slots.popitem()
            yield name, values[chosen]

    def _eviction_scores(self, slots: Slots) -> Array:
        """Returns the eviction policy's score of each id. Which policy it is shows in the counters that it keeps."""
        table = self._saved.table
        counters = set(self._saved.counters)
        if counters in ({COUNTS}, {LAST_ACCESS}):  # LFU and LRU
            return slots[counters.pop()]
        if counters != {COUNTS, LAST_ACCESS} or not self._saved.has(ITERATION):
            raise CheckpointError(
                f"The eviction policy of table {table.full_name!r} is unknown, so nothing is dropped. "
                "Grow it with `ckpt convert --resize`."
            )
        distance = np.maximum(self._saved.read(ITERATION)[0] - slots[LAST_ACCESS], 0) + 1.0
        return np.asarray(slots[COUNTS] / distance**table.record.decay_exponent)
