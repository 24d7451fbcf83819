"""Fits a module's tables to the ranks that save them, for the plan in the manifest."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from msgspec import structs

from ckpt.core.boxes import Box
from ckpt.core.topology import Topology
from ckpt.tables.sharding import DATA_PARALLEL
from ckpt.tables.table import Table


def placed(table: Table, replicas: Mapping[Box, list[int]], world_size: int) -> Table | None:
    """Returns the table with a topology and ranks that give its true replicas, or None if no plan can say them.

    A 1D model that is sharded over a part of the world is recorded as one of several such groups.
    """
    is_data_parallel = table.sharding.sharding_type == DATA_PARALLEL
    boxes = [] if is_data_parallel else list(table.sharding.boxes(table.topology))
    as_planned = table.sharding.shard_ranks(table.topology)
    for topology in _topologies(table.topology, world_size):
        if _gives_replicas(topology, list(zip(boxes, as_planned)), replicas):
            return replace(table, topology=topology)
        if all(box in replicas for box in boxes):
            ranks = tuple(topology.group_rank(replicas[box][0]) for box in boxes)
            if _gives_replicas(topology, list(zip(boxes, ranks)), replicas):
                return replace(table, topology=topology, sharding=structs.replace(table.sharding, ranks=ranks))
    return None


def _topologies(own: Topology, world_size: int) -> Iterator[Topology]:
    """Yields the topologies of this world size that have the sharding groups of `own`."""
    if own.world_size == world_size:
        yield own
    elif own.group_size == world_size:
        yield Topology(world_size, node_size=own.node_size)
    elif world_size % own.group_size == 0:
        for inter_host in (True, False):
            yield Topology(
                world_size, sharding_group_size=own.group_size, node_size=own.node_size, inter_host=inter_host
            )


def _gives_replicas(topology: Topology, shards: list[tuple[Box, int]], replicas: Mapping[Box, list[int]]) -> bool:
    for box, rank in shards:
        expected = [topology.global_rank(rank, replica) for replica in range(topology.replicas)]
        if not 0 <= rank < topology.group_size or (box.numel and replicas.get(box) != expected):
            return False
    return True
