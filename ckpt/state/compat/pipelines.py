"""TorchRec's train pipelines."""

from collections.abc import Callable, Iterator
from typing import Any

from torchrec.distributed.model_parallel import DistributedModelParallel


def queued_batches(pipeline: Any) -> int | None:
    """Returns how many batches a train pipeline has fetched ahead, or None if it has no queue."""
    if hasattr(pipeline, "_stage_outputs"):
        return sum(output is not None and output[0] is not None for output in pipeline._stage_outputs)
    return len(pipeline.batches) if hasattr(pipeline, "batches") else None


def attachments(pipeline: Any) -> list[Any]:
    """Returns what has replaced the sharded modules' `forward`: the pipeline, or its stages' SparseDataDistUtil."""
    stages = getattr(pipeline, "_pipeline_stages", None)
    owners = [getattr(stage.runnable, "__self__", None) for stage in stages] if stages else [pipeline]
    return [owner for owner in dict.fromkeys(owners) if hasattr(owner, "_pipelined_modules")]


def detach(owner: Any) -> Callable[[], None]:
    """Returns the function that puts back exactly what `owner.detach()` takes away.

    TorchRec's own way back traces the model again and sends a batch again, and the util takes it only at its next
    batch, which is too late for one that it has already handed out.
    """
    flag = "_model_attached" if hasattr(owner, "attach") else "initialized"
    if not getattr(owner, flag):
        return lambda: None
    modules = list(owner._pipelined_modules)
    forwards = [(item, item.forward) for item in (*modules, *_all_to_alls(modules))]
    hooks = owner.fwd_hook.hooks_dict_ref() if hasattr(owner, "fwd_hook") else {}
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
            for input_dist in getattr(child, "_input_dists", ()):
                if hasattr(input_dist, "_dist"):
                    yield input_dist._dist
