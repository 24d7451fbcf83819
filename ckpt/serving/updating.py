"""`update_model`: brings a served model to another checkpoint, in place, while it answers requests."""

import threading
import weakref
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.errors import UsageError
from ckpt.engine.ranks.team import Team
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow
from ckpt.serving.checks import weights_of
from ckpt.serving.contents import contents_for
from ckpt.serving.filling import Filler, dense_targets, table_targets
from ckpt.serving.served import ATTRIBUTE, HeldSave, Served
from ckpt.serving.staging import StagedTensor
from ckpt.serving.switching import Switch
from ckpt.state.compat.inference import view_with
from ckpt.storage.location import PathLike, StorageOptions, locate
from ckpt.training.costs import ReadMeter, Stopwatch, log_costs, with_costs
from ckpt.training.report import Report

# An update keeps only what differs from the model, so no other may change the model meanwhile. These locks are not
# kept in the models, which could then not be copied.
_TURNS: weakref.WeakKeyDictionary[nn.Module, threading.Lock] = weakref.WeakKeyDictionary()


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
) -> Report:
    """Gives a served model the values that a fresh `load_model` of this checkpoint would.

    It first reads, checks and quantizes the changed rows, and holds them in memory beyond `memory`. Then it takes the
    lock and puts them in. If deltas lead from the served step to this one, it reads only those.

    Args:
        model: What `load_model` has returned. It keeps its plan, devices and quantization.
        lock: Any context manager that keeps requests out. Without one, the model must not be called meanwhile.
        memory: The most memory to use for buffers, in bytes or as text such as "2GiB". The changed rows come on top.
        workers: The number of threads.
        allow: Classes that a pickled value of the checkpoint may contain, besides the safe ones.
        storage_options: Passed on to fsspec.

    Raises:
        CheckpointError: If the checkpoint does not fit the model, is damaged or holds NaN. After this or any other
            failure, the model is as it was.
    """
    stopwatch = Stopwatch()
    stopwatch.begin("open")
    served: Served | None = getattr(model, ATTRIBUTE, None)
    if served is None:
        raise UsageError(f"This {type(model).__name__} is not a model that load_model has returned. Give that one.")
    if lock is not None and not isinstance(lock, AbstractContextManager):
        raise UsageError(f"lock must be a context manager, such as a threading.Lock(), not a {type(lock).__name__}.")
    location = locate(path, storage_options)
    meter = ReadMeter(location)
    checkpoint = Checkpoint(meter.location, allow)
    resources = Resources.of(memory, workers).between(location)

    stopwatch.begin("wait")
    with _TURNS.setdefault(model, threading.Lock()), resources.context() as context:
        stopwatch.begin("plan")
        dense_part = view_with(model, served.remainders)
        dense = dense_part.state_dict()
        contents = contents_for(
            checkpoint,
            dense,
            served.configs,
            context,
            prefix=served.prefix,
            quantize=(),
            strict=served.strict,
            built_bits=served.bits,
        )
        targets = dense_targets(dense)
        for name, module in served.quantized_modules(model).items():
            targets.update(table_targets(served.keys[name], module, contents))
        staged = {key: StagedTensor(target) for key, target in targets.items()}

        changes = served.changes_to(checkpoint, contents)
        filler = Filler(checkpoint, contents, resources, weights=weights_of(dense_part), changes=changes)
        stopwatch.begin("read")
        filler.fill(staged)
        held = HeldSave.of(checkpoint, contents)
        notes = filler.finish()
        patches = [patch for tensor in staged.values() for patch in tensor.take_patches()]
        switch = Switch(model, served, dense=dense, values=contents.values, patches=patches, held=held)

        stopwatch.begin("lock")
        with nullcontext() if lock is None else lock:
            stopwatch.begin("switch")
            switch.apply(context)
            stopwatch.stop()
    stopwatch.pause_seconds = stopwatch.phases["switch"]
    alone = Team()
    report = Report(str(location), notes, unused=contents.unused)
    report = with_costs(report, stopwatch, alone, own_bytes=meter.bytes)
    log_costs("Updated the model to", report, alone)
    return report
