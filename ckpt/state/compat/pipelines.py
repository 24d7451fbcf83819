"""TorchRec's train pipelines."""

from collections.abc import Callable, Iterator
from typing import Any

from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.sharding.rw_sharding import RwSparseFeaturesDist
from torchrec.distributed.sharding.tw_sharding import TwSparseFeaturesDist
from torchrec.distributed.sharding.twrw_sharding import TwRwSparseFeaturesDist
from torchrec.distributed.train_pipeline import (
    SparseDataDistUtil,
    StagedTrainPipeline,
    TrainPipelineBase,
    TrainPipelineSparseDist,
)
from torchrec.distributed.train_pipeline.train_pipelines import EvalPipelineSparseDist, TrainPipelinePT2

from ckpt.core.errors import UsageError
from ckpt.core.private import require_attributes
from ckpt.state.compat.tables import caches_in, is_collection


def queued_batches(pipeline: Any) -> int | None:
    """Returns how many batches a train pipeline has fetched ahead, or None if it is not one of TorchRec's."""
    if isinstance(pipeline, StagedTrainPipeline):
        _require(pipeline, "_stage_outputs")
        return sum(output is not None and output[0] is not None for output in pipeline._stage_outputs)
    if isinstance(pipeline, EvalPipelineSparseDist):
        raise UsageError(
            f"A thread of this {type(pipeline).__name__} reads ahead, so its batches cannot be counted. "
            "Use a TrainPipelineSparseDist."
        )
    if isinstance(pipeline, TrainPipelineSparseDist):
        _require(pipeline, "batches")
        return len(pipeline.batches)
    if isinstance(pipeline, TrainPipelinePT2):
        return 0
    if isinstance(pipeline, TrainPipelineBase):
        _require(pipeline, "_connected", "_cur_batch")
        return int(pipeline._connected and pipeline._cur_batch is not None)
    return None


def can_reset(pipeline: Any) -> bool:
    """Whether `reset()` drops a pipeline's batches. The staged one inherits a `reset()` that does nothing."""
    return not isinstance(pipeline, StagedTrainPipeline)


def attachments(pipeline: Any) -> list[Any]:
    """Returns what has replaced the sharded modules' `forward`: the pipeline, or its stages' SparseDataDistUtil."""
    owners = [pipeline]
    if isinstance(pipeline, StagedTrainPipeline):
        _require(pipeline, "_pipeline_stages")
        owners = [getattr(stage.runnable, "__self__", None) for stage in pipeline._pipeline_stages]
    kinds = (TrainPipelineSparseDist, SparseDataDistUtil)
    return [owner for owner in dict.fromkeys(owners) if isinstance(owner, kinds)]


def forget_prefetched(owner: Any) -> None:
    """Gives up the cache slots of the batches that one of the `attachments` has prefetched."""
    _require(owner, "_pipelined_modules")
    for module in owner._pipelined_modules:
        for cache in caches_in(module):
            cache.forget_prefetched()


def detach(owner: Any) -> Callable[[], None]:
    """Returns the function that puts back exactly what `owner.detach()` takes away.

    TorchRec's own way back traces the model again and sends a batch again, and the util takes it only at its next
    batch, which is too late for one that it has already handed out.
    """
    is_util = isinstance(owner, SparseDataDistUtil)
    flag = "initialized" if is_util else "_model_attached"
    _require(owner, flag, "_pipelined_modules", "_pipelined_postprocs")
    if is_util:
        _require(owner, "fwd_hook")
    if not getattr(owner, flag):
        return lambda: None
    modules = list(owner._pipelined_modules)
    forwards = [(item, item.forward) for item in (*modules, *_all_to_alls(modules))]
    hooks = owner.fwd_hook.hooks_dict_ref() if is_util else {}
    own_hook = {owner.fwd_hook.id: hooks[owner.fwd_hook.id]} if hooks else {}
    model = owner.detach()
    marked = [module for module in modules if getattr(module, "is_pipelined", False)]  # from TorchRec 1.5 on
    for module in marked:  # feature processors would otherwise count on the pipeline to prepare their input
        module.is_pipelined = False

    def attach() -> None:
        for item, forward in forwards:
            item.forward = forward
        for module in marked:
            module.is_pipelined = True
        inner = model.module if isinstance(model, DistributedModelParallel) else model
        for postproc in owner._pipelined_postprocs:
            inner.set_submodule(postproc.fqn, postproc)
        hooks.update(own_hook)
        setattr(owner, flag, True)

    return attach


def _all_to_alls(modules: list[Any]) -> Iterator[Any]:
    """Yields the modules that send these sharded modules' input. A pipeline replaces their `forward` too."""
    for module in modules:
        for child in module.modules():
            if is_collection(child):
                _require(child, "_input_dists")
            for input_dist in getattr(child, "_input_dists", ()):
                if isinstance(input_dist, (RwSparseFeaturesDist, TwRwSparseFeaturesDist, TwSparseFeaturesDist)):
                    _require(input_dist, "_dist")
                if hasattr(input_dist, "_dist"):
                    yield input_dist._dist


def _require(owner: object, *names: str) -> None:
    require_attributes(owner, *names, feature="Looking into a train pipeline", library="TorchRec")
