"""Trains in 2 x 2, exports int8 tables, and serves them: `python -m samples.serve`."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import sharding_plan as sp
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.inference.modules import quantize_inference_model
from torchrec.optim import RowWiseAdagrad

import ckpt
from samples.local_ranks import run_ranks
from samples.sharding_2d import rank_device, shard_2d
from samples.toy import Model, batch


def plan_for(model: Model, device_type: str, **tables: Any) -> Any:
    return ShardingPlan({"ebc": sp.construct_module_sharding_plan(model.ebc, tables, None, 2, 2, device_type)})


def train(path: Path) -> None:
    model = Model()
    device = rank_device()
    _apply_optimizer_in_backward(RowWiseAdagrad, list(model.ebc.parameters()), {"lr": 0.05})
    plan = plan_for(model, device.type, user=sp.row_wise(), item=sp.table_wise(0))
    sharded = shard_2d(model, plan=plan, sharding_group_size=2)
    for step in range(10):
        (sharded(batch(4 * step + dist.get_rank(), device)) - 1).square().mean().backward()
        sharded.sync()
    ckpt.save(path, {"model": sharded, "optim": sharded.fused_optimizer})


def serve(export: Path) -> nn.Module:
    """The large table in CPU memory, the other one on the GPU. Without a GPU the same plan runs on the CPU."""
    model = Model()
    plan = plan_for(model, "cuda", user=sp.table_wise(0, device="cpu"), item=sp.table_wise(0, device="cuda"))
    env = {"cpu": ShardingEnv.from_local(1, 0), "cuda": ShardingEnv.from_local(1, 0)}
    return ckpt.serving.load_model(model, export, plan=plan, env=env)  # type: ignore[no-any-return]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        trained = Path(folder, "trained")
        export = Path(folder, "export.safetensors")
        run_ranks(4, train, trained)
        subprocess.run([sys.executable, "-m", "ckpt", "convert", trained, export, "--quantize", "int8"], check=True)
        served = serve(export)
        whole = Model("cpu")
        ckpt.load(trained, {"model": whole})
    with torch.no_grad():
        got = served(batch(0, next(served.parameters()).device)).cpu()
        gap = (got - quantize_inference_model(whole)(batch(0, torch.device("cpu")))).abs().max()
    print(f"Largest difference from TorchRec's own quantization of the whole float model: {gap:g}")


if __name__ == "__main__":
    main()
