"""Finds the buffers through which a managed-collision table's rows are looked up."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from msgspec import structs

from ckpt.core.tensors import LazyTensor
from ckpt.tables.sharding import DATA_PARALLEL, ROW_WISE
from ckpt.tables.table import IdMap, Table

_BUFFER = re.compile(r"(?s)(.*?)(?:[^.]+\.)?_managed_collision_modules\.([^.]+)\.(.+)")


def is_id_map_key(key: str) -> bool:
    return "._managed_collision_modules." in f".{key}"


def follows_ids(key: str) -> bool:
    """Whether its rows are in the order of an id map, as the key alone shows."""
    return is_id_map_key(key) or "._embedding_module." in f".{key}"


def with_id_maps(tables: Iterable[Table], tensors: Mapping[str, LazyTensor]) -> list[Table]:
    found: dict[str, dict[str, dict[str, str]]] = {}  # table -> the prefix of the module around both -> buffer -> key
    for key in filter(is_id_map_key, tensors):
        if match := _BUFFER.fullmatch(key):
            found.setdefault(match[2], {}).setdefault(match[1], {})[match[3]] = key
    result = []
    for table in tables:
        owners = [owner for owner in found.get(table.name, ()) if _is_child(table.key, owner)]
        result.append(_with_id_map(table, IdMap(found[table.name][max(owners, key=len)]), tensors) if owners else table)
    return result


def _is_child(key: str, owner: str) -> bool:
    return key.startswith(owner) and key.removeprefix(owner).count(".") <= 3


def _with_id_map(table: Table, id_map: IdMap, tensors: Mapping[str, LazyTensor]) -> Table:
    shapes = [tensors[key].shape[:1] for key in id_map.per_slot.values()]
    if len(table.sharding.widths) > 1 or any(shape != (table.rows,) for shape in shapes):
        return replace(table, obstacle="it is a managed-collision table whose id map does not line up with its rows")
    # TorchRec shards these in one way only, whatever the chunks suggest.
    is_guess = table.inferred and table.sharding.sharding_type != DATA_PARALLEL
    sharding = structs.replace(table.sharding, sharding_type=ROW_WISE) if is_guess else table.sharding
    return replace(table, id_map=id_map, sharding=sharding)
