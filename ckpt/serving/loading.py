"""`load_model`."""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ckpt.core.arrays import Array
from ckpt.core.boxes import Box, tiles_exactly
from ckpt.core.catalog import Value
from ckpt.core.errors import CheckpointError, CheckpointWarning, UsageError, sentence, some
from ckpt.core.tensors import LazyTensor
from ckpt.core.text import Overrides
from ckpt.engine.filling import fill_units
from ckpt.engine.pool import run_units
from ckpt.engine.receipts import settle, total_stats
from ckpt.engine.resources import Resources
from ckpt.formats.checkpoint import Checkpoint
from ckpt.formats.codecs.unpickle import Allow
from ckpt.serving.collections import Collection, collections_of
from ckpt.serving.placement import Placement
from ckpt.serving.sources import Sources
from ckpt.state.compat.inference import materialize, quantized_shards
from ckpt.state.shards import LocalShard
from ckpt.state.tensors import LiveTensor
from ckpt.state.values import decode
from ckpt.storage.location import PathLike, StorageOptions, locate
from ckpt.tables.table import QBIAS, QSCALE
from ckpt.transforms.cast import overflow_notes


@torch.no_grad()
def load_model(
    model: nn.Module,
    path: PathLike,
    *,
    plan: Any = None,
    env: Any = None,
    device: torch.device | str | None = None,
    quantize: Overrides | None = None,
    prefix: str | None = None,
    strict: bool = True,
    sharders: Sequence[Any] = (),
    memory: int | str | None = None,
    workers: int | None = None,
    allow: Allow = (),
    storage_options: StorageOptions = None,
) -> nn.Module:
    """Returns a quantized copy of `model`, which is float and on the meta device, filled from `path` and in eval mode.

    `plan` is a TorchRec ShardingPlan; modules that it leaves out stay unsharded. `env` is a ShardingEnv, or
    `{"cpu": env, "cuda": env}`. Float tables are quantized as `quantize` says, by default to int8. `prefix` is what the
    checkpoint has in front of the model's keys, if that is ambiguous. `strict=False` turns the error for the
    checkpoint's unused keys into a warning. `sharders` replace the default ones of their module types.
    """
    checkpoint = Checkpoint(locate(path, storage_options), allow)
    resources = Resources.of(memory, workers).between(checkpoint.location)
    collections = list(collections_of(model := copy.deepcopy(model)))
    placement = Placement(collections, plan, env, device)
    model = _replaced(model, {collection.path: collection.remainder() for collection in collections})
    _materialize(model, placement.device)
    dense = model.state_dict()
    sources = Sources(checkpoint.catalog, collections, dense, prefix, quantize)
    _judge(checkpoint, sources, strict)
    # The dense part comes first, because sharding copies the feature processors.
    tensors = {key: LiveTensor.of(key, value) for key, value in dense.items() if isinstance(value, torch.Tensor)}
    _fill(checkpoint, sources, tensors, resources)
    values = {
        key: decode(value, checkpoint.allow) for key, value in sources.entries.items() if isinstance(value, Value)
    }
    model.load_state_dict({**dense, **values})
    modules, tables = {}, dict[str, LiveTensor]()
    for collection in collections:
        module = placement.build(collection, {name: sources.bits[k] for name, k in collection.keys.items()}, sharders)
        modules[collection.path] = collection.in_place_of_float(module)
        tables.update(_table_targets(collection, module, sources))
    _fill(checkpoint, sources, tables, resources)
    for note in sources.notes:
        if note.kind in ("cast", "diverged"):
            warnings.warn(str(note), CheckpointWarning, stacklevel=3)
    return _replaced(model, modules).eval().requires_grad_(False)


def _replaced(model: nn.Module, modules: Mapping[str, nn.Module]) -> nn.Module:
    for path, module in modules.items():
        if path:
            model.set_submodule(path, module)
    return modules.get("", model)


def _materialize(model: nn.Module, device: torch.device) -> None:
    """Refuses what would be left without values, since no state dict holds it."""
    saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
    for path, module in model.named_modules():
        for name, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
            if isinstance(value, torch.Tensor) and value.is_meta and id(value) not in saved:
                raise UsageError(
                    f"{f'{path}.{name}'.lstrip('.')!r} is on the meta device, and no checkpoint holds it. "
                    "Create it on a real device."
                )
    materialize(model, device)


def _judge(checkpoint: Checkpoint, sources: Sources, strict: bool) -> None:
    sources.notes += checkpoint.divergence(sources.catalog.entries)
    problems = sources.problems[:10]
    if (unused := sources.unused()) and strict:
        problems.append(f"nothing in the model takes {some(unused)} (strict=False skips them)")
    if problems:
        raise CheckpointError(f"Cannot serve {checkpoint.location}: {sentence(problems)}")
    if unused:
        warnings.warn(f"Nothing in the model takes {some(unused)}.", CheckpointWarning, stacklevel=4)


class _Repeated(LiveTensor):
    """Each column block of a table has its own copy of the rows' scales and biases."""

    @property
    def boxes(self) -> list[Box]:
        return list(dict.fromkeys(super().boxes))

    def view(self, box: Box) -> Array | None:
        return None


def _table_targets(collection: Collection, module: Any, sources: Sources) -> Iterator[tuple[str, LiveTensor]]:
    shards: dict[str, list[LocalShard]] = {}
    for name, (row, column), (weight, scale, bias) in quantized_shards(module):
        key = collection.keys[name]
        shards.setdefault(key, []).append(LocalShard.at((row, column * sources.bits[key] // 8), weight))
        for suffix, tensor in ((QSCALE, scale), (QBIAS, bias)):
            shards.setdefault(key + suffix, []).append(LocalShard.at((row, 0), tensor))
    for key in (key + suffix for key in collection.keys.values() for suffix in ("", QSCALE, QBIAS)):
        source, own = sources.entries[key], shards.get(key, [])
        assert isinstance(source, LazyTensor)
        if not tiles_exactly(list({shard.box for shard in own if shard.box.numel}), source.shape):
            raise UsageError(f"The shards that were built for {key!r} do not cover it. Check the plan and the sharder.")
        yield key, _Repeated(own[0].tensor.dtype, source.shape, own)


def _fill(checkpoint: Checkpoint, sources: Sources, targets: Mapping[str, LiveTensor], resources: Resources) -> None:
    pairs = ((key, source, targets[key]) for key, source in sources.entries.items() if key in targets)
    units = fill_units((key, source, target) for key, source, target in pairs if isinstance(source, LazyTensor))
    receipts = list(run_units(units, resources).values())
    with resources.context() as context:
        settle(receipts, checkpoint.source.stored_tensors(), context)
    sources.notes += overflow_notes(total_stats(receipts))
