"""Which raw id each row of a managed-collision table is for. `export` and `--set` must agree on that."""

import numpy as np

from ckpt.core.arrays import ID, Array
from ckpt.core.errors import UnsupportedError
from ckpt.tables.kinds.managed_collision import IDENTITIES, IDS, MAPPING
from ckpt.transforms.id_maps.rerouting import check_shard
from ckpt.transforms.id_maps.saved_ids import EMPTY, EMPTY_IDENTITY, SavedIds


def used_rows(saved: SavedIds) -> tuple[Array, Array]:
    """Returns the rows that have an id in ascending order, and the id of each. It refuses an unsound id map."""
    if saved.has(IDENTITIES):
        ids_by_row = _hashed_ids(saved)
        rows = np.flatnonzero(ids_by_row != EMPTY_IDENTITY)
    else:
        ids_by_row = _sorted_ids(saved)
        rows = np.flatnonzero(ids_by_row != EMPTY)
    return rows, ids_by_row[rows]


def _sorted_ids(saved: SavedIds) -> Array:
    """Returns the id of each row of an MCH table. A shard's fallback row has none."""
    ids_by_row = np.empty(saved.table.rows, ID)
    for shard, slots in enumerate(saved.shards):
        ids = saved.read(IDS, slots)
        mapping = saved.read(MAPPING, slots)
        check_shard(saved, shard, ids, mapping, saved.table.record.input_hash_size)
        ids_by_row[mapping] = ids
    return ids_by_row


def _hashed_ids(saved: SavedIds) -> Array:
    """Returns the same for a HashZch table, in which a slot is a row."""
    if not saved.has_raw_identities:
        raise UnsupportedError(
            f"The {IDENTITIES} of table {saved.table.full_name!r} are not one int64 for each row, so they are not raw "
            "ids. Read its rows with ckpt.open, or change them in the model that it was trained in."
        )
    return saved.read(IDENTITIES).reshape(-1)
