"""Makes a plan fit TorchRec's quantized modules, or refuses it. Left alone, several misfits give wrong outputs."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torchrec import PoolingType
from torchrec.distributed import global_settings, sharding_plan
from torchrec.distributed.fused_params import FUSED_PARAM_BOUNDS_CHECK_MODE
from torchrec.distributed.types import ParameterSharding, ShardingEnv
from torchrec.inference.modules import DEFAULT_FUSED_PARAMS, DEFAULT_SHARDERS

from ckpt.core.boxes import Box, tiles_exactly
from ckpt.core.errors import UsageError, suggestion
from ckpt.modules.quant_fp import QuantFeatureProcessedEmbeddingBagCollectionSharder, device_types
from ckpt.serving.collections import Collection
from ckpt.tables.sharding import COLUMN_WISE, QUANT_KERNELS, ROW_WISE, TABLE_WISE

ModulePlan = dict[str, Any]  # a table's name -> its ParameterSharding
# TorchRec's defaults, but with FBGEMM's own check of the ids, without which a bad one reads foreign memory.
_FUSED_PARAMS = {name: value for name, value in DEFAULT_FUSED_PARAMS.items() if name != FUSED_PARAM_BOUNDS_CHECK_MODE}


class ModelPlacement:
    """Where each table of a served model goes.

    Attributes:
        device: The device that the model runs on.
    """

    def __init__(self, collections: Sequence[Collection], plan: Any, env: Any, device: torch.device | str | None):
        if plan is not None and not hasattr(plan, "plan"):
            raise UsageError(f"plan must be a ShardingPlan, not a {type(plan).__name__}. ckpt.load_plan reads a file.")
        given = _table_wise(collections, env) if plan is None else plan.plan
        by_path = {collection.path: collection for collection in collections}
        for path in given:
            if path not in by_path:
                raise UsageError(f"The plan has a module {path!r}; the model has not.{suggestion(path, by_path)}")
        self._plans = {path: _fitted(by_path[path], tables) for path, tables in given.items()}

        shardings = [item for tables in self._plans.values() for item in tables.items()]
        last_rank = max((max(sharding.ranks) for _, sharding in shardings), default=0)
        self._env = env or ShardingEnv.from_local(last_rank + 1, 0)
        on_gpu = torch.cuda.is_available() and any("cuda" in device_types(sharding) for _, sharding in shardings)
        self.device = torch.device(device or ("cuda:0" if on_gpu else "cpu"))
        if self.device.type not in ("cpu", "cuda"):
            raise UsageError(f"A model on {self.device} cannot hold values. Use cpu or cuda.")
        for name, sharding in shardings:
            self._check_ranks(name, sharding)
            if self.device.type == "cuda" and "cpu" in device_types(sharding):
                sharding.compute_kernel = "quant_uvm"  # TorchRec builds every kernel on one device type

    def _check_ranks(self, name: str, sharding: Any) -> None:
        env = self._env
        if isinstance(env, Mapping):
            devices = device_types(sharding)
            for device in devices:
                if device not in env:
                    raise UsageError(f"Table {name!r} is placed on {device}, for which env has no entry. Add one.")
            env = env[devices[0]]
        size = env.world_size
        if max(sharding.ranks) >= size or (sharding.sharding_type == ROW_WISE and len(sharding.ranks) != size):
            raise UsageError(
                f"Table {name!r} is {sharding.sharding_type} on the ranks {sharding.ranks}, but its environment has "
                f"{size}. Make the plan and the environment for one world size."
            )
        if self.device.type == "cuda" and size > torch.cuda.device_count():
            raise UsageError(f"The environment of table {name!r} has {size} ranks, and each needs a GPU. Use fewer.")

    def build(self, collection: Collection, bits: Mapping[str, int], sharders: Sequence[Any]) -> Any:
        """Returns the collection's quantized module, with memory for the tables and nothing in it."""
        if collection.path not in self._plans:
            return collection.quantized(bits, self.device)
        if self.device.type == "cpu":
            global_settings.set_propogate_device(True)  # for good, since TorchRec looks again at the first batch
        module = collection.quantized(bits, torch.device("meta"))
        defaults = [type(sharder)(_FUSED_PARAMS) for sharder in DEFAULT_SHARDERS]
        defaults.append(QuantFeatureProcessedEmbeddingBagCollectionSharder(_FUSED_PARAMS))
        by_module_type = {sharder.module_type: sharder for sharder in (*defaults, *sharders)}
        sharder = by_module_type[type(module)]
        return sharder.shard(module, self._plans[collection.path], self._env, self.device, collection.path)


def _table_wise(collections: Sequence[Collection], env: Any) -> dict[str, ModulePlan]:
    """Returns the default plan. It is empty without an environment, else the largest table gets the emptiest rank."""
    if isinstance(env, Mapping):
        raise UsageError("With one environment for each device type, give a plan that says which table goes where.")
    if not env:
        return {}
    device_type = "cuda" if torch.cuda.is_available() else "cpu"
    weights = []
    for collection in collections:
        for name, config in collection.configs.items():
            weight = torch.empty(config.num_embeddings, config.embedding_dim, device="meta")
            weights.append((weight, collection.path, name))
    weights.sort(key=lambda entry: -entry[0].numel())

    plan: dict[str, ModulePlan] = {}
    loads = [0] * env.world_size
    for weight, path, name in weights:
        rank = loads.index(min(loads))
        loads[rank] += weight.numel()
        place = sharding_plan.table_wise(rank, compute_kernel=QUANT_KERNELS[0])
        plan.setdefault(path, {})[name] = place(weight, env.world_size, env.world_size, device_type, None)
    return plan


def _fitted(collection: Collection, tables: Mapping[str, Any]) -> ModulePlan:
    """Returns a module's plan as its quantized module needs it."""
    unmatched = sorted(collection.configs.keys() ^ tables.keys())
    if unmatched:
        lacking = "the plan" if unmatched[0] in collection.configs else "the model"
        raise UsageError(f"Table {unmatched[0]!r} of module {collection.path!r} is missing from {lacking}.")
    for name, sharding in tables.items():
        _check_servable(collection, name, sharding)
    return {name: _fitted_table(collection.configs[name], sharding) for name, sharding in tables.items()}


def _check_servable(collection: Collection, name: str, sharding: Any) -> None:
    """Refuses a sharding that TorchRec does not serve, or serves with wrong outputs."""
    kind = sharding.sharding_type
    if kind not in (TABLE_WISE, ROW_WISE, COLUMN_WISE):
        raise UsageError(f"Table {name!r} is {kind}, but TorchRec serves only table-, row- and column-wise tables.")
    if kind == ROW_WISE and getattr(collection.configs[name], "pooling", None) == PoolingType.MEAN:
        raise UsageError(
            f"Table {name!r} pools by mean, and row-wise TorchRec would serve the sum of its shards' means. "
            "Make it table-wise or column-wise."
        )
    devices = set(device_types(sharding))
    cuts_a_sequence_on_cpu = kind == COLUMN_WISE and devices == {"cpu"} and not collection.is_pooled
    if (len(devices) > 1 and kind != ROW_WISE) or cuts_a_sequence_on_cpu:
        rule = "a feature-processed table must all be on the GPU" if collection.processors else "place it on cuda"
        raise UsageError(f"TorchRec cannot serve table {name!r} as {kind} on {' and '.join(sorted(devices))}: {rule}.")


def _fitted_table(config: Any, given: Any) -> Any:
    """Returns a table's sharding with a quantized kernel, and with its columns counted in values.

    A plan for the float module has another kernel, and one for a quantized module may count padded bytes.
    """
    kernel = given.compute_kernel if given.compute_kernel in QUANT_KERNELS else QUANT_KERNELS[0]
    spec = copy.deepcopy(given.sharding_spec)
    dim = config.embedding_dim
    count = len(spec.shards) if given.sharding_type == COLUMN_WISE else 1
    widths = {shard.shard_sizes[1] for shard in spec.shards}
    if len(widths) == 1 and dim % count == 0:
        (planned_width,) = widths
        width = dim // count
        for shard in spec.shards:
            block = shard.shard_offsets[1] // planned_width
            shard.shard_offsets[1] = block * width
            shard.shard_sizes[1] = width
    boxes = [Box(tuple(shard.shard_offsets), tuple(shard.shard_sizes)) for shard in spec.shards]
    if not tiles_exactly([box for box in boxes if box.numel], (config.num_embeddings, dim)):
        raise UsageError(
            f"The plan's shards of table {config.name!r} do not add up to its {config.num_embeddings}x{dim} values. "
            "Make the plan for this model."
        )
    return ParameterSharding(given.sharding_type, kernel, list(given.ranks), spec, given.cache_params)
