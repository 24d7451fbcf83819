"""TorchEasyRec's `plan` file: JSON with each module's tables, and their sharding type, compute kernel and ranks."""

from typing import Any

import msgspec

from ckpt.core.topology import Topology
from ckpt.tables import sharding as types
from ckpt.tables.sharding import TableSharding

TRAINER_PLAN = "plan"


class _Entry(msgspec.Struct):
    """Later versions of the trainer may add fields, so others are passed over."""

    sharding_type: str
    compute_kernel: str = ""
    ranks: tuple[int, ...] | None = None


class TrainerPlan:
    """The plan, with the JSON that it came from.

    Attributes:
        tree: the JSON.
        world_size: the least number of ranks that it needs.
        modules: each table's sharding, by its module's path and its name. None has a shape or blocks.

    Raises:
        msgspec.ValidationError: if the JSON is something else.
    """

    def __init__(self, tree: Any) -> None:
        entries = msgspec.convert(tree, dict[str, dict[str, _Entry]], strict=False)
        self.tree: dict[str, dict[str, dict[str, Any]]] = tree
        ranks = [rank for tables in entries.values() for entry in tables.values() for rank in entry.ranks or ()]
        self.world_size = max(ranks, default=0) + 1
        self.modules = {
            path: {name: _sharding(entry) for name, entry in tables.items()} for path, tables in entries.items()
        }

    def path_of(self, module: str, name: str) -> str | None:
        """Returns the plan's path for a table's module, to which a checkpoint's keys may have added a prefix."""
        segments = module.split(".")
        endings = (".".join(segments[start:]) for start in range(len(segments) + 1))
        return next((path for path in endings if name in self.modules.get(path, {})), None)

    def sharding_of(self, module: str, name: str) -> TableSharding | None:
        path = self.path_of(module, name)
        return None if path is None else self.modules[path][name]


def _sharding(entry: _Entry) -> TableSharding:
    is_data_parallel = entry.sharding_type == types.DATA_PARALLEL
    is_default_kernel = is_data_parallel or entry.compute_kernel == types.FUSED
    return TableSharding(
        entry.sharding_type,
        ranks=() if is_data_parallel else entry.ranks or (),
        compute_kernel="" if is_default_kernel else entry.compute_kernel,
    )


def entry_for(sharding: TableSharding, topology: Topology) -> dict[str, Any]:
    """Returns what the trainer would write for a table."""
    is_data_parallel = sharding.sharding_type == types.DATA_PARALLEL
    ranks = range(topology.group_size) if is_data_parallel else sharding.shard_ranks(topology)
    return {"sharding_type": sharding.sharding_type, "compute_kernel": sharding.kernel, "ranks": list(ranks)}
