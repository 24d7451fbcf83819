"""`update_model`: brings a served model to another checkpoint, in place."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.errors import CheckpointError, UsageError
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow
from ckpt.serving.collections import quantized_in
from ckpt.serving.contents import contents_for
from ckpt.serving.filling import Filler, table_targets
from ckpt.serving.served import ATTRIBUTE, Served, replaced
from ckpt.state.compat.inference import empty_caches, processor_copies
from ckpt.storage.location import PathLike, StorageOptions, locate


@torch.no_grad()
def update_model(
    model: nn.Module,
    path: PathLike,
    *,
    lock: AbstractContextManager[object] | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    allow: Allow = (),
    storage_options: StorageOptions = None,
) -> None:
    """Gives a served model the values that a fresh `load_model` of this checkpoint would.

    If a chain of deltas leads there from the save that the model holds, it reads only those. Otherwise it reads
    everything twice: to check it, and to load it.

    Args:
        model: What `load_model` has returned. It keeps its plan, its devices and the bits of its tables.
        path: An export, or a training checkpoint.
        lock: What requests hold while they call the model. Without one, the model must not be called meanwhile.
        memory: The most memory to use for buffers, in bytes or as text such as "2GiB".
        workers: The number of threads.
        allow: Classes that a pickled value of the checkpoint may contain, besides the safe ones.
        storage_options: Passed on to fsspec.

    Raises:
        CheckpointError: If the checkpoint does not fit the model, is damaged or holds NaN. The model is then
            unchanged. If the storage fails after that check, the message says that the model is partly updated.
    """
    served: Served | None = getattr(model, ATTRIBUTE, None)
    if served is None:
        raise UsageError(f"This {type(model).__name__} is not a model that load_model has returned. Give that one.")
    checkpoint = Checkpoint(locate(path, storage_options), allow)
    resources = Resources.of(memory, workers).between(checkpoint.location)
    modules = {name: quantized_in(model.get_submodule(name)) for name in served.keys}

    with nullcontext() if lock is None else lock, _without_tables(model, served.remainders) as dense_part:
        with resources.context() as context:
            contents = contents_for(
                checkpoint,
                dense_part.state_dict(),
                served.configs,
                context,
                prefix=served.prefix,
                quantize=(),
                strict=served.strict,
                built_bits=served.bits,
            )
        targets = {}
        for name, module in modules.items():
            targets.update(table_targets(served.keys[name], module, contents))
        filler = Filler(checkpoint, contents, resources, served.changes_to(checkpoint, contents))
        filler.check(dense_part, targets)
        for module in modules.values():
            empty_caches(module)
        served.held = None
        try:
            filler.fill_dense(dense_part)
            for name, module in modules.items():
                _copy_processors(served.remainders[name], module)
            filler.fill(targets)
            filler.finish()
        except CheckpointError as error:
            raise type(error)(f"{error} The model is partly updated: update it again before it serves.") from error
    served.note_contents(checkpoint, contents)


@contextmanager
def _without_tables(model: nn.Module, remainders: Mapping[str, nn.Module]) -> Iterator[nn.Module]:
    """Lends the model as it was when `load_model` filled its dense part, so that the same keys and hooks apply."""
    modules = {path: model.get_submodule(path) for path in remainders}
    try:
        yield replaced(model, remainders)
    finally:
        replaced(model, modules)


def _copy_processors(remainder: nn.Module, module: nn.Module) -> None:
    """A sharded collection has a copy of its feature processors for each rank."""
    values = remainder.state_dict().values()
    for processor in processor_copies(module):
        processor.load_state_dict(dict(zip(processor.state_dict(), values, strict=True)))
