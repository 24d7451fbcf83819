"""What a job's objects are, beyond what torch itself shows. This is all that saving and loading know of TorchRec."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from ckpt.core.errors import UsageError
from ckpt.core.topology import Topology
from ckpt.live.keyed import Keyed
from ckpt.live.tables import Cached, LocalShard, ShardedTable
from ckpt.tables.sharding import TableSharding


class Routing(NamedTuple):
    """What decides where a managed-collision module sends an id, and when it evicts it. No state dict holds it."""

    input_hash_size: int
    decay_exponent: float
    buckets: int


class PlacedSharding(NamedTuple):
    """A live table's sharding.

    Attributes:
        layout: how the table appears in a state dict by default: "sharded" or "dtensor".
    """

    sharding: TableSharding
    topology: Topology
    layout: str


class Framework:
    """Answers for plain torch, which has no sharded tables and no keyed optimizers. TorchRec's is a subclass."""

    def tables_in(self, model: nn.Module) -> dict[str, ShardedTable]:
        """Returns every sharded table in or below a module, by the path of its weight. It calls no `state_dict()`.

        It raises a UsageError if their memory is freed.
        """
        return {}

    def unsharded_caches_in(self, model: nn.Module) -> list[Cached]:
        """Returns the UVM caches of the fused kernels in a model that belong to no sharded module."""
        return []

    def routings_in(self, model: nn.Module) -> dict[str, Routing]:
        """Returns the routing of every managed-collision module in a model, by its path with a dot at the end."""
        return {}

    def refuse_unsupported(self, model: nn.Module) -> None:
        """Raises a CheckpointError if a model has state that can be neither saved nor loaded."""

    def refuse_undone_load(self, weights: Sequence[torch.Tensor]) -> None:
        """Raises a UsageError if a running step would overwrite these shards of tables, whose module is not known."""

    def sharding_of(self, table: ShardedTable) -> PlacedSharding:
        """Returns how one of the `tables_in` a model is sharded, and over which ranks."""
        raise ValueError(f"Plain torch has no sharded table such as {table.name!r}.")

    @contextmanager
    def loading(self, model: nn.Module) -> Iterator[nn.Module]:
        """Yields the module whose `load_state_dict` takes the model's state dict without its sharded tables."""
        yield model

    def forget_history(self, model: nn.Module) -> None:
        """Resets what a model has gathered since its last step, and what its own load would keep."""

    def keyed(self, optimizer: object) -> Keyed | None:
        """Returns the means to reach all of an optimizer's state, if it keeps that under its parameters' names."""
        return None

    def wrapped_shards(self, local: Any) -> list[LocalShard] | None:
        """Returns the shards in a DTensor's local tensor, if that is a wrapper that lists them with their offsets."""
        return None

    def host_view(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a CPU tensor in the same memory as a GPU tensor if there is one, and otherwise the tensor itself."""
        return tensor

    def batches_in_flight(self, pipeline: Any) -> int:
        """Returns how many batches a train pipeline has pulled and not yet trained on."""
        if not hasattr(pipeline, "batches"):
            raise UsageError(f"A {type(pipeline).__name__} holds no batches. Give the pipeline itself.")
        return len(pipeline.batches)

    def pipeline_reset(self, pipeline: Any) -> Callable[[], None] | None:
        """Returns the function that makes a train pipeline drop its batches and begin anew, if it has one."""
        return getattr(pipeline, "reset", None)


_PLAIN_TORCH = Framework()


def framework() -> Framework:
    """Returns TorchRec's answers once the job has imported TorchRec. Until then it can have none of its objects."""
    if sys.modules.get("torchrec") is None:
        return _PLAIN_TORCH
    return _torchrec()


@functools.cache
def _torchrec() -> Framework:
    supplied: Framework = importlib.import_module("ckpt.state.framework").TorchRec()
    return supplied
