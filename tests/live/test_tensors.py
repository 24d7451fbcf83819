"""What a rank holds of a live tensor, judged by `full_tensor()`."""

import json

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan

import ckpt
from ckpt.core.boxes import Box
from ckpt.core.errors import UsageError
from ckpt.core.reading.context import Context
from ckpt.live.shards import irregular_shape, local_shape
from ckpt.live.tensors import LiveTensor, is_plain_tensor
from ckpt.state.models import tables_by_key
from samples.local_ranks import run_ranks
from samples.sharding_2d import shard_2d
from tests.live.test_values import Packed

REFUSED = {
    "dense": lambda: torch.eye(2).to_sparse(),
    "quantized": lambda: torch.quantize_per_tensor(torch.eye(2), 0.1, 0, torch.qint8),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "nested tensor": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
    "meta": lambda: torch.ones(2, device="meta"),
    "lazy": torch.nn.UninitializedParameter,
    "wraps": lambda: Packed(torch.ones(2)),
    "complex32": lambda: torch.zeros(2, dtype=torch.complex32),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", REFUSED)
def test_a_tensor_without_plain_memory_is_refused_by_its_key(kind):
    assert not is_plain_tensor(REFUSED[kind]())
    with pytest.raises(UsageError, match=f"'odd'.*{kind}"):
        LiveTensor.of("odd", REFUSED[kind]())


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("view", [torch.clone, torch.conj, nn.Parameter])
def test_any_plain_tensor_is_filled_in_place(view, inference):
    with torch.inference_mode(inference):
        target = view(torch.zeros(2, dtype=torch.complex64))
    assert is_plain_tensor(target)
    live = LiveTensor.of("key", target)
    with Context() as context:
        live.write(Box.whole((2,)), np.array([1j, 2], np.complex64), context)
        assert live.numpy(context).tolist() == target.tolist() == [1j, 2]


def check_shards(value, whole, local_shapes=None):
    live = LiveTensor.of("key", value, local_shapes)
    for box, tensor in live.local:
        assert torch.equal(tensor, whole[box.within(Box.whole(live.shape))])
        tensor.fill_(-1)
    assert (value.to_local() == -1).all()


def check_dtensors():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for width in (8, 7, 5, 3):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 4))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
        for value in model.state_dict().values():
            assert not irregular_shape(value)
            check_shards(value, value.full_tensor().clone())

    whole = torch.arange(36.0).view(12, 3)
    for placements in ([Shard(0), Shard(0)], [Shard(1), Shard(1)], [Replicate(), Shard(1)]):
        check_shards(distribute_tensor(whole.clone(), mesh, placements), whole)

    # The second rank has the size of an even split, but not its offset.
    own = whole.split([2, 3, 0, 7])[dist.get_rank()].clone()
    uneven = DTensor.from_local(own, mesh, [Shard(0), Shard(0)], shape=whole.shape, stride=whole.stride())
    assert irregular_shape(uneven) == (dist.get_rank() != 1)
    if irregular_shape(uneven):
        with pytest.raises(UsageError, match="'rows'"):
            LiveTensor.of("rows", uneven)
    shapes = [None] * 4
    dist.all_gather_object(shapes, local_shape(uneven))
    check_shards(uneven, whole, dict(enumerate(shapes)))
    with pytest.raises(UsageError, match=r"'sum'.*reduced"):
        LiveTensor.of("sum", DTensor.from_local(whole, mesh, [Partial(), Replicate()]))


def check_plan_of_a_2d_model(folder):
    config = EmbeddingBagConfig(name="t", num_embeddings=8, embedding_dim=4, feature_names=["f"])
    bags = EmbeddingBagCollection([config], device=torch.device("meta"))
    sharding = construct_module_sharding_plan(bags, {"t": row_wise()}, local_size=2, world_size=2, device_type="cpu")
    plan = ShardingPlan({"bags": sharding})
    model = shard_2d(nn.ModuleDict({"bags": bags}), plan=plan, sharding_group_size=2)
    assert list(tables_by_key(model, model.state_dict())) == ["bags.embedding_bags.t.weight"]
    file = folder / f"{dist.get_rank()}.json"
    ckpt.save_plan(model, file)
    assert json.loads(file.read_text())["modules"]["bags"]["sharding_group_size"] == 2
    with pytest.raises(UsageError, match="Pass the model"):
        ckpt.save_plan(model.plan, file)


def on_four_ranks(folder):
    check_dtensors()
    check_plan_of_a_2d_model(folder)


@pytest.mark.slow
def test_shards_and_plans_on_real_ranks(tmp_path):
    run_ranks(4, on_four_ranks, tmp_path, timeout=120)
