"""Reads a checkpoint for a served model, and refuses one that would leave a part of the model unloaded."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.errors import CheckpointError, CheckpointWarning, sentence, some
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.catalog import Value
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.text import Overrides
from ckpt.live.values import decode
from ckpt.serving.extra_state import read_extra_state, saved_extra_states
from ckpt.serving.layout import find_prefix, quantize_for_serving, served_layout, with_servable_tables
from ckpt.state.compat.served_ids import is_only_for_training
from ckpt.tables.keys import KeyPairs, top_names
from ckpt.tables.table import QBIAS, QSCALE, Table
from ckpt.transforms.adapt.leftovers import leftover_problems
from ckpt.transforms.adapt.to_layout import adapt

_MAX_PROBLEMS = 10
_CALLER_OF_LOAD_MODEL = 4  # the stack level beyond `contents_for`, `load_model` and its decorator


@dataclass(frozen=True)
class ModelContents:
    """What a checkpoint holds for a model, by the model's own keys.

    Attributes:
        tensors: The dense tensors, and the weights, scales and biases of the tables, in the checkpoint's order.
        values: The entries that are not tensors, such as a module's extra state.
        bits: The bits of each table, by the key of its weight.
        notes: What is not exact about them.
        unused: The keys under the prefix that the model does not take.
        floats: The tables that are quantized on the way and keep their rows, by the key of their weight.
        saved_keys: The checkpoint's key for each tensor that is taken from it row for row, `floats` included.
    """

    tensors: Mapping[str, LazyTensor]
    values: Mapping[str, Any]
    bits: Mapping[str, int]
    notes: list[Note]
    unused: list[str]
    floats: Mapping[str, Table]
    saved_keys: Mapping[str, str]


def contents_for(
    checkpoint: Checkpoint,
    dense: Mapping[str, Any],
    configs: Mapping[str, Any],
    context: Context,
    *,
    prefix: str | None,
    quantize: Overrides,
    strict: bool,
    built_bits: Mapping[str, int] | None = None,
) -> ModelContents:
    """Returns the checkpoint's contents, adapted to a model.

    Args:
        checkpoint: An export or a training checkpoint.
        dense: The model's state dict without its tables.
        configs: The config of each of its tables, by the key of the weight.
        context: For reading small tensors.
        prefix: What the checkpoint has in front of the model's keys, or None to have it found.
        quantize: The bits for float tables.
        strict: Whether an unused key of the model's is an error, and not a warning.
        built_bits: The bits of each table by the key of its weight, if the model has been built already.
    """
    prefix = find_prefix(checkpoint.catalog, [*configs, *dense]) if prefix is None else f"{prefix}.".lstrip(".")
    dense = {prefix + key: value for key, value in dense.items()}
    configs = {prefix + key: config for key, config in configs.items()}
    scales = [key + suffix for key in configs for suffix in (QSCALE, QBIAS)]
    index = KeyPairs(checkpoint.catalog.entries, [*configs, *scales, *dense], top_names(checkpoint.catalog.paths))
    # Without a prefix, only what lies under one of the model's own names is the model's.
    roots = [prefix.rstrip(".")] if prefix else dict.fromkeys(key.partition(".")[0] for key in (*configs, *dense))
    own = dict.fromkeys(key for root in roots for key in index.saved_below(root))
    catalog, table_notes = with_servable_tables(checkpoint.catalog, index, configs, own)
    built = {prefix + key: count for key, count in (built_bits or {}).items()}
    catalog, bits, notes = quantize_for_serving(catalog, index, configs, quantize, built)
    layout = served_layout(dense, configs, bits)
    adapted = adapt(catalog, layout, context)

    problems = list(adapted.problems)
    missing = list(adapted.missing)
    unused = set(adapted.unused)
    values = {}
    extra_states = saved_extra_states(checkpoint, dense)
    for key in dense:
        if key in layout.tensors:
            continue
        if key in extra_states:
            unused.difference_update(leaf.key for leaf in extra_states[key].leaves)
            values[key.removeprefix(prefix)] = read_extra_state(extra_states[key], dense[key], checkpoint, context)
            continue
        saved = index.saved_key(key)
        if saved is None:
            missing.append(key)
            continue
        unused.discard(saved)
        entry = catalog.entries[saved]
        if isinstance(entry, Value):
            values[key.removeprefix(prefix)] = decode(entry, checkpoint.allow)
        else:
            problems.append(f"{key!r} is a plain value here, and a tensor in the checkpoint")

    stray = [key for key in own if key in unused and not is_only_for_training(key)]
    problems = problems[:_MAX_PROBLEMS]
    problems += leftover_problems(missing, stray if strict else [], stray, is_serving=True)
    if problems:
        raise CheckpointError(f"Cannot serve {checkpoint.location}: {sentence(problems)}")
    if stray:
        message = f"Nothing in the model takes {some(stray)}."
        warnings.warn(message, CheckpointWarning, stacklevel=_CALLER_OF_LOAD_MODEL)

    tensors = {key: tensor for key, tensor in adapted.catalog.tensors().items() if key in layout.tensors}
    copy_notes = checkpoint.one_copy_of(key for key in catalog.entries if key not in unused)
    floats = {}
    saved_keys = {}
    for key, tensor in tensors.items():
        saved = index.saved_key(key) or ""
        if tensor is checkpoint.catalog.entries.get(saved):
            saved_keys[key.removeprefix(prefix)] = saved
        elif key in configs and tensor is catalog.entries[saved]:  # quantized here, and not adapted
            saved_keys[key.removeprefix(prefix)] = saved
            floats[key.removeprefix(prefix)] = checkpoint.catalog.tables[saved]
    return ModelContents(
        tensors={key.removeprefix(prefix): tensor for key, tensor in tensors.items()},
        values=values,
        bits={key.removeprefix(prefix): count for key, count in bits.items()},
        notes=[*table_notes, *notes, *adapted.notes, *copy_notes],
        unused=stray,
        floats=floats,
        saved_keys=saved_keys,
    )
