"""A row-wise table that pools by mean leaves the outputs of the other tables as the unsharded module has them."""

import copy

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as sp
from torchrec.distributed.types import ShardingPlan

import ckpt
from ckpt import modules
from samples.sharding_2d import rank_device
from tests.jobs import Spec

pytestmark = [pytest.mark.slow, pytest.mark.each_release]


def sharded_and_whole(features):
    tables = {
        "cw": (sp.column_wise([1, 0]), PoolingType.SUM),
        "tw_mean": (sp.table_wise(1), PoolingType.MEAN),
        "rw_mean": (sp.row_wise(), PoolingType.MEAN),
        "rw": (sp.row_wise(), PoolingType.SUM),
        "tw": (sp.table_wise(0), PoolingType.SUM),
        "dp": (sp.data_parallel(), PoolingType.SUM),
    }
    configs = [
        EmbeddingBagConfig(20, 16, name, feature_names=[feature], pooling=pooling)
        for feature, (name, (_, pooling)) in zip(features, tables.items(), strict=True)
    ]
    torch.manual_seed(0)
    whole = nn.ModuleDict({"ebc": EmbeddingBagCollection(configs)})
    sharders = modules.get_default_sharders()
    sharder = next(sharder for sharder in sharders if sharder.module_type is EmbeddingBagCollection)
    shardings = {name: how for name, (how, _) in tables.items()}
    plan = sp.construct_module_sharding_plan(whole["ebc"], shardings, sharder, 2, 2, rank_device().type)
    model = DistributedModelParallel(
        copy.deepcopy(whole), device=rank_device(), plan=ShardingPlan({"ebc": plan}), sharders=sharders
    )
    model.load_state_dict(whole.state_dict())
    return model.module["ebc"], whole["ebc"]


def compare(spec):
    sharded, whole = sharded_and_whole("abcdef")
    lengths = torch.tensor([2, 3, 4, 0, 5, 2, 3, 1, 2, 6, 4, 3])
    batch = KeyedJaggedTensor(list("abcdef"), torch.arange(int(lengths.sum())) % 20, lengths=lengths)
    got = sharded(batch.to(rank_device())).to_dict()
    torch.testing.assert_close(got, whole(batch).to_dict(), check_device=False)
    with pytest.raises(ckpt.CheckpointError, match="wrong outputs for 'c'"):
        sharded_and_whole("abcdcf")


def test_only_row_wise_means_are_divided():
    Spec(2).run(compare)
