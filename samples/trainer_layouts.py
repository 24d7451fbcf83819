"""Saves a sharded job with the stock calls, in the folder layouts of four public trainers. Every rank calls these."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import ShardedTensor


def plan_of(model: Any) -> dict[str, Any]:
    fields = ("sharding_type", "compute_kernel", "ranks")
    plan: dict[str, Any] = {}
    for path, tables in model.plan.plan.items():
        plan[path] = {name: {field: getattr(table, field) for field in fields} for name, table in tables.items()}
    return plan


def sparse_and_dense(model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    state = model.state_dict()
    sparse = {key: value for key, value in state.items() if isinstance(value, ShardedTensor)}
    return sparse, {key: value for key, value in state.items() if key not in sparse}


def save_as_torcheasyrec(step: Path, model: Any, optimizer: Any) -> None:
    dcp.save(model.state_dict(), checkpoint_id=step / "model")
    dcp.save(optimizer.state_dict(), checkpoint_id=step / "optimizer")
    if dist.get_rank() == 0:
        (step / "plan").write_text(json.dumps(plan_of(model)))


def save_as_gigl(step: Path, model: Any, optimizer: Any) -> None:
    dcp.save({"app": {"model": model.state_dict(), "optimizer": optimizer.state_dict()}}, checkpoint_id=step)


def save_as_dlrm_v3(step: Path, model: Any, optimizer: Any) -> None:
    sparse, dense = sparse_and_dense(model)
    (step / "sparse").mkdir(parents=True, exist_ok=True)
    if dist.get_rank() == 0:
        rest = {
            "dense_dict": dense,
            "optimizer_dict": optimizer.state_dict(),
            "class_metrics": {"train": [{"auc": torch.ones(3)}], "eval": []},
            "reg_metrics": {"train": [], "eval": []},
            "global_step": {"train": 3, "eval": 0},
            "sparse_tensor_keys": set(sparse),
        }
        torch.save(rest, step / "non_sparse.ckpt")
    dcp.save({"sparse_dict": sparse}, checkpoint_id=step / "sparse")


def save_as_recsys_examples(step: Path, model: Any, dense_optimizer: Any) -> None:
    for folder in ("dynamicemb_module", "torch_module"):
        (step / folder).mkdir(parents=True, exist_ok=True)
    optimizer_state = dense_optimizer.state_dict() if dense_optimizer else None
    state = {"model_state_dict": model.state_dict(), "optimizer_state_dict": optimizer_state}
    torch.save(state, step / "torch_module" / f"model.{dist.get_rank()}.pth")


def dump_dynamic_table(folder: Path, table: str, ids: torch.Tensor, vectors: torch.Tensor) -> None:
    """Writes this rank's share of a table's rows as `dynamicemb` would, which itself needs a GPU."""
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    folder.mkdir(parents=True, exist_ok=True)
    is_own = ids % world_size == rank
    for name, array in (("keys", ids), ("values", vectors), ("scores", torch.ones_like(ids))):
        array[is_own].numpy().tofile(folder / f"{table}_emb_{name}.rank_{rank}.world_size_{world_size}")
    if rank == 0:
        (folder / f"{table}_opt_args.json").write_text(json.dumps({"opt_type": "sgd", "dist_type": "roundrobin"}))
