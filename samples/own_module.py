"""A module of one's own on the base class: a tower whose tables are called `tables.<name>.weight`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import sharding_plan
from torchrec.distributed.types import ShardingEnv

from ckpt.modules import EmbeddingBagCollectionSharder
from ckpt.state import EmbeddingStateDictBase, ShardedTable, tables_of
from samples.local_ranks import run_ranks
from samples.sharding_2d import rank_device


class ShardedTower(EmbeddingStateDictBase):
    bags: Any

    def __init__(self, bags: Any) -> None:
        super().__init__()
        self.__dict__["bags"] = bags  # not a child, or its tables would appear under its keys too
        self.tables = bags.embedding_bags
        self.scale = nn.Parameter(torch.ones(1, device=rank_device()))

    def sharded_tables(self) -> Iterable[ShardedTable]:  # where the tables are
        return tables_of(self.bags)

    def table_key(self, name: str) -> str:  # what their keys are called
        return f"tables.{name}.weight"

    def forward(self, features: Any) -> Any:
        return self.bags(features).values() * self.scale


def job() -> list[str]:
    bags = EmbeddingBagCollection([EmbeddingBagConfig(10, 8, "user")], device=torch.device("meta"))
    sharder = EmbeddingBagCollectionSharder()
    env = ShardingEnv.from_process_group(torch.distributed.group.WORLD)
    shardings = {"user": sharding_plan.row_wise()}
    plan = sharding_plan.construct_module_sharding_plan(bags, shardings, sharder, device_type=rank_device().type)
    tower = ShardedTower(sharder.shard(bags, plan, env, rank_device()))

    full = torch.arange(80.0).reshape(10, 8)
    tower.load_state_dict({"tables.user.weight": full, "scale": torch.ones(1)})
    (shard,) = tower.state_dict()["tables.user.weight"].local_shards()
    assert torch.equal(shard.tensor.cpu(), full.chunk(2)[env.rank])
    tower.layout = "dtensor"
    return [f"{key}: {type(value).__name__}" for key, value in tower.state_dict().items()]


if __name__ == "__main__":
    print(*run_ranks(2, job)[0], sep="\n")
