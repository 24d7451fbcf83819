"""`load_model`: builds a quantized, sharded copy of a model and fills it from a checkpoint."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ckpt.core.arrays import Array
from ckpt.core.boxes import Box, tiles_exactly
from ckpt.core.errors import CheckpointWarning, UsageError
from ckpt.core.notes import Note
from ckpt.core.text import Overrides
from ckpt.engine.filling import fill_units
from ckpt.engine.pool import run_units
from ckpt.engine.receipts import settle, total_stats
from ckpt.engine.resources import Resources
from ckpt.formats.checkpoint import Checkpoint
from ckpt.formats.codecs.unpickle import Allow
from ckpt.serving.collections import Collection, child_path, collections_of
from ckpt.serving.contents import Contents, contents_for
from ckpt.serving.placement import Placement
from ckpt.state.compat.inference import materialize, quantized_shards
from ckpt.state.devices import wait_for
from ckpt.state.shards import LocalShard
from ckpt.state.tensors import LiveTensor
from ckpt.state.transfers import devices_of, live_fill, resources_for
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
    """Returns a quantized copy of a model, filled from a checkpoint and in eval mode.

    Args:
        model: The float, unsharded model, with its tables on the meta device. It is left as it is.
        path: An export, or a training checkpoint whose tables are then quantized on the way.
        plan: A TorchRec ShardingPlan. Modules that it leaves out stay unsharded.
        env: A ShardingEnv, or `{"cpu": env, "cuda": env}`.
        device: Where the model runs. By default it is the GPU, if there is one and the plan places anything on it.
        quantize: `[TABLE=]int8` or `[TABLE=]int4` strings, or a mapping. The default is int8.
        prefix: What the checkpoint has in front of the model's keys, if that is ambiguous.
        strict: Whether a key under the prefix that the model does not take is an error, and not a warning.
        sharders: These replace the default sharders of their module types.
        memory: The most memory to use for buffers, in bytes or as text such as "2GiB".
        workers: The number of threads.
        allow: Classes that a pickled value of the checkpoint may contain, besides the safe ones.
        storage_options: Passed on to fsspec.

    Raises:
        CheckpointError: If the checkpoint or the plan does not fit the model. The message names the cause and the fix.
    """
    checkpoint = Checkpoint(locate(path, storage_options), allow)
    resources = Resources.of(memory, workers).between(checkpoint.location)
    model = copy.deepcopy(model)
    collections = list(collections_of(model))
    placement = Placement(collections, plan, env, device)
    model = _replaced(model, {collection.path: collection.remainder() for collection in collections})
    _refuse_unsaved_meta_tensors(model)
    materialize(model, placement.device)

    dense = model.state_dict()
    configs = {key: collection.configs[name] for collection in collections for name, key in collection.keys.items()}
    with resources.context() as context:
        contents = contents_for(
            checkpoint, dense, configs, context, prefix=prefix, quantize=quantize or (), strict=strict
        )

    # The dense part comes first, because sharding copies the feature processors.
    targets = {key: LiveTensor.of(key, value) for key, value in dense.items() if isinstance(value, torch.Tensor)}
    notes = contents.notes + _fill(checkpoint, contents, targets, resources)
    values = {key: decode(value, checkpoint.allow) for key, value in contents.values.items()}
    model.load_state_dict({**dense, **values})

    modules = {}
    targets = {}
    for collection in collections:
        bits = {name: contents.bits[key] for name, key in collection.keys.items()}
        module = placement.build(collection, bits, sharders)
        modules[collection.path] = collection.in_place_of_float(module)
        targets.update(_table_targets(collection, module, contents))
    notes += _fill(checkpoint, contents, targets, resources)

    wait_for(devices_of(targets.values()))
    for note in notes:
        if note.kind in ("cast", "diverged", "rerouted", "unchecked"):
            warnings.warn(str(note), CheckpointWarning, stacklevel=3)
    return _replaced(model, modules).eval().requires_grad_(False)


def _replaced(model: nn.Module, modules: Mapping[str, nn.Module]) -> nn.Module:
    """Returns the model with other modules at these paths. The empty path stands for the model itself."""
    for path, module in modules.items():
        if path:
            model.set_submodule(path, module)
    return modules.get("", model)


def _refuse_unsaved_meta_tensors(model: nn.Module) -> None:
    """Refuses what would be left without values, since no state dict holds it."""
    saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
    for path, module in model.named_modules():
        for name, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
            if isinstance(value, torch.Tensor) and value.is_meta and id(value) not in saved:
                raise UsageError(
                    f"{child_path(path, name)!r} is on the meta device, and no checkpoint holds it. "
                    "Create it on a real device."
                )


class _Repeated(LiveTensor):
    """A tensor in which several shards may hold one box: each column block has a copy of its rows' scales."""

    @property
    def boxes(self) -> list[Box]:
        return list(dict.fromkeys(super().boxes))

    def view(self, box: Box) -> Array | None:
        return None


def _table_targets(collection: Collection, module: Any, contents: Contents) -> dict[str, LiveTensor]:
    """Returns the memory of a quantized module's weights, scales and biases, by their keys."""
    shards: dict[str, list[LocalShard]] = {}
    for key in collection.keys.values():
        for suffix in ("", QSCALE, QBIAS):
            shards[key + suffix] = []
    for name, (row, column), (weight, scale, bias) in quantized_shards(module):
        key = collection.keys[name]
        first_byte = column * contents.bits[key] // 8
        shards[key].append(LocalShard.at((row, first_byte), weight))
        shards[key + QSCALE].append(LocalShard.at((row, 0), scale))
        shards[key + QBIAS].append(LocalShard.at((row, 0), bias))

    targets: dict[str, LiveTensor] = {}
    for key, own in shards.items():
        shape = contents.tensors[key].shape
        boxes = {shard.box for shard in own if shard.box.numel}
        if not tiles_exactly(list(boxes), shape):
            raise UsageError(f"The shards that were built for {key!r} do not cover it. Check the plan and the sharder.")
        targets[key] = _Repeated(own[0].tensor.dtype, shape, own)
    return targets


def _fill(
    checkpoint: Checkpoint, contents: Contents, targets: Mapping[str, LiveTensor], resources: Resources
) -> list[Note]:
    """Fills the targets and checks what was read. Returns a note for each tensor whose values overflow its dtype."""
    fills = [live_fill(source, targets[key]) for key, source in contents.tensors.items() if key in targets]
    devices = devices_of(targets.values())
    wait_for(devices)  # the kernels that initialize the targets must not overwrite what is loaded
    resources = resources_for(devices, resources)
    receipts = list(run_units(fill_units(fills, resources), resources).values())
    with resources.context() as context:
        settle(receipts, checkpoint.source.stored_tensors(), context)
    return overflow_notes(total_stats(receipts))
