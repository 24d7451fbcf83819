"""Between TorchRec's `ShardingPlan` and our plan files."""

import dataclasses
import enum
import gc
import warnings
from typing import Any

import torch
import torch.distributed as dist
from msgspec import structs
from torch.distributed._shard.sharding_spec import EnumerableShardingSpec, ShardMetadata
from torchrec.distributed import types as trec
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.model_parallel import DMPCollection
from torchrec.distributed.sharding_plan import placement

from ckpt.core.boxes import Shape, even_split
from ckpt.core.errors import CheckpointError, CheckpointWarning, NotACheckpointError, UsageError
from ckpt.core.topology import Topology
from ckpt.formats.checkpoint import Checkpoint
from ckpt.state.compat.sharders import context_of
from ckpt.storage.location import Location, PathLike, StorageOptions, locate
from ckpt.tables import sharding as types
from ckpt.tables.plan import Plan, read_plan
from ckpt.tables.sharding import TableSharding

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
    "cache_params": trec.CacheParams,
    "key_value_params": trec.KeyValueParams,
    "multipass_prefetch_config": trec.MultiPassPrefetchConfig,
    "algorithm": trec.CacheAlgorithm,
    "bounds_check_mode": trec.BoundsCheckMode,
    "output_dtype": trec.DataType,
    "precision": trec.DataType,
}


def save_plan(plan: Any, file: PathLike, *, storage_options: StorageOptions = None) -> None:
    """Writes a TorchRec ShardingPlan as the JSON that `--plan` takes. Any rank may call it; all write the same."""
    model, tables = _owner_2d(plan), []
    world_size = dist.get_world_size() if model else _planned_size(plan)
    for path, module in plan.plan.items():
        topology = _topology(model and context_of(model, path), module, world_size)
        for name, sharding in module.items():
            tables.append((path, name, table_sharding(sharding, topology), topology))
    locate(file, storage_options).write_bytes(Plan.of(world_size, tables).to_json().encode())


def _owner_2d(plan: Any) -> Any:
    """DMPCollection rewrites its plan in place with this process's global ranks, and leaves no mark on it."""
    models = (item for item in gc.get_objects() if issubclass(type(item), DMPCollection))
    return next((model for model in models if getattr(model, "plan", None) is plan), None)


def _planned_size(plan: Any) -> int:
    """A plan that no 2D model has taken yet is for one sharding group, which row-wise and data-parallel tables span."""
    shardings = [sharding for module in plan.plan.values() for sharding in module.values()]
    used = 1 + max((rank for sharding in shardings for rank in sharding.ranks or ()), default=0)
    spans_all = any(sharding.sharding_type in (types.ROW_WISE, types.DATA_PARALLEL) for sharding in shardings)
    return used if spans_all or not dist.is_initialized() else max(used, dist.get_world_size())


def _topology(context: Any, module: Any, world_size: int) -> Topology:
    """A plan does not hold its topology, but table-row-wise shards span a node."""
    group = context.sharding_group_size if context else world_size
    spans = (_row_shards(s) for s in module.values() if s.sharding_type in (types.TABLE_ROW_WISE, types.GRID_SHARD))
    node = next(spans, None) or (context and context.node_group_size) or get_local_size(group)
    return Topology(
        world_size,
        sharding_group_size=group if context else None,
        node_size=node if node < group and group % node == 0 else None,
        inter_host=bool(context and context.use_inter_host_allreduce),
    )


def _row_shards(sharding: Any) -> int:
    return sum(shard.shard_offsets[1] == 0 for shard in sharding.sharding_spec.shards)


def table_sharding(sharding: Any, topology: Topology, shape: Shape = ()) -> TableSharding:
    """Of a ParameterSharding that holds global ranks."""
    kind, options = sharding.sharding_type, _plain({name: getattr(sharding, name) for name in _OPTIONS})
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
        ranks=() if kind == types.ROW_WISE and ranks == tuple(range(topology.group_size)) else ranks,
        compute_kernel="" if sharding.compute_kernel == types.FUSED else sharding.compute_kernel,
        kernel_options=options,
    )


def _plain(value: Any) -> Any:
    """As JSON. Planner statistics and other objects are left out: they do not affect what a kernel computes."""
    if isinstance(value, enum.Enum):
        return value.name
    if dataclasses.is_dataclass(value) or hasattr(value, "_asdict"):
        value = value._asdict() if isinstance(value, tuple) else vars(value)  # type: ignore[attr-defined]
    if isinstance(value, dict):
        return {name: plain for name, item in value.items() if (plain := _plain(item)) is not None}
    return value if isinstance(value, (bool, int, float, str)) else None


def _typed(name: str, value: Any) -> Any:
    kind: Any = _TYPES.get(name)
    if kind is None:
        return value
    return kind(**{key: _typed(key, item) for key, item in value.items()}) if isinstance(value, dict) else kind[value]


def load_plan(path: PathLike, *, device_type: str | None = None, storage_options: StorageOptions = None) -> Any:
    """The TorchRec ShardingPlan in a plan file, or in a checkpoint that `reshard` or `save` wrote.

    Its ranks count within the sharding group, as DMPCollection expects. `device_type` defaults to "cuda" if there is
    a GPU and the process group is not gloo.
    """
    plan = _read(locate(path, storage_options))
    on_gpu = torch.cuda.is_available() and not (dist.is_initialized() and dist.get_backend() == "gloo")
    device = device_type or ("cuda" if on_gpu else "cpu")
    modules = {}
    for module_path, module in plan.modules.items():
        topology = module.topology(plan.world_size)
        tables = {name: _parameter_sharding(name, table, topology, device) for name, table in module.tables.items()}
        modules[module_path] = trec.EmbeddingModuleShardingPlan(tables)
    return trec.ShardingPlan(modules)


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


def _parameter_sharding(name: str, sharding: TableSharding, topology: Topology, device: str) -> Any:
    sharding = structs.replace(sharding, sharding_type=types.sharding_type(sharding.sharding_type))
    kind = sharding.sharding_type
    if kind == types.DATA_PARALLEL:
        return trec.ParameterSharding(kind, sharding.kernel, list(range(topology.group_size)))
    if len(sharding.shape) != 2 or not (sharding.ranks or kind == types.ROW_WISE):
        raise UsageError(f"The plan lacks the shape or the ranks of {name!r}. `ckpt plan --plan FILE` fills them in.")
    if sum(sharding.widths) != sharding.shape[1]:
        types.check_blocks(name, sharding.shape[1], sharding.widths)
    types.check_ranks(name, sharding, topology)
    if (heights := sharding.row_blocks) and heights != even_split(sum(heights), len(heights)):
        message = f"Table {name!r} has uneven row_blocks. In training, TorchRec sends a plain table's ids by the even "
        message += "split regardless, so the job would look up wrong rows. Remove row_blocks from a training plan."
        warnings.warn(message, CheckpointWarning, stacklevel=1)
    ranks = list(sharding.shard_ranks(topology))
    local_size = get_local_size(topology.ranks_per_node)
    shards = [
        ShardMetadata(list(box.offsets), list(box.sizes), placement(device, rank, local_size))
        for box, rank in zip(sharding.boxes(topology), ranks)
    ]
    try:
        options = {option: _typed(option, value) for option, value in sharding.kernel_options.items()}
        return trec.ParameterSharding(kind, sharding.kernel, ranks, EnumerableShardingSpec(shards), **options)
    except (TypeError, KeyError) as error:
        raise UsageError(f"TorchRec does not know the kernel_options of {name!r} in the plan: {error}") from error
