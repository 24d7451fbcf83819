"""Builds an MCH table's id map for other shards. Only this index is held in memory; the rows stream."""

from collections.abc import Collection, Iterator

import numpy as np

from ckpt.core.arrays import Array
from ckpt.core.background import overlapped
from ckpt.core.errors import CheckpointError, DamagedError, some
from ckpt.tables.table import IDS, MAPPING
from ckpt.transforms.gather import RowOrder
from ckpt.transforms.saved_ids import EMPTY, SavedIds, receivers

COUNTS, LAST_ACCESS, ITERATION = "_mch_counts", "_mch_last_access_iter", "_current_iter_tensor"

_SORTERS = 2  # each holds a shard several times over

Slots = dict[str, Array]  # a buffer's name -> its values for some ids


def check_shard(saved: SavedIds, shard: int, ids: Array, mapping: Array | None, input_hash_size: int | None) -> None:
    name = saved.table.full_name
    for _, problem in saved.problems(shard, ids, mapping):
        raise DamagedError(f"In table {name!r}, {problem}, so its ids have lost their rows. Use an earlier checkpoint.")
    if input_hash_size is not None and (problem := saved.strangers(shard, ids, input_hash_size)):
        raise CheckpointError(
            f"The saved ids of table {name!r} contradict its input hash size: {problem}. "
            "Give the input_hash_size that its MCHManagedCollisionModule was trained with."
        )


class Rerouting:
    """Only the `wanted` shards are filled in. The pages of the others are never touched, so they take no memory."""

    def __init__(self, saved: SavedIds, edges: list[int], input_hash_size: int | None, wanted: Collection[int]) -> None:
        self._saved, self._edges, self._input_hash_size = saved, edges, input_hash_size
        self._arrivals: dict[int, list[Slots]] = {shard: [] for shard in wanted}
        self.counts = np.zeros(len(edges) - 1, np.int64)
        self.room = np.diff(edges) - 1
        for shard, slots in enumerate(saved.shards):
            self._send(shard, slots)

    def _send(self, shard: int, slots: range) -> None:
        ids = self._saved.read(IDS, slots)
        homes = self._homes(shard, ids[: ids.searchsorted(EMPTY)])
        counts = np.bincount(homes, minlength=len(self.counts))
        self.counts += counts
        receiving = [home for home in np.flatnonzero(counts).tolist() if home in self._arrivals]
        names = (MAPPING, *self._saved.counters) if receiving else ()
        buffers = {IDS: ids, **{name: self._saved.read(name, slots) for name in names}}
        check_shard(self._saved, shard, ids, buffers.get(MAPPING), self._input_hash_size)
        by_home, stops = homes.argsort(kind="stable"), counts.cumsum()
        for home in receiving:
            chosen = by_home[stops[home] - counts[home] : stops[home]]
            self._arrivals[home].append({name: values[chosen] for name, values in buffers.items()})

    def _homes(self, shard: int, ids: Array) -> Array:
        if self._input_hash_size is None:  # one shard, or as many as before
            return np.full(len(ids), min(shard, len(self.counts) - 1), np.uint16)
        return receivers(ids, self._input_hash_size, len(self.counts))

    def overflow(self) -> str:
        full = np.flatnonzero(self.counts > self.room).tolist()
        return some((f"shard {s} would get {self.counts[s]:,} ids and has room for {self.room[s]:,}" for s in full), 4)

    def build(self) -> tuple[Slots, RowOrder]:
        """What does not fit is left out."""
        buffers = {name: np.zeros(self._edges[-1], np.int64) for name in (IDS, MAPPING, *self._saved.counters)}
        order = RowOrder(self._edges, np.minimum(self.counts, self.room).tolist(), np.zeros(self._edges[-1], np.int64))
        shards = list(self._arrivals)
        for shard in shards:
            self._copy_fallback(shard, buffers, order.sources)
        overlapped(lambda shard: self._place(shard, buffers, order.sources), shards, _SORTERS)
        return buffers, order

    def _place(self, shard: int, buffers: Slots, sources: Array) -> None:
        start, stop = self._edges[shard : shard + 2]
        buffers[IDS][start:stop], buffers[MAPPING][start:stop] = EMPTY, np.arange(start, stop)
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
        """In the order of the ids."""
        if not (arrivals := self._arrivals.pop(shard)):
            return
        slots = {name: np.concatenate([part.pop(name) for part in arrivals]) for name in list(arrivals[0])}
        chosen = slots[IDS].argsort(kind="stable")
        if len(chosen) > self.room[shard]:
            best = (-self._worth(slots)[chosen]).argsort(kind="stable")[: self.room[shard]]
            chosen = chosen[np.sort(best)]
        while slots:
            name, values = slots.popitem()
            yield name, values[chosen]

    def _worth(self, slots: Slots) -> Array:
        """The eviction policy's score. Which policy it is shows in the counters that it keeps."""
        table, counters = self._saved.table, set(self._saved.counters)
        if counters in ({COUNTS}, {LAST_ACCESS}):  # LFU and LRU
            return slots[counters.pop()]
        if counters != {COUNTS, LAST_ACCESS} or not self._saved.has(ITERATION):
            raise CheckpointError(
                f"The eviction policy of table {table.full_name!r} is unknown, so nothing is dropped. "
                "Grow it with `ckpt convert --resize`."
            )
        distance = np.maximum(self._saved.read(ITERATION)[0] - slots[LAST_ACCESS], 0) + 1.0
        return np.asarray(slots[COUNTS] / distance**table.record.decay_exponent)
