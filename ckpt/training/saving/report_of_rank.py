"""What one rank tells rank 0 about the state that it is to save."""

from __future__ import annotations

import copy
import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from ckpt.core.errors import UsageError
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Globals, key_of
from ckpt.core.tensors.records import RANK_COPIES, ContainerRecord
from ckpt.live.framework import framework
from ckpt.live.values import encode
from ckpt.tables.parameter_record import ParameterRecord
from ckpt.training.capture.job_layout import Held, RankState
from ckpt.training.capture.live_state import LiveState
from ckpt.training.capture.nodes import (
    Branch,
    ModuleBranch,
    Node,
    OptimizerBranch,
    Owner,
    PerRankLeaf,
    SchedulerBranch,
    TensorLeaf,
)
from ckpt.training.capture.parameters import parameter_record
from ckpt.training.capture.settings import Settings, settings_of
from ckpt.training.per_rank import rank_step
from ckpt.transforms.keys.containers import describe_container

# DDP overwrites these from rank 0 before each step, so the other ranks' values are never used.
_BATCH_NORM_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class WhenDifferent(enum.Enum):
    """What becomes of an entry that is not sharded, if the ranks hold different values."""

    PLAIN = "plain"  # each rank's is kept, with a warning, but a tensor must have one shape on all; the default
    LOWEST_RANK = "lowest rank"  # BatchNorm's statistics, with a warning
    KEEP_AND_WARN = "keep and warn"  # a module's entries, which are experts' or have drifted apart
    KEEP = "keep"  # an optimizer's and a scheduler's, whose positions mean other parameters on each rank
    IGNORE = "ignore"  # it is not compared


@dataclass
class SaveReport(RankState):
    """One rank's report for a save. It has nothing that training changes, so that a plan can serve many saves.

    Attributes:
        rules: by key, where it is not the default.
        containers: what the keys do not show of a dict or list, by its key.
        positions: by the optimizer's key and the parameter's name, what the state dict calls that parameter.
        parameters: its embeddings, its tied weights and the owners of its optimizers' state.
        layout: how its tables appear in a state dict.
        notes: as `LiveState` has them.
    """

    rules: dict[str, WhenDifferent] = field(default_factory=dict)
    containers: dict[str, ContainerRecord] = field(default_factory=dict)
    positions: dict[str, dict[str, int | str]] = field(default_factory=dict)
    parameters: ParameterRecord = field(default_factory=ParameterRecord)
    layout: str = "sharded"
    notes: list[Note] = field(default_factory=list)


def report_of_rank(live: LiveState, rank: int, allow: Globals) -> tuple[SaveReport, dict[str, bytes]]:
    """Returns the report, and the pickle of each plain value."""
    if RANK_COPIES in live.root.children:
        raise UsageError(f"The top-level name {RANK_COPIES!r} is reserved. Rename it.")
    report = SaveReport({}, live.described_tables(rank == 0), live.routings, notes=live.notes)
    report.parameters = parameter_record(live)
    values = {}
    for key, leaf in live.leaves.items():
        if isinstance(leaf, TensorLeaf):
            report.entries[key] = Held.of(leaf)
            continue
        path = leaf.path
        value = leaf.value
        if isinstance(leaf, PerRankLeaf):
            path = (*path, rank_step(rank))
            key = key_of(path)
            value = leaf.content
            report.rules[key] = WhenDifferent.IGNORE
        report.entries[key] = Held(path)
        values[key] = encode(key, value, allow)
    for branch in live.each(Branch):  # parents come first, so the innermost rule wins
        report.rules.update(_rules(branch))
        record = _record(branch)
        if record:
            report.containers[branch.key] = record
    for branch in live.each(OptimizerBranch):
        if branch.optimizer.groups:
            report.positions[branch.key] = _positions(branch)
    if live.tables:
        report.layout = framework().sharding_of(next(reversed(live.tables.values()))).layout
    return report, values


def settings_of_rank(live: LiveState, allow: Globals) -> dict[str, Settings]:
    """Returns the rates and counters of each optimizer, by its key. Only the commit needs them."""
    by_key = {}
    for branch in live.each(OptimizerBranch):
        settings = settings_of(branch.key, branch.optimizer, allow)
        if settings or branch.optimizer.is_keyed:
            by_key[branch.key] = settings
    return by_key


def _rules(branch: Branch) -> dict[str, WhenDifferent]:
    if isinstance(branch, ModuleBranch):
        rule = WhenDifferent.KEEP_AND_WARN
    elif isinstance(branch, SchedulerBranch) and _schedules_keyed_optimizer(branch):
        rule = WhenDifferent.IGNORE  # its lists follow the rank's fused groups, and a load takes them from there
    elif isinstance(branch, (OptimizerBranch, SchedulerBranch)):
        rule = WhenDifferent.KEEP
    else:
        return {}
    leaves = (node for node in branch.walk() if not isinstance(node, (Branch, Owner, PerRankLeaf)))
    return {
        leaf.key: WhenDifferent.LOWEST_RANK if leaf.key.endswith(_BATCH_NORM_STATISTICS) else rule for leaf in leaves
    }


def _schedules_keyed_optimizer(branch: SchedulerBranch) -> bool:
    return framework().keyed(getattr(branch.scheduler, "optimizer", None)) is not None


def _positions(branch: OptimizerBranch) -> dict[str, int | str]:
    """Returns the id of each named parameter whose state is this rank's to save."""
    positions = {}
    for parameter in branch.optimizer.parameters.values():
        if parameter.name and (parameter.is_local or parameter.id in branch.value["state"]):
            positions[parameter.name] = parameter.id
    return positions


def _record(branch: Branch) -> ContainerRecord | None:
    """Returns what the keys of a container's leaves do not show of it. One without leaves always has a record."""
    container = branch.value
    leafless = [branch.names[text] for text, child in branch.children.items() if not _has_leaves(child)]
    if leafless and isinstance(container, list):
        container = [{} if index in leafless else item for index, item in enumerate(container)]
    elif leafless and isinstance(container, Mapping):
        container = copy.copy(container) if isinstance(container, dict) else dict(container)
        for name in leafless:
            container[name] = {}
    return describe_container(container)


def _has_leaves(node: Node) -> bool:
    return any(not isinstance(below, (Branch, Owner)) for below in node.walk())
