"""Between TorchRec's `ShardingPlan` and our plan files."""

import dataclasses
import enum
import os
import warnings
from typing import Any

import torch
import torch.distributed as dist
from msgspec import structs
from torch import nn
from torch.distributed._shard.sharding_spec import EnumerableShardingSpec, ShardMetadata
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.model_parallel import DistributedModelParallel, DMPCollection
from torchrec.distributed.sharding_plan import placement
from torchrec.distributed.types import (
    BoundsCheckMode,
    CacheAlgorithm,
    CacheParams,
    DataType,
    EmbeddingModuleShardingPlan,
    KeyValueParams,
    MultiPassPrefetchConfig,
    ParameterSharding,
    ShardingPlan,
)

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.boxes import Shape, even_split
from ckpt.core.errors import CheckpointError, CheckpointWarning, NotACheckpointError, UsageError
from ckpt.core.topology import Topology
from ckpt.engine.resources import local_world_size
from ckpt.live.compat.torch_modules import walk
from ckpt.state.compat.sharders import Groups, groups_of, sharding_groups_2d, world_size_of
from ckpt.storage.location import Location, PathLike, StorageOptions, locate
from ckpt.tables.plan import Plan, read_plan
from ckpt.tables.sharding import (
    DATA_PARALLEL,
    FUSED,
    GRID_SHARD,
    ROW_WISE,
    TABLE_ROW_WISE,
    TableSharding,
    check_blocks,
    check_ranks,
    sharding_type,
)

# The fields of ParameterSharding that tune a kernel, and the types that JSON does not keep.
_OPTIONS = (
    "cache_params",
    "enforce_hbm",
    "stochastic_rounding",
    "bounds_check_mode",
    "output_dtype",
    "key_value_params",
)
_TYPES = {
    "cache_params": CacheParams,
    "key_value_params": KeyValueParams,
    "multipass_prefetch_config": MultiPassPrefetchConfig,
    "algorithm": CacheAlgorithm,
    "bounds_check_mode": BoundsCheckMode,
    "output_dtype": DataType,
    "precision": DataType,
}


def save_plan(plan: Any, file: PathLike, *, storage_options: StorageOptions = None) -> None:
    """Writes a sharding plan as the JSON that `--plan` takes. Any rank may call it, and all write the same.

    Args:
        plan: The DistributedModelParallel or DMPCollection, or a module around it. A bare ShardingPlan works only if it
            cannot be 2D.
        storage_options: Passed on to fsspec, if `file` is a URL.
    """
    if isinstance(plan, nn.Module):
        model = _sharded_model(plan)
        plan = model.plan
    else:
        _refuse_if_possibly_2d(plan)
        model = None
    is_2d = isinstance(model, DMPCollection)
    if is_2d:
        world_size = dist.get_world_size()
    elif model is not None:
        world_size = world_size_of(model)
    else:
        world_size = _planned_size(plan)
    tables = []
    for path, module in plan.plan.items():
        topology = _topology(groups_of(model, path) if is_2d else None, module, world_size)
        for name, sharding in module.items():
            tables.append((path, name, table_sharding(sharding, topology), topology))
    locate(file, storage_options).write_bytes(Plan.of(world_size, tables).to_json().encode())


def _sharded_model(module: nn.Module) -> Any:
    models = {child for _, child in walk(module) if isinstance(child, DistributedModelParallel)}
    if len(models) != 1:
        raise UsageError(
            f"The {type(module).__name__} holds {len(models)} sharded models. "
            "Give save_plan one DistributedModelParallel or DMPCollection."
        )
    return models.pop()


def _refuse_if_possibly_2d(plan: Any) -> None:
    """Refuses a bare plan that fits into a 2D sharding group of this process.

    DMPCollection rewrites its plan in place with this process's global ranks, and leaves no mark on it.
    """
    groups = sharding_groups_2d()
    for module in plan.plan.values():
        used = {rank for sharding in module.values() for rank in sharding.ranks or ()}
        if not any(used <= group for group in groups):
            return
    if plan.plan:
        raise UsageError(
            "This plan may be that of a 2D model, and a plan does not say what its sharding group is. "
            "Pass the model instead: ckpt.save_plan(model, file)."
        )


def _planned_size(plan: Any) -> int:
    """Returns the number of ranks that a plan without a model is for.

    A plan that no 2D model has taken yet is for one sharding group, which row-wise and data-parallel tables span.
    """
    size = 1
    spans_all = False
    for module in plan.plan.values():
        for sharding in module.values():
            size = max(size, 1 + max(sharding.ranks or [0]))
            if sharding.sharding_type in (ROW_WISE, DATA_PARALLEL):
                spans_all = True
    if spans_all or not dist.is_initialized():
        return size
    return max(size, dist.get_world_size())


def _topology(groups: Groups | None, module: Any, world_size: int) -> Topology:
    """Returns the topology of one module's plan. `groups` are DMPCollection's for that module, and None in 1D."""
    group_size = groups.sharding_group_size if groups else world_size
    node_size = _node_size(module)
    if not node_size and groups:
        node_size = groups.node_group_size
    if not node_size:
        node_size = get_local_size(group_size)
    has_nodes = node_size < group_size and group_size % node_size == 0
    return Topology(
        world_size,
        sharding_group_size=group_size if groups else None,
        node_size=node_size if has_nodes else None,
        inter_host=bool(groups and groups.use_inter_host_allreduce),
    )


def _node_size(module: Any) -> int | None:
    """Returns the number of ranks in a node, if a table shows it: table-row-wise shards span one."""
    for sharding in module.values():
        if sharding.sharding_type in (TABLE_ROW_WISE, GRID_SHARD):
            return len([shard for shard in sharding.sharding_spec.shards if shard.shard_offsets[1] == 0])
    return None


def table_sharding(sharding: Any, topology: Topology, shape: Shape = ()) -> TableSharding:
    """Returns our description of a ParameterSharding.

    Args:
        sharding: A ParameterSharding that holds global ranks.
        topology: The ranks of its job.
        shape: The table's shape, which a data-parallel sharding does not show.
    """
    kind = sharding.sharding_type
    if sharding.sharding_spec is None:
        return TableSharding(kind, shape)
    shards = sorted(sharding.sharding_spec.shards, key=lambda shard: shard.shard_offsets[::-1])
    widths = tuple({shard.shard_offsets[1]: shard.shard_sizes[1] for shard in shards}.values())
    heights = tuple(shard.shard_sizes[0] for shard in shards[: len(shards) // len(widths)])
    ranks = tuple(topology.group_rank(shard.placement.rank()) for shard in shards)
    return TableSharding(
        kind,
        (sum(heights), sum(widths)),
        column_blocks=widths if len(widths) > 1 else (),
        row_blocks=() if heights == even_split(sum(heights), len(heights)) else heights,
        ranks=() if kind == ROW_WISE and ranks == tuple(range(topology.group_size)) else ranks,
        compute_kernel="" if sharding.compute_kernel == FUSED else sharding.compute_kernel,
        kernel_options=_plain({name: getattr(sharding, name) for name in _OPTIONS}),
    )


def _plain(value: Any) -> Any:
    """Returns an option as JSON. Planner statistics and other objects are left out, as no kernel depends on them."""
    if isinstance(value, enum.Enum):
        return value.name
    if dataclasses.is_dataclass(value) or hasattr(value, "_asdict"):
        value = value._asdict() if isinstance(value, tuple) else vars(value)  # type: ignore[attr-defined]
    if isinstance(value, dict):
        fields = {name: _plain(item) for name, item in value.items()}
        return {name: item for name, item in fields.items() if item is not None}
    return value if isinstance(value, (bool, int, float, str)) else None


def _typed(name: str, value: Any) -> Any:
    """Returns the option that `_plain` made this JSON of."""
    kind: Any = _TYPES.get(name)
    if kind is None:
        return value
    if isinstance(value, dict):
        return kind(**{key: _typed(key, item) for key, item in value.items()})
    return kind[value]


def load_plan(path: PathLike, *, device_type: str | None = None, storage_options: StorageOptions = None) -> Any:
    """Returns a TorchRec ShardingPlan. Its ranks count within the sharding group, as DMPCollection expects.

    Args:
        path: A plan file, or a checkpoint that `reshard` or `save` wrote.
        device_type: By default "cuda" if there is a GPU and the process group is not gloo.
        storage_options: Passed on to fsspec, if `path` is a URL.
    """
    plan = _read(locate(path, storage_options))
    on_gpu = torch.cuda.is_available() and not (dist.is_initialized() and dist.get_backend() == "gloo")
    device = device_type or ("cuda" if on_gpu else "cpu")
    modules = {}
    for module_path, module in plan.modules.items():
        topology = module.topology(plan.world_size)
        tables = {name: _parameter_sharding(name, table, topology, device) for name, table in module.tables.items()}
        modules[module_path] = EmbeddingModuleShardingPlan(tables)
    return ShardingPlan(modules)


def _read(location: Location) -> Plan:
    info = location.info()
    try:
        checkpoint = Checkpoint(location)
    except NotACheckpointError:
        if info and not info.is_folder:
            return read_plan(location)
        raise
    for table in checkpoint.catalog.tables.values():
        if not table.has_known_blocks:
            raise CheckpointError(
                f"{location} records no plan for table {table.full_name!r}, because the widths of its "
                f"{table.blocks.count} column blocks are unknown. Run `ckpt reshard` with --source-blocks first."
            )
    manifest = checkpoint.manifest
    if manifest is None or not manifest.tables:
        raise CheckpointError(f"{location} records no plan. Make one with `ckpt plan`, or run `ckpt reshard` first.")
    return manifest.plan


def _gpus_per_host(topology: Topology) -> int:
    """Returns how many GPUs this job uses on each host. The plan may be from hosts of another size."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        local_size = local_world_size()
    else:  # TorchRec knows MPI's variables too, and otherwise guesses
        local_size = get_local_size(dist.get_world_size() if dist.is_initialized() else topology.world_size)
    # Ranks that see fewer GPUs share them, or see only their own.
    return min(local_size, torch.cuda.device_count() or local_size)


def _parameter_sharding(name: str, sharding: TableSharding, topology: Topology, device: str) -> Any:
    sharding = structs.replace(sharding, sharding_type=sharding_type(sharding.sharding_type))
    kind = sharding.sharding_type
    if kind == DATA_PARALLEL:
        return ParameterSharding(kind, sharding.kernel, list(range(topology.group_size)))
    if len(sharding.shape) != 2 or not (sharding.ranks or kind == ROW_WISE):
        raise UsageError(f"The plan lacks the shape or the ranks of {name!r}. `ckpt plan --plan FILE` fills them in.")
    if sum(sharding.widths) != sharding.shape[1]:
        check_blocks(name, sharding.shape[1], sharding.widths)
    check_ranks(name, sharding, topology)
    heights = sharding.row_blocks
    if heights and heights != even_split(sum(heights), len(heights)):
        message = (
            f"Table {name!r} has uneven row_blocks. In training, TorchRec sends a plain table's ids by the even "
            "split regardless, so the job would look up wrong rows. Remove row_blocks from a training plan."
        )
        warnings.warn(message, CheckpointWarning, stacklevel=1)
    ranks = list(sharding.shard_ranks(topology))
    local_size = _gpus_per_host(topology)
    shards = [
        ShardMetadata(list(box.offsets), list(box.sizes), placement(device, rank, local_size))
        for box, rank in zip(sharding.boxes(topology), ranks)
    ]
    try:
        options = {option: _typed(option, value) for option, value in sharding.kernel_options.items()}
        return ParameterSharding(kind, sharding.kernel, ranks, EnumerableShardingSpec(shards), **options)
    except (TypeError, KeyError) as error:
        raise UsageError(f"TorchRec does not know the kernel_options of {name!r} in the plan: {error}") from error
