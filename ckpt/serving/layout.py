"""What a served model asks of a checkpoint: its dense entries as they are, and its tables in quantized form."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from ckpt.core.arrays import BYTE, dtype_named, is_float
from ckpt.core.errors import CheckpointError, some
from ckpt.core.notes import Note
from ckpt.core.text import Overrides
from ckpt.live.tensors import numpy_dtype
from ckpt.tables.keys import KeyPairs, top_names, unwrapped
from ckpt.tables.kinds.managed_collision import ManagedCollision, id_map_of
from ckpt.tables.kinds.pruned import Pruned
from ckpt.tables.layout import TargetLayout, TensorSpec
from ckpt.tables.table import QBIAS, QSCALE, Plain, Table, TableCatalog, refuse
from ckpt.transforms.rows.quantize import chosen_bits, quantize

_DEFAULT_BITS = 8
_UNMAPPED = "its id map lies outside the served model, which must be given the numbers of rows and not raw ids"


def find_prefix(catalog: TableCatalog, model_keys: Collection[str]) -> str:
    """Returns what the checkpoint has in front of the model's keys: the prefix under which most of them are found."""
    wanted = {unwrapped(key) for key in model_keys}
    counts: Counter[str] = Counter()
    own_names = top_names(catalog.paths)
    for name in {unwrapped(key, own_names) for key in catalog.entries}:
        prefix = ""
        for segment in name.split("."):
            if name.removeprefix(prefix) in wanted:
                counts[prefix] += 1
            prefix += f"{segment}."
    most = max(counts.values(), default=0)
    best = sorted(prefix for prefix, count in counts.items() if count == most)
    if len(best) > 1:
        names = some(repr(prefix.rstrip(".")) for prefix in best)
        raise CheckpointError(f"The checkpoint holds this model several times, under {names}. Choose one with prefix=.")
    return best[0] if best else ""


def quantize_for_serving(
    catalog: TableCatalog, index: KeyPairs, configs: Mapping[str, Any], choices: Overrides, built: Mapping[str, int]
) -> tuple[TableCatalog, dict[str, int], list[Note]]:
    """Returns the catalog with the model's float tables quantized, the bits of each of the model's tables, and notes.

    Args:
        catalog: An export or a training checkpoint.
        index: Pairs its keys with the model's.
        configs: The config of each of the model's tables, by the key of its weight, with the checkpoint's prefix.
        choices: The `quantize` argument of `load_model`.
        built: The bits that tables of the model have already, by the same keys as `configs`.

    Raises:
        CheckpointError: If a table was exported with other bits or columns than are asked for.
    """
    chosen = chosen_bits(catalog, choices)
    bits = dict.fromkeys(configs, _DEFAULT_BITS)
    floats = {}
    for key, config in configs.items():
        table = catalog.tables.get(index.saved_key(key) or "")
        if table is None:
            continue
        if is_float(catalog.tensor(table.key).dtype):
            bits[key] = built.get(key) or chosen.get(table.key, _DEFAULT_BITS)
            floats[table.key] = bits[key]
        else:
            bits[key] = _exported_bits(table, config, built.get(key) or chosen.get(table.key))
    catalog, notes = quantize(catalog, floats)
    return catalog, bits, notes


def with_servable_tables(
    catalog: TableCatalog, index: KeyPairs, wanted: Collection[str], own: Collection[str]
) -> tuple[TableCatalog, list[Note]]:
    """Returns the catalog with plain tables for those whose rows the model is to look up by their numbers.

    Args:
        catalog: An export or a training checkpoint.
        index: Pairs its keys with the model's.
        wanted: The keys of the model's tables, with the checkpoint's prefix.
        own: The checkpoint's keys that belong to the model, whether it takes them or not.

    Raises:
        CheckpointError: If the model would not find the row of an id.
    """
    tables = dict(catalog.tables)
    notes = []
    for key in wanted:
        table = catalog.tables.get(index.saved_key(key) or "")
        if table is None:
            continue
        buffers = table.kind.buffers.values()
        has_id_map = any(index.live_key(buffer) for buffer in buffers)
        maps_ids = isinstance(table.kind, (ManagedCollision, Pruned))
        if maps_ids and not any(buffer in own for buffer in buffers):
            # In training too, this part of the model was given the numbers of rows.
            table = replace(table, kind=Plain())
            notes.append(Note("unchecked", table.full_name, _UNMAPPED))
        elif isinstance(table.kind, Pruned) and has_id_map and len(table.heights) == 1:
            table = replace(table, kind=Plain())  # its addresses count from the first row of the whole table
        refuse(table, table.refusal)
        if id_map_of(table) and not has_id_map:
            refuse(table, "it is a managed-collision table, and the model has no id map to find its rows")
        tables[table.key] = table
    return replace(catalog, tables=tables), notes


def _exported_bits(table: Table, config: Any, asked: int | None) -> int:
    """Returns the bits of a table that is quantized already. Without a record of them, its width in bytes tells."""
    recorded = table.record.bits
    for bits in (8, 4):
        if recorded in (None, bits) and asked in (None, bits) and table.dim * 8 == config.embedding_dim * bits:
            return bits
    saved = f"{table.rows}x{table.dim} bytes"
    if recorded:
        saved += f" of int{recorded}"
    wanted = f"{config.num_embeddings}x{config.embedding_dim} values"
    if asked:
        wanted += f" of int{asked}"
    raise CheckpointError(
        f"{table.key!r} was exported as {saved}, and the model needs {wanted}. Export it again for this model."
    )


def served_layout(dense: Mapping[str, Any], configs: Mapping[str, Any], bits: Mapping[str, int]) -> TargetLayout:
    """Returns the layout of a model's dense tensors, and of the weights, scales and biases of its quantized tables."""
    tensors = {}
    for key, config in configs.items():
        rows = config.num_embeddings
        tensors[key] = TensorSpec((rows, config.embedding_dim * bits[key] // 8), BYTE)
        for suffix in (QSCALE, QBIAS):
            tensors[key + suffix] = TensorSpec((rows, 1), dtype_named("float16"))
    of_tables = frozenset(tensors)  # `with_servable_tables` has judged them
    for key, value in dense.items():
        if isinstance(value, torch.Tensor):
            tensors[key] = TensorSpec(tuple(value.shape), numpy_dtype(value.dtype))
    return TargetLayout(tensors=tensors, by_position=of_tables)
