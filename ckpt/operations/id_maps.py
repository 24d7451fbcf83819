"""What `inspect`, `verify` and `diff` ask of managed-collision tables."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ckpt.core.arrays import Array, raw_bytes
from ckpt.core.boxes import Box
from ckpt.core.context import Context
from ckpt.core.errors import DamagedError, MissingFileError
from ckpt.core.tensors import LazyTensor
from ckpt.tables.table import IDENTITIES, IDS, MAPPING, SEGMENTS, Table, TableCatalog
from ckpt.transforms.saved_ids import EMPTY, SavedIds


@dataclass(frozen=True)
class Fullness:
    ids: int
    room: int


def fullness(catalog: TableCatalog, table: Table, context: Context) -> list[Fullness] | None:
    if not table.id_map or table.obstacle:
        return None
    name, empty, reserved = (IDENTITIES, -1, 0) if table.id_map.is_hashed else (IDS, EMPTY, 1)
    saved = SavedIds(catalog, table, context)
    try:
        return [Fullness(int((saved.read(name, s) != empty).sum()), len(s) - reserved) for s in saved.shards]
    except (DamagedError, MissingFileError):
        return None  # the rest of a damaged checkpoint is still worth seeing


def _sorted_maps(catalog: TableCatalog) -> dict[str, Table]:
    return {key: t for key, t in catalog.tables.items() if t.id_map and t.id_map.is_sorted and not t.obstacle}


def id_problems(catalog: TableCatalog, context: Context) -> Iterator[tuple[str, str]]:
    """The key, and what is wrong with it."""
    for table in _sorted_maps(catalog).values():
        assert table.id_map
        saved, size = SavedIds(catalog, table, context), table.record.input_hash_size
        for shard, slots in enumerate(saved.shards):
            ids = saved.read(IDS, slots)
            for name, problem in saved.problems(shard, ids, saved.read(MAPPING, slots)):
                yield table.id_map.keys[name], problem
            if size is not None and (problem := saved.strangers(shard, ids, size)):
                yield table.id_map.keys[IDS], problem


def compare_by_id(a: TableCatalog, b: TableCatalog, context: Context) -> dict[str, str]:
    """For tables on different shards, where only an id's values mean something: key -> how it differs, if it does."""
    result, others = {}, _sorted_maps(b)
    for key, table in _sorted_maps(a).items():
        if key in others:
            x, y = SavedIds(a, table, context), SavedIds(b, others[key], context)
            if x.edges != y.edges:
                result.update(_differences(a, b, x, y, context))
    context.reader.settle()
    return result


def _differences(a: TableCatalog, b: TableCatalog, x: SavedIds, y: SavedIds, context: Context) -> dict[str, str]:
    assert x.table.id_map
    keys, ids = x.table.id_map.keys, [x.read(IDS), y.read(IDS)]
    used = [np.flatnonzero(own != EMPTY) for own in ids]
    shared, *places = np.intersect1d(ids[0][used[0]], ids[1][used[1]], return_indices=True)
    slots = [own[place] for own, place in zip(used, places)]
    rows = [side.read(MAPPING)[own].clip(0, side.table.rows - 1) for side, own in zip((x, y), slots)]
    only = [len(own) - len(shared) for own in used]
    result = {keys[name]: "" for name in (MAPPING, SEGMENTS) if name in keys}
    result[keys[IDS]] = f"{only[0]:,} ids are only in A, and {only[1]:,} only in B" * any(only)
    orders = {**dict.fromkeys(a.row_keys(x.table), rows), **{keys[name]: slots for name in x.counters}}
    for key, (left, right) in orders.items():
        if key in b.entries:
            count = (_digests(a.tensor(key), context)[left] != _digests(b.tensor(key), context)[right]).sum()
            result[key] = f"it differs for {count:,} of {len(shared):,} ids" * bool(count)
    return result


def _digests(tensor: LazyTensor, context: Context) -> Array:
    """64 bits for each row, so that rows in different orders can be compared without holding them."""
    row_bytes = tensor.nbytes // tensor.shape[0]
    word = np.dtype(f"u{np.gcd(row_bytes, 4)}")
    factors = np.random.default_rng(0).integers(1 << 64, size=row_bytes // word.itemsize, dtype=np.uint64)
    factors |= np.uint64(1)  # odd, so that no change to one word goes unseen
    result, height = np.empty(tensor.shape[0], np.uint64), max(1, context.block_bytes // row_bytes)
    for start in range(0, len(result), height):
        box = Box.whole(tensor.shape).along(0, start, min(start + height, len(result)))
        words = raw_bytes(tensor.numpy(context, box)).view(word).reshape(-1, len(factors))
        result[start : start + height] = words @ factors
    return result
