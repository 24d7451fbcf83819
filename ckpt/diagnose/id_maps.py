"""What `inspect`, `verify`, `diff` and `stats` ask of managed-collision tables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ckpt.core.arrays import Array, raw_bytes
from ckpt.core.boxes import Box
from ckpt.core.errors import DamagedError, MissingFileError
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.text import counted
from ckpt.tables.kinds.managed_collision import IDENTITIES, IDS, MAPPING, SEGMENTS, id_map_of
from ckpt.tables.table import Table, TableCatalog
from ckpt.transforms.id_maps.saved_ids import EMPTY, EMPTY_IDENTITY, SavedIds


@dataclass(frozen=True)
class Fullness:
    """How many ids one shard holds, and how many it has room for."""

    ids: int
    room: int


def fullness(catalog: TableCatalog, table: Table, context: Context) -> list[Fullness] | None:
    """Returns how full each shard of a managed-collision table is. Returns None for other tables."""
    id_map = id_map_of(table)
    if not id_map or table.refusal:
        return None
    if id_map.is_hashed:
        name = IDENTITIES
        empty = EMPTY_IDENTITY
        reserved = 0
    else:
        name = IDS
        empty = EMPTY
        reserved = 1  # the last row stands for all unknown ids
    saved = SavedIds(catalog, table, context)
    try:
        return [
            Fullness(int((saved.read(name, slots) != empty).sum()), len(slots) - reserved) for slots in saved.shards
        ]
    except (DamagedError, MissingFileError):
        return None  # the rest of a damaged checkpoint is still worth seeing


def ids_in_rows(catalog: TableCatalog, table: Table, rows: Sequence[int], context: Context) -> list[int]:
    """Returns the raw ids that some rows of a managed-collision table hold. A row may hold none."""
    id_map = id_map_of(table)
    assert id_map
    saved = SavedIds(catalog, table, context)
    if table.refusal or (id_map.is_hashed and not saved.has_raw_identities):
        return []
    ids = {}
    for slots in saved.shards:
        wanted = [row for row in rows if row in slots]
        if wanted and id_map.is_hashed:
            identities = saved.read(IDENTITIES, slots).reshape(-1)
            for row in wanted:
                if identities[row - slots.start] != EMPTY_IDENTITY:
                    ids[row] = int(identities[row - slots.start])
        elif wanted:
            mapping = saved.read(MAPPING, slots)
            raw_ids = saved.read(IDS, slots)
            found = np.isin(mapping, wanted) & (raw_ids != EMPTY)
            ids.update(zip(mapping[found].tolist(), raw_ids[found].tolist()))
    return [ids[row] for row in rows if row in ids]


def _tables_with_sorted_ids(catalog: TableCatalog) -> dict[str, Table]:
    tables = {}
    for key, table in catalog.tables.items():
        id_map = id_map_of(table)
        if id_map and id_map.is_sorted and not table.refusal:
            tables[key] = table
    return tables


def id_problems(catalog: TableCatalog, context: Context) -> Iterator[tuple[str, str]]:
    """Yields the key of each buffer that TorchRec would misread, and what is wrong with it."""
    for table in _tables_with_sorted_ids(catalog).values():
        saved = SavedIds(catalog, table, context)
        input_hash_size = table.record.input_hash_size
        for shard, slots in enumerate(saved.shards):
            ids = saved.read(IDS, slots)
            for name, problem in saved.problems(shard, ids, saved.read(MAPPING, slots)):
                yield table.kind.buffers[name], problem
            if input_hash_size is not None:
                problem = saved.misrouted_ids(shard, ids, input_hash_size)
                if problem:
                    yield table.kind.buffers[IDS], problem


def compare_by_id(a: TableCatalog, b: TableCatalog, context: Context) -> dict[str, str]:
    """Compares the managed-collision tables whose shards or id maps differ, so that only ids line up.

    Returns each of their keys with how it differs, or with an empty string if it does not.
    """
    differences = {}
    tables_b = _tables_with_sorted_ids(b)
    for key, table in _tables_with_sorted_ids(a).items():
        if key in tables_b:
            saved_a = SavedIds(a, table, context)
            saved_b = SavedIds(b, tables_b[key], context)
            if not _have_one_map(saved_a, saved_b):
                differences.update(_differences(a, b, saved_a, saved_b, context))
    context.reader.settle()
    return differences


def _have_one_map(a: SavedIds, b: SavedIds) -> bool:
    return a.edges == b.edges and all(np.array_equal(a.read(name), b.read(name)) for name in (IDS, MAPPING))


def _differences(
    a: TableCatalog, b: TableCatalog, saved_a: SavedIds, saved_b: SavedIds, context: Context
) -> dict[str, str]:
    buffers = saved_a.table.kind.buffers
    ids_a = saved_a.read(IDS)
    ids_b = saved_b.read(IDS)
    used_a = np.flatnonzero(ids_a != EMPTY)
    used_b = np.flatnonzero(ids_b != EMPTY)
    shared, in_a, in_b = np.intersect1d(ids_a[used_a], ids_b[used_b], return_indices=True)
    slots_a = used_a[in_a]
    slots_b = used_b[in_b]
    rows_a = saved_a.read(MAPPING)[slots_a].clip(0, saved_a.table.rows - 1)
    rows_b = saved_b.read(MAPPING)[slots_b].clip(0, saved_b.table.rows - 1)

    differences = {buffers[name]: "" for name in (MAPPING, SEGMENTS, IDS) if name in buffers}
    only_a = len(used_a) - len(shared)
    only_b = len(used_b) - len(shared)
    if only_a or only_b:
        differences[buffers[IDS]] = f"{counted(only_a, 'id is', 'ids are')} only in A, and {only_b:,} only in B"
    positions = dict.fromkeys(a.row_keys(saved_a.table), (rows_a, rows_b))
    positions.update({buffers[name]: (slots_a, slots_b) for name in saved_a.counters})
    for key, (at_a, at_b) in positions.items():
        if key in b.entries:
            count = (_digests(a.tensor(key), context)[at_a] != _digests(b.tensor(key), context)[at_b]).sum()
            differences[key] = f"it differs for {count:,} of {counted(len(shared), 'id')}" if count else ""
    return differences


def _digests(tensor: LazyTensor, context: Context) -> Array:
    """Returns 64 bits for each row, so that rows in different orders can be compared without holding them."""
    row_bytes = tensor.nbytes // tensor.shape[0]
    word = np.dtype(f"u{np.gcd(row_bytes, 4)}")
    factors = np.random.default_rng(0).integers(1 << 64, size=row_bytes // word.itemsize, dtype=np.uint64)
    factors |= np.uint64(1)  # odd, so that no change to one word goes unseen
    result = np.empty(tensor.shape[0], np.uint64)
    height = max(1, context.block_bytes // row_bytes)
    for start in range(0, len(result), height):
        box = Box.whole(tensor.shape).along(0, start, min(start + height, len(result)))
        words = raw_bytes(tensor.numpy(context, box)).view(word).reshape(-1, len(factors))
        result[start : start + height] = words @ factors
    return result
