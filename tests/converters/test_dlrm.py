"""A DLRM with Criteo's 26 tables, saved by stock DCP in 1D, is resharded and resumed by stock DCP in 2D."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from samples.local_ranks import run_ranks
from samples.sharding_2d import shard_2d
from tests.jobs import gather, sharding_group

ROWS = {f"t_cat_{number}": 3 + 7 * number for number in range(26)}
DIM = 16
BATCH = 16
COLUMN_WISE = list(ROWS)[::3]
ROW_WISE = list(ROWS)[1::3]
ARRANGEMENTS = {
    "flat": lambda model, optimizer: {**model, **optimizer},
    "nested": lambda model, optimizer: {"model": model, "optim": optimizer},
}


def build(group_size=None):
    tables = [EmbeddingBagConfig(rows, DIM, name, feature_names=[name]) for name, rows in ROWS.items()]
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    model = DLRM(bags, 13, [8, DIM], [8, 1])
    _apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": 0.05})
    ranks = group_size or dist.get_world_size()
    shardings = {name: sharding_plan.table_wise(rank=number % ranks) for number, name in enumerate(ROWS)}
    shardings.update({name: sharding_plan.column_wise(ranks=list(range(ranks))) for name in COLUMN_WISE})
    shardings.update({name: sharding_plan.row_wise() for name in ROW_WISE})
    module_plan = sharding_plan.construct_module_sharding_plan(
        bags, shardings, local_size=ranks, world_size=ranks, device_type="cpu"
    )
    plan = ShardingPlan({"sparse_arch.embedding_bag_collection": module_plan})
    if group_size:
        sharded = shard_2d(model, plan=plan, sharding_group_size=group_size)
    else:
        sharded = DistributedModelParallel(model, device=torch.device("cpu"), plan=plan)
    dense = dict(in_backward_optimizer_filter(sharded.named_parameters()))
    dense_optimizer = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adagrad(parameters, lr=0.05))
    return sharded, CombinedOptimizer([sharded.fused_optimizer, dense_optimizer])


def predict(model, seed):
    random = torch.Generator().manual_seed(seed)
    ids = torch.cat([torch.randint(rows, (BATCH,), generator=random) for rows in ROWS.values()])
    sparse = KeyedJaggedTensor(list(ROWS), ids, lengths=torch.ones(len(ids), dtype=torch.int32))
    return model(torch.randn(BATCH, 13, generator=random), sparse)


def train(model, optimizer):
    optimizer.zero_grad()
    predict(model, seed=1 + dist.get_rank()).square().mean().backward()
    optimizer.step()


@torch.no_grad()
def observe(model, optimizer):
    """Returns the predictions for one batch, and the row-wise state of each table as [blocks, rows]."""
    state = {}
    for key, values in optimizer.state_dict()["state"].items():
        state.update({name: value for name, value in values.items() if "embedding_bags" in key})
    whole = gather(state, sharding_group(model))
    momentum = {name: whole[f"{name}.momentum1"].reshape(-1, rows) for name, rows in ROWS.items()}
    return predict(model, seed=0), momentum


def save(folder):
    model, optimizer = build()
    train(model, optimizer)
    for name, arrange in ARRANGEMENTS.items():
        dcp.save(arrange(model.state_dict(), optimizer.state_dict()), checkpoint_id=folder / name)
    return observe(model, optimizer)


def resume(folder):
    model, optimizer = build(group_size=2)
    observed = []
    for name, arrange in ARRANGEMENTS.items():
        model_state = model.state_dict()
        optimizer_state = optimizer.state_dict()
        dcp.load(arrange(model_state, optimizer_state), checkpoint_id=folder / f"{name}-2d")
        model.load_state_dict(model_state)
        optimizer.load_state_dict(optimizer_state)
        observed.append(observe(model, optimizer))
        train(model, optimizer)
        model.sync()
        assert not torch.equal(observe(model, optimizer)[0], observed[-1][0])
    return observed


@pytest.mark.slow
@pytest.mark.long
def test_26_tables_move_from_1d_to_2d(tmp_path, run):
    predictions, momentum = run_ranks(4, save, tmp_path)[0]
    flags = ["--world-size=4", "--sharding-group-size=2", *(f"--sharding={name}=column_wise:2" for name in COLUMN_WISE)]
    for name in ARRANGEMENTS:
        assert len(run("reshard", tmp_path / name, tmp_path / f"{name}-2d", *flags, "--json")["tables"]) == 26
    for observed in run_ranks(4, resume, tmp_path):
        for new_predictions, new_momentum in observed:
            assert torch.equal(new_predictions, predictions)
            for name, old in momentum.items():
                assert old.any()
                if name in COLUMN_WISE:
                    torch.testing.assert_close(new_momentum[name], (old[::2] + old[1::2]) / 2, rtol=1e-6, atol=0)
                else:
                    assert torch.equal(new_momentum[name], old)
