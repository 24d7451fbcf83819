"""The sharder of TorchRec's quantized feature-processed collection."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchrec.distributed import quant_embeddingbag as stock

from ckpt.core.errors import UsageError


def device_types(sharding: Any) -> list[str]:
    """Returns the device type of each shard of a ParameterSharding."""
    return [shard.placement.device().type for shard in sharding.sharding_spec.shards]


class QuantFeatureProcessedEmbeddingBagCollectionSharder(stock.QuantFeatureProcessedEmbeddingBagCollectionSharder):
    """TorchRec's sharder, made to run also on a build of torch without NCCL.

    `env` is one ShardingEnv, or a mapping with one for each device type.
    """

    def shard(
        self, module: Any, params: Any, env: Any, device: torch.device | None = None, module_fqn: str | None = None
    ) -> Any:
        for name, sharding in params.items():
            self._check(name, sharding, isinstance(env, Mapping))
        # TorchRec's way of copying a processor needs NCCL, and a failure leaves Tensor.__deepcopy__ patched.
        processor = module.feature_processor
        module.feature_processor = nn.Identity()
        try:
            sharded = super().shard(module, params, env, device, module_fqn)
        finally:
            module.feature_processor = processor
        device_type = device.type if device else "cuda"
        for rank in range(len(sharded.feature_processors_per_rank)):
            own = copy.deepcopy(processor)
            if device_type == "cuda":
                own = own.to(torch.device("cuda", rank))
            elif device_type != "meta":
                own = own.to(torch.device(device_type))
            sharded.feature_processors_per_rank[rank] = own
        return sharded

    def _check(self, name: str, sharding: Any, has_device_envs: bool) -> None:
        allowed = self.sharding_types("cuda")
        if sharding.sharding_type not in allowed:
            raise UsageError(
                f"Table {name!r} is feature-processed, and TorchRec serves such a table only as "
                f"{' or '.join(allowed)}, not as {sharding.sharding_type}."
            )
        if has_device_envs and set(device_types(sharding)) != {"cuda"}:
            raise UsageError(
                f"Table {name!r} is feature-processed, and with one environment for each device type such tables must "
                "all be on the GPU. Place every shard of it on cuda."
            )
