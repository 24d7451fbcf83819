"""Writes the manual's playground, with TorchRec and stock DCP: `python -m samples.checkpoints FOLDER`."""

import argparse
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as sp
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules as mc
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad

from samples import serve, toy
from samples import trainer_layouts as layouts
from samples.local_ranks import run_ranks
from samples.sharding_2d import rank_device


def _save(model: Any, path: Path) -> None:
    dcp.save({"model": model.state_dict(), "optim": model.fused_optimizer.state_dict()}, checkpoint_id=path)


def plain(path: Path) -> Any:
    """`user` in two column blocks and `item` by rows, with row-wise Adagrad."""
    torch.manual_seed(0)
    model = toy.Model()
    device = rank_device()
    _apply_optimizer_in_backward(RowWiseAdagrad, list(model.ebc.parameters()), {"lr": 0.05})
    plan = serve.plan_for(model, device.type, user=sp.column_wise(ranks=[0, 1]), item=sp.row_wise())
    sharded = DistributedModelParallel(model, device=device, plan=plan)
    for step in range(100):
        (sharded(toy.batch(step, device)) - 1).square().mean().backward()
    _save(sharded, path)
    return sharded


def runs_of_trainers(root: Path, model: Any) -> None:
    """The same model as other trainers would have saved it. Two of them have a dynamic table `query` beside it."""
    optimizer = model.fused_optimizer
    ids = torch.arange(1000) * 7919
    vectors = torch.rand(1000, 16, generator=torch.Generator().manual_seed(0))
    for step in (100, 200):
        layouts.save_as_torcheasyrec(root / f"easyrec/model.ckpt-{step}", model, optimizer)
        layouts.dump_dynamic_table(root / f"easyrec/model.ckpt-{step}/dynamicemb/model.ec", "query", ids, vectors)
        layouts.save_as_dlrm_v3(root / f"dlrm3/{step}", model, optimizer)
        layouts.save_as_recsys_examples(root / f"hstu/iter{step}", model, None)
        layouts.dump_dynamic_table(root / f"hstu/iter{step}/dynamicemb_module/model.ec", "query", ids, vectors)
        layouts.save_as_gigl(root / f"gigl/snapshot_{step}", model, optimizer)


def managed_collision(path: Path) -> None:
    """400 slots, with ids so uneven that they overflow on 8 ranks."""
    tables = [EmbeddingBagConfig(400, 16, "user", feature_names=["user"])]
    meta = torch.device("meta")
    device = rank_device()
    id_map = mc.MCHManagedCollisionModule(400, meta, mc.LFU_EvictionPolicy(), eviction_interval=1, input_hash_size=1000)
    bags = EmbeddingBagCollection(tables, device=meta)
    module = ManagedCollisionEmbeddingBagCollection(bags, mc.ManagedCollisionCollection({"user": id_map}, tables))
    _apply_optimizer_in_backward(torch.optim.Adagrad, bags.parameters(), {"lr": 0.05})
    plan = sp.construct_module_sharding_plan(module, {"user": sp.row_wise()}, device_type=device.type)
    sharded = DistributedModelParallel(nn.ModuleDict({"ebc": module}), device=device, plan=ShardingPlan({"ebc": plan}))
    ids = torch.tensor([*range(60), *range(600, 620)], device=device)
    for _ in range(3):
        pooled, _ = sharded.module["ebc"](KeyedJaggedTensor(["user"], ids, lengths=torch.ones_like(ids)))
        pooled.values().sum().backward()
    _save(sharded, path)


def job(folder: Path) -> None:
    runs_of_trainers(folder / "runs", plain(folder / "step-100"))
    managed_collision(folder / "zch")
    if dist.get_rank() == 0:
        shutil.copy(toy.__file__, folder)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    run_ranks(2, job, folder.resolve())
    print(f"wrote step-100, zch, runs and toy.py in {folder}")


if __name__ == "__main__":
    main()
