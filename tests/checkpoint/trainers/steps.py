"""Saves and resumes a real job with the stock calls, in the layouts of four public trainers. It runs on a rank."""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import metadata, sharded_tensor, sharding_spec
from torch.distributed._shard.sharded_tensor import ShardedTensor

from samples import trainer_layouts as layouts
from tests import jobs


class TorchEasyRec:
    save = layouts.save_as_torcheasyrec

    def load(step, model, optimizer):
        for part, owner in (("model", model), ("optimizer", optimizer)):
            state = owner.state_dict()
            dcp.load(state, checkpoint_id=step / part)
            owner.load_state_dict(state)


class GiGL:
    save = layouts.save_as_gigl

    def load(step, model, optimizer):
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        dcp.load({"app": state}, checkpoint_id=step)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])


def dense_optimizer(optimizer):
    return optimizer.optimizers[1][1]


class DlrmV3:
    save = layouts.save_as_dlrm_v3

    def load(step, model, optimizer):
        sparse, dense = layouts.sparse_and_dense(model)
        dcp.load({"sparse_dict": sparse}, checkpoint_id=step / "sparse")
        rest = torch.load(step / "non_sparse.ckpt", weights_only=dist.get_world_size() > 1)
        assert rest["sparse_tensor_keys"] == set(sparse)
        assert rest["reg_metrics"] == {"train": [], "eval": []}
        assert rest["dense_dict"].keys() == dense.keys()
        model.load_state_dict({**sparse, **rest["dense_dict"]})
        if dist.get_world_size() > 1:  # the file has no state for the other ranks' shards
            optimizer = dense_optimizer(optimizer)
            rest["optimizer_dict"] = {
                "state": {name: rest["optimizer_dict"]["state"][name] for name in optimizer.params}
            }
        optimizer.load_state_dict(rest["optimizer_dict"])


# What `weights_only` needs for a ShardedTensor that torch itself has saved.
SHARDED_GLOBALS = [
    getattr,
    ShardedTensor,
    ShardedTensor.ProcessGroupState,
    sharded_tensor.Shard,
    sharded_tensor.ShardedTensorMetadata,
    sharded_tensor.TensorProperties,
    sharded_tensor.metadata.MEM_FORMAT_ENCODING,
    metadata.ShardMetadata,
    sharding_spec.EnumerableShardingSpec,
    sharding_spec.ChunkShardingSpec,
    dist._remote_device,
]


class RecsysExamples:
    def save(step, model, optimizer):
        layouts.save_as_recsys_examples(step, model, dense_optimizer(optimizer))

    def load(step, model, optimizer):
        with torch.serialization.safe_globals(SHARDED_GLOBALS):
            state = torch.load(step / "torch_module" / f"model.{dist.get_rank()}.pth", weights_only=True)
        model.load_state_dict(state["model_state_dict"])
        dense_optimizer(optimizer).load_state_dict(state["optimizer_state_dict"])


TRAINERS = {trainer.__name__: trainer for trainer in (TorchEasyRec, GiGL, DlrmV3, RecsysExamples)}


def save_all(spec, root):
    """Returns the job's values, and its plan."""
    model, optimizer = jobs.build(spec)
    jobs.train(model, optimizer, range(3))
    for name, trainer in TRAINERS.items():
        trainer.save(Path(root, name), model, optimizer)
    return jobs.truth(model, optimizer), layouts.plan_of(model)


def load_all(spec, steps):
    """Returns the job's values after it has loaded each step, by the trainer's name."""
    values = {}
    for name, step in steps.items():
        model, optimizer = jobs.build(spec, seed=7)
        TRAINERS[name].load(step, model, optimizer)
        values[name] = jobs.truth(model, optimizer)
    return values


def own_plan(spec):
    return layouts.plan_of(jobs.build(spec)[0])
