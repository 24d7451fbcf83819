"""Finds the tables among a catalog's keys, and the optimizer state of each."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from msgspec import structs

from ckpt.core.boxes import Shape, cut_dims
from ckpt.core.catalog import Catalog
from ckpt.core.errors import some
from ckpt.core.text import format_shape
from ckpt.core.topology import Topology
from ckpt.tables import sharding as types
from ckpt.tables.id_maps import with_id_maps
from ckpt.tables.infer import infer_shardings
from ckpt.tables.owners import FUSED_STATE, states_by_table
from ckpt.tables.table import Form, State, Table, TableCatalog, TableRecord

_WEIGHT = re.compile(r"(?:^|\.)(?:embedding_bags|embeddings|embedding_modules|embedding_tables)\.[^.]+\.weight$")
# Feature-processed and managed-collision modules hold their tables in a child, but are planned as a whole.
_INNER_COLLECTION = re.compile(r"(^|\.)_embedding_(module|bag_collection|collection)$")


def recognize(catalog: Catalog, topology: Topology, known: Mapping[str, Table] | None = None) -> TableCatalog:
    """`known` holds the tables that a manifest or a live model describes. The others are inferred."""
    tensors = catalog.tensors()
    tables = {k: t for k, t in (known or {}).items() if k in tensors and tensors[k].shape[:1] == (t.rows,)}
    # A fused optimizer's keys give away a table under any name, so modules of users' own are found too.
    fused = {tuple(match[1].split(".")[-3:]) for key in tensors if (match := FUSED_STATE.match(key))}
    weights = {
        key: tensor
        for key, tensor in tensors.items()
        if key not in tables and len(tensor.shape) == 2 and tensor.nbytes and _is_weight(key, fused)
    }
    shardings, seen = infer_shardings(weights, topology.world_size)
    records = {key: record_for(key, str(catalog.paths[key][-1])) for key in weights}
    for key, record in distinct(records, [table.record for table in tables.values()]).items():
        tables[key] = Table(key, record, shardings[key], seen, inferred=True)
    result = TableCatalog(dict(catalog.entries), dict(catalog.paths), list(catalog.notes), topology if known else seen)
    states = states_by_table(result, tables)
    pruning = [key for key in tensors if "_itep_module" in key]
    found = (_with_states(tables[key], states.get(key, []), result) for key in tensors if key in tables)
    for table in with_id_maps(found, tensors):
        result.tables[table.key] = replace(table, obstacle=table.obstacle or _obstacle(table, result, pruning))
    owned = result.table_keys()
    for key, tensor in tensors.items():
        if key not in owned and len(tensor.shards) > 1:
            result.sharded_dense[key] = min(cut_dims([shard.box for shard in tensor.shards], tensor.shape), default=0)
    return result


def _is_weight(key: str, fused: set[tuple[str, ...]]) -> bool:
    return bool(_WEIGHT.search(key)) or (key.endswith(".weight") and tuple(key.split(".")[-3:]) in fused)


def record_for(key: str, parameter: str) -> TableRecord:
    """The names that a TorchRec plan uses, from the weight's key and its name within the model."""
    return TableRecord(_INNER_COLLECTION.sub("", ".".join(parameter.split(".")[:-3])), key.split(".")[-2])


def distinct(records: Mapping[str, TableRecord], taken: Iterable[TableRecord] = ()) -> dict[str, TableRecord]:
    """A plan knows a table by its module and name. Where two share both, their modules get more of the key."""
    result, others = dict(records), list(taken)
    for dropped in (3, 2):  # segments: the container's name is kept only if that is all they differ in
        counts = Counter((record.module, record.name) for record in (*result.values(), *others))
        shared = {module for (module, _), count in counts.items() if count > 1}
        for key in [key for key, record in result.items() if record.module in shared]:
            module = _INNER_COLLECTION.sub("", ".".join(key.split(".")[:-dropped]))
            result[key] = structs.replace(result[key], module=module)
    return result


def with_distinct_names(tables: Mapping[str, Table]) -> dict[str, Table]:
    records = distinct({key: table.record for key, table in tables.items()})
    return {key: t if t.record is records[key] else replace(t, record=records[key]) for key, t in tables.items()}


def _with_states(table: Table, states: list[State], catalog: TableCatalog) -> Table:
    shapes = {state: catalog.tensor(state.key).shape for state in states}
    if table.inferred:
        table = replace(table, sharding=_refined(table, shapes, catalog))
    return replace(table, states=tuple(replace(s, form=form_of(s, shape, table)) for s, shape in shapes.items()))


def _refined(table: Table, shapes: Mapping[State, Shape], catalog: TableCatalog) -> types.TableSharding:
    """What the optimizer state shows and the weight's chunks do not."""
    sharding = table.sharding
    if shapes and not any(state.fused for state in shapes):
        if sharding.sharding_type == types.TABLE_WISE:
            return types.TableSharding(types.DATA_PARALLEL, sharding.shape)
        return structs.replace(sharding, compute_kernel=types.DENSE)
    flat = next((shape[0] for s, shape in shapes.items() if len(shape) == 1 and s.name != "iter"), 0)
    blocks, rest = divmod(flat, table.rows)
    if sharding.sharding_type == types.TABLE_WISE and blocks > 1 and not rest and table.dim % blocks == 0:
        catalog.note("inferred", table.full_name, f"its row-wise state has {blocks} column blocks, taken to be equal")
        widths = (table.dim // blocks,) * blocks
        return types.TableSharding(types.COLUMN_WISE, sharding.shape, widths, ranks=sharding.ranks * blocks)
    return sharding


def form_of(state: State, shape: Shape, table: Table) -> Form:
    if shape == table.sharding.shape:
        return Form.ELEMENT_WISE
    if state.fused and state.name == "iter" and len(shape) == 1:
        return Form.PER_SHARD
    if state.fused and shape == (table.rows * len(table.sharding.widths),):
        return Form.ROW_WISE
    if not state.fused and shape == (table.rows, 1):
        return Form.COLUMN
    return Form.SCALAR if shape == () or (shape == (1,) and not state.fused) else Form.UNKNOWN


def _obstacle(table: Table, catalog: TableCatalog, pruning: list[str]) -> str:
    if f"{table.key}_id" in catalog.entries or f"{table.key.removesuffix('weight')}bucket" in catalog.entries:
        return "it is a virtual table, whose rows are found through stored ids and buckets"
    if table.sharding.kernel in types.UNMOVABLE_KERNELS:
        return f"it runs on the {table.sharding.kernel} kernel (an SSD, virtual or dynamic table)"
    if table.id_map and not (table.id_map.is_sorted or table.id_map.is_hashed):
        return f"its managed-collision module is of an unknown kind, with the buffers {some(table.id_map.keys)}"
    module = ".".join(table.key.split(".")[:-4])
    for key in pruning:
        if key.startswith(module) and table.name in key.split(".") and "._embedding_" in f".{table.key}":
            return f"it is a pruned (ITEP) table, whose rows are found through {key!r}"
    for state in table.states:
        if state.form is Form.UNKNOWN:
            return (
                f"its optimizer state {state.key!r} has shape {format_shape(catalog.tensor(state.key).shape)}, which "
                "does not line up with it (of a sharded table on the dense kernel, stock DCP keeps one rank's state)"
            )
    return ""
