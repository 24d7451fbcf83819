"""The id map of an `MCHManagedCollisionModule` as it was saved, shard by shard.

A shard holds its ids sorted, then EMPTY in the unused slots. The slot of an id has its row and its eviction counters.
The shard's last row stands for every id that it does not know.
"""

import functools
from collections.abc import Iterator

import numpy as np

from ckpt.core.arrays import ID, Array
from ckpt.core.boxes import Box, boundaries, ceil_div
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.tables.kinds.managed_collision import IDENTITIES, IDS, MAPPING, SEGMENTS, id_map_of
from ckpt.tables.table import Table, TableCatalog

EMPTY = np.iinfo(np.int64).max
EMPTY_IDENTITY = -1  # in the unused slots of a HashZchManagedCollisionModule


def receivers(ids: Array, input_hash_size: int, shards: int) -> Array:
    """Returns the shard to which TorchRec's input distribution sends each id. FBGEMM reads ids as unsigned."""
    unsigned = ids.view(np.uint64)
    block = ceil_div(input_hash_size, shards)
    result = unsigned // np.uint64(block) if block else np.full(len(ids), shards, np.uint64)
    beyond = result >= shards
    result[beyond] = unsigned[beyond] % np.uint64(shards)
    return result.astype(np.uint16)


class SavedIds:
    """Reads the buffers of one managed-collision table."""

    def __init__(self, catalog: TableCatalog, table: Table, context: Context) -> None:
        id_map = id_map_of(table)
        assert id_map
        self.table = table
        self._context = context
        self._tensors = {name: catalog.tensor(key) for name, key in id_map.buffers.items()}
        self.counters = [name for name in id_map.per_slot if name not in (IDS, MAPPING)]

    def read(self, name: str, slots: range | None = None) -> Array:
        """Returns these slots of a buffer, by default all of it."""
        tensor = self._tensors[name]
        box = Box.whole(tensor.shape)
        return tensor.numpy(self._context, box if slots is None else box.along(0, slots.start, slots.stop))

    def has(self, name: str) -> bool:
        return name in self._tensors

    @property
    def has_raw_identities(self) -> bool:
        """Whether a HashZch table has one int64 for each row. A narrower identity cannot hold a raw id."""
        identities = self._tensors[IDENTITIES]
        return identities.dtype == ID and identities.nbytes == self.table.rows * ID.itemsize

    @functools.cached_property
    def edges(self) -> list[int]:
        """The first slot of each shard, and then the number of slots.

        Chunks are trusted before the stored segments, which a stock load under another world size leaves stale.
        """
        edges = boundaries(self.table.heights)
        if len(edges) > 2 or not self.has(SEGMENTS):
            return edges
        segments = [edge for edge in self.read(SEGMENTS).tolist() if edge >= 0]
        if len(segments) <= 2 or segments != sorted({*edges, *segments}) or segments[-1] != edges[-1]:
            return edges
        ids = self.read(IDS)  # one chunk with several segments: shards that were joined end to end, unless it is sorted
        return edges if (ids[1:] >= ids[:-1]).all() else segments

    @functools.cached_property
    def shards(self) -> list[range]:
        return [range(start, stop) for start, stop in zip(self.edges, self.edges[1:])]

    def problems(self, shard: int, ids: Array, mapping: Array | None) -> Iterator[tuple[str, str]]:
        """Yields the name of each buffer that TorchRec would misread, and why."""
        slots = self.shards[shard]
        used = int(np.count_nonzero(ids != EMPTY))
        if (ids[1:] < ids[:-1]).any():
            yield IDS, f"the ids of shard {shard} are not sorted"
        elif (ids[:used][1:] == ids[:used][:-1]).any():
            yield IDS, f"the ids of shard {shard} are not unique"
        if mapping is None or not slots:
            return
        if mapping.min() < slots.start or mapping.max() >= slots.stop:
            yield MAPPING, f"shard {shard} maps ids to rows outside its own, {slots.start:,} to {slots.stop - 1:,}"
            return
        taken = np.zeros(len(slots), bool)
        taken[mapping - slots.start] = True
        if not taken.all():
            yield MAPPING, f"shard {shard} maps several slots to one row"

    def misrouted_ids(self, shard: int, ids: Array, input_hash_size: int) -> str:
        """Describes the shard's ids that would never be sent to it. Returns an empty string if there are none."""
        ids = ids[ids != EMPTY]
        count = len(self.shards)
        destinations = receivers(ids, input_hash_size, count)
        wrong = np.flatnonzero(destinations != shard)
        if not len(wrong):
            return ""
        return (
            f"under an input hash size of {input_hash_size}, {len(wrong):,} of the {len(ids):,} ids in shard {shard} "
            f"of {count} belong elsewhere, such as {ids[wrong[0]]} in shard {destinations[wrong[0]]}"
        )


def mixed_replica_notes(table: Table) -> list[Note]:
    """2D replicas each admit their own ids, and stock DCP takes each tensor from whichever replica it likes."""
    if table.inferred and 1 < len(table.heights) < table.topology.world_size:
        message = "it seems to come from stock DCP in 2D, which may take ids and rows from different replicas"
        return [Note("unchecked", table.full_name, message)]
    return []
