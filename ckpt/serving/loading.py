"""`load_model`: builds a quantized, sharded copy of a model and fills it from a checkpoint."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.errors import UsageError
from ckpt.core.text import Overrides
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow
from ckpt.serving.checks import weights_of
from ckpt.serving.collections import child_path, collections_of
from ckpt.serving.contents import contents_for
from ckpt.serving.filling import Filler, dense_targets, table_targets
from ckpt.serving.placement import ModelPlacement
from ckpt.serving.served import ATTRIBUTE, HeldSave, Served, replaced
from ckpt.state.compat.inference import materialize
from ckpt.storage.location import PathLike, StorageOptions, locate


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
        device: By default the GPU, if there is one and the plan uses it.
        quantize: As for `convert`. The default is int8.
        prefix: What the checkpoint has in front of the model's keys, if that is ambiguous.
        strict: Whether an unused key under the prefix is an error. Otherwise it is a warning.
        sharders: These replace the default sharders of their module types.
        memory: The most memory to use for buffers, in bytes or as text such as "2GiB".
        workers: The number of threads.
        allow: Classes that a pickled value of the checkpoint may contain, besides the safe ones.
        storage_options: Passed on to fsspec.

    Raises:
        CheckpointError: If the checkpoint or the plan does not fit the model, or a weight is not finite.
    """
    checkpoint = Checkpoint(locate(path, storage_options), allow)
    resources = Resources.of(memory, workers).between(checkpoint.location)
    model = copy.deepcopy(model)
    collections = list(collections_of(model))
    placement = ModelPlacement(collections, plan, env, device)
    remainders = {collection.path: collection.remainder(placement.device) for collection in collections}
    model = replaced(model, remainders)
    _refuse_unsaved_meta_tensors(model)
    materialize(model, placement.device)

    dense = model.state_dict()
    configs = {key: collection.configs[name] for collection in collections for name, key in collection.keys.items()}
    with resources.context() as context:
        contents = contents_for(
            checkpoint, dense, configs, context, prefix=prefix, quantize=quantize or (), strict=strict
        )

    # The dense part comes first, because sharding copies the feature processors.
    filler = Filler(checkpoint, contents, resources, weights=weights_of(model))
    filler.fill(dense_targets(dense))
    model.load_state_dict({**dense, **contents.values})

    modules = {}
    targets = {}
    for collection in collections:
        bits = {name: contents.bits[key] for name, key in collection.keys.items()}
        module = placement.build(collection, bits, sharders)
        modules[collection.path] = collection.in_place_of_float(module)
        targets.update(table_targets(collection.keys, module, contents))
    filler.fill(targets)
    filler.finish()

    model = replaced(model, modules).eval().requires_grad_(False)
    keys = {collection.path: collection.keys for collection in collections}
    record = Served(remainders, keys, configs, dict(contents.bits), prefix, strict, HeldSave.of(checkpoint, contents))
    setattr(model, ATTRIBUTE, record)
    return model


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
