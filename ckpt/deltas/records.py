"""What the manifest of a delta records. The fields are described in docs/manifest.md."""

import math

import msgspec
import numpy as np

from ckpt.core.boxes import Box, Shape, ceil_div

BAND_ROWS = 1 << 16
ID = np.dtype(np.uint16)  # a row's number within its band
IDS = "ckpt_changed_rows"  # the top-level name under which the ids are stored


class ShardRecord(msgspec.Struct, frozen=True):
    """One shard of each key of a family. They have equally many rows, and one list of the changed ones.

    Attributes:
        boxes: the shard of each key.
        rank: a rank that held them.
        counts: how many rows of each band are stored.
        checks: a hash of each band's other rows, which come from the parent.
    """

    boxes: list[Box]
    rank: int
    counts: list[int]
    checks: list[int]


class FamilyRecord(msgspec.Struct, frozen=True):
    """Keys whose rows change together, such as a table's weight and its optimizer state.

    Each is stored as a flat tensor of its changed rows, shard after shard. Their ids are stored likewise.
    """

    shapes: dict[str, Shape]
    shards: list[ShardRecord]

    @property
    def ids_key(self) -> str:
        return ids_key(next(iter(self.shapes)))

    @property
    def row_count(self) -> int:
        """How many ids are stored."""
        return sum(sum(shard.counts) for shard in self.shards)

    def stored_numel(self, key: str) -> int:
        """Returns how many elements are stored of one of its keys."""
        index = list(self.shapes).index(key)
        return sum(sum(shard.counts) * row_numel(shard.boxes[index]) for shard in self.shards)


class ParentRecord(msgspec.Struct, frozen=True):
    """Names a delta's parent by its path from the delta's folder, and by its content."""

    path: str
    id: str


class DeltaRecord(msgspec.Struct, frozen=True):
    """What makes a checkpoint a delta. A key that is in none of the families is stored whole.

    Attributes:
        depth: how many deltas lead from a whole checkpoint to here, this one included.
        seed: of the keys of the hashes. All deltas of a chain have the same.
        parts: the folders that a whole copy is to have, as `Source.parts` has them.
    """

    parent: ParentRecord
    depth: int
    seed: str
    families: list[FamilyRecord] = []
    parts: dict[str, tuple[str, ...]] = {}


def ids_key(first_key: str) -> str:
    """Returns the key of the ids of the family that begins with this key."""
    return f"{IDS}.{first_key}"


def row_numel(box: Box) -> int:
    return math.prod(box.sizes[1:])


def band_count(box: Box) -> int:
    return ceil_div(box.sizes[0], BAND_ROWS)


def band_of(box: Box, band: int) -> Box:
    """Returns one band of a shard. Bands count from the shard's own first row."""
    rows = box.rows[band * BAND_ROWS : (band + 1) * BAND_ROWS]
    return box.along(0, rows.start, rows.stop)
