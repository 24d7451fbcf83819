"""The `TargetLayout` of a live job: the tensors whose shapes are fixed, and its tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor

from ckpt.core.boxes import Box
from ckpt.core.topology import Topology
from ckpt.engine.ranks.team import Team
from ckpt.tables.classify import is_fused_state
from ckpt.tables.keys import KeyPairs, unwrapped
from ckpt.tables.layout import TargetLayout, TensorSpec
from ckpt.tables.table import Table, TableCatalog
from ckpt.training.capture.job_layout import Held, JobLayout, RankState
from ckpt.training.capture.live_state import LiveState
from ckpt.training.capture.nodes import Branch, ModuleBranch, Node, OptimizerBranch, Owner, SchedulerBranch, TensorLeaf
from ckpt.training.loading.modules import ModuleRules


class JobTables(NamedTuple):
    """The tables of all ranks, and the number of buckets of those behind a HashZch module. Both go by key."""

    tables: Mapping[str, Table]
    buckets: Mapping[str, int]


def report_for_load(live: LiveState, team: Team) -> RankState:
    """Returns what rank 0 needs of this rank to recognize the job's tables."""
    live.find_memory()
    entries = {}
    for leaf in live.each(TensorLeaf):
        entries[leaf.key] = Held.of(leaf)
        if team.size == 1 and isinstance(leaf.value, ShardedTensor):  # nobody else will report the other shards
            entries[leaf.key] = entries[leaf.key]._replace(boxes=_all_boxes(leaf.value))
    names = {unwrapped(str(held.path[-1])) for held in entries.values()}
    for branch in live.each(OptimizerBranch):
        entries.update(_tables_without_model(branch, names))
    return RankState(entries, live.described_tables(team.rank == 0), live.routings)


def _all_boxes(tensor: ShardedTensor) -> tuple[Box, ...]:
    shards = tensor.metadata().shards_metadata
    return tuple(Box(tuple(shard.shard_offsets), tuple(shard.shard_sizes)) for shard in shards)


def _tables_without_model(branch: OptimizerBranch, names: set[str]) -> dict[str, Held]:
    """A keyed optimizer that is loaded by itself shows its tables through its parameters."""
    entries = {}
    for parameter in branch.optimizer.parameters.values():
        shape = parameter.shape or ()
        if parameter.owner and len(shape) == 2 and unwrapped(parameter.name) not in names:
            path = (*branch.path, "state", parameter.id)
            boxes = _all_boxes(parameter.weight) if parameter.is_fused else (Box.whole(shape),)
            entries[f"{branch.key}.state.{parameter.id}"] = Held(path, "float32", shape, boxes, parameter.is_fused)
    return entries


def recognize_job(reports: Sequence[RankState]) -> JobTables:
    """Returns the tables that the ranks hold between them. It runs on rank 0."""
    layout = JobLayout(reports)
    catalog, _ = layout.catalog(layout.described_tables(), Topology(len(reports)))
    routings = {key: layout.routing_of(table) for key, table in catalog.tables.items()}
    return JobTables(catalog.tables, {key: routing.buckets for key, routing in routings.items() if routing})


def live_layout(live: LiveState, job: JobTables, source: TableCatalog, pairs: KeyPairs) -> TargetLayout:
    """Returns what `adapt` is to deliver to this rank. All other entries take whatever was saved."""
    table_keys = {key for table in job.tables.values() for key in table.kind.keys(table)}
    fixed = _fixed_leaves(live.root, is_flexible=False)
    optional = {node.key for branch in live.each(OptimizerBranch) for node in branch.walk()}
    for branch in live.each(ModuleBranch):
        rules = ModuleRules(branch, source.containers)
        for key in rules.flexible_keys(source, pairs) - table_keys:
            fixed.pop(key, None)
        optional.update(child.key for name, child in branch.children.items() if rules.has_hooks(name))
    for leaf in live.each(TensorLeaf):
        if leaf.key in table_keys or (leaf.is_sharded and is_fused_state(leaf.key)):
            fixed[leaf.key] = leaf

    tensors = {}
    paths = {}
    for key, leaf in fixed.items():
        tensors[key] = TensorSpec(leaf.tensor.shape, leaf.tensor.dtype, tuple(leaf.tensor.boxes))
        paths[key] = leaf.path
    return TargetLayout(
        tensors=tensors,
        paths=paths,
        pairs=pairs,
        tables=job.tables,
        optional=optional,
        buckets=job.buckets,
        can_resize=True,
    )


def _fixed_leaves(node: Node, is_flexible: bool) -> dict[str, TensorLeaf]:
    """Returns the tensors that must keep their shape: those of modules, sharded ones, and the caller's own."""
    if isinstance(node, Owner):
        return _fixed_leaves(node.state, is_flexible=True)
    if isinstance(node, TensorLeaf):
        is_parameter = isinstance(node.value, torch.nn.Parameter)
        is_fixed = node.is_sharded or is_parameter or (not is_flexible and node.value.numel() > 0)
        return {node.key: node} if is_fixed else {}
    if isinstance(node, (OptimizerBranch, SchedulerBranch)) or not isinstance(node, Branch):
        return {}
    fixed = {}
    for child in node.children.values():
        if isinstance(node, ModuleBranch) and isinstance(child, TensorLeaf):
            fixed[child.key] = child
        else:
            fixed.update(_fixed_leaves(child, is_flexible or isinstance(node, ModuleBranch)))
    return fixed
