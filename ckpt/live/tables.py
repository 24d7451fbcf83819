"""A sharded table, and its shards, as one rank sees them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from ckpt.core.boxes import Box, Shape
from ckpt.tables.sharding import DATA_PARALLEL

_IS_ONLY_READ = ContextVar("is_only_read", default=False)


class LocalShard(NamedTuple):
    """A box of a tensor, and this rank's memory for it."""

    box: Box
    tensor: torch.Tensor

    @staticmethod
    def at(offsets: Any, tensor: torch.Tensor) -> "LocalShard":
        """Returns the shard that starts at these offsets of the whole tensor."""
        return LocalShard(Box(tuple(offsets), tuple(tensor.shape)), tensor.detach())


@dataclass(frozen=True)
class ShardedTable:
    """One table as one rank sees it.

    Attributes:
        sharding: TorchRec's ParameterSharding, with global ranks.
        env: TorchRec's ShardingEnv.
        local_shards: This rank's shards, in the kernels' own memory. Empty for a data-parallel table.
        flush: Writes a UVM cache back to the table.
        purge: Empties that cache, without writing it back.
    """

    name: str
    shape: Shape
    dtype: torch.dtype
    sharding: Any
    env: Any
    local_shards: list[LocalShard]
    flush: Callable[[], None] = lambda: None
    purge: Callable[[], None] = lambda: None

    @property
    def is_data_parallel(self) -> bool:
        return bool(self.sharding.sharding_type == DATA_PARALLEL)


class Cached(Protocol):
    """What may keep rows in a UVM cache: a `ShardedTable`, or all the tables of a kernel."""

    @property
    def flush(self) -> Callable[[], None]: ...

    @property
    def purge(self) -> Callable[[], None]: ...


def write_back(tables: Collection[Cached]) -> None:
    """Makes the tables' own memory hold all their rows, so that it can be read, and filled in place.

    The UVM caches are left empty. A row that stayed there would hide what is filled in, and the next flush would
    overwrite that.
    """
    for flush in dict.fromkeys(table.flush for table in tables):  # the tables of a kernel share its cache
        flush()
    if not _IS_ONLY_READ.get():
        for purge in dict.fromkeys(table.purge for table in tables):
            purge()


@contextmanager
def only_reading() -> Iterator[None]:
    """Encloses calls of `state_dict()` whose tables nobody will fill, so that the UVM caches can stay warm."""
    token = _IS_ONLY_READ.set(True)
    try:
        yield
    finally:
        _IS_ONLY_READ.reset(token)
