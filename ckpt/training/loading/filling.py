"""Streams the saved values into the tensors of all ranks, and checks what was read."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckpt.checkpoint.opened import Checkpoint
from ckpt.checkpoint.together import fetch_chunks
from ckpt.core.boxes import Box
from ckpt.core.notes import Note
from ckpt.core.tensors.lazy import ArrayTensor, LazyTensor
from ckpt.engine.filling import Fill, fill_units
from ckpt.engine.pool import run_units
from ckpt.engine.ranks.team import Team
from ckpt.engine.receipts import Receipt, settle, total_stats
from ckpt.engine.resources import Resources
from ckpt.live.devices import wait_for
from ckpt.live.transfers import resources_for
from ckpt.tables.table import TableCatalog
from ckpt.training.loading.bands import Content, Need, Needs, Share, content_of, plan_shares
from ckpt.training.loading.sharing import Sharing
from ckpt.training.loading.targets import Targets
from ckpt.training.loading.tracing import WholeRows, traced
from ckpt.training.replicas import ReplicaExchange
from ckpt.transforms.cast import overflow_notes


class _Fills(NamedTuple):
    """Some of a rank's fills: those of saved tensors, which other ranks may need too, and the others."""

    saved: dict[Content, list[Fill]]
    others: list[Fill]

    @staticmethod
    def of(fills: Iterable[Fill], saved_keys: Mapping[int, str], *, is_alone: bool) -> _Fills:
        result = _Fills({}, [])
        for fill in (part for whole in fills for part in traced(whole)):
            source = fill.source.source if isinstance(fill.source, WholeRows) else fill.source
            # A target's own key would not do: `state.0` is another parameter's on each pipeline stage.
            key = saved_keys.get(id(source))
            has_nothing_to_share = is_alone and list(fill.boxes) == [Box.whole(fill.source.shape)]
            if key is None or isinstance(source, ArrayTensor) or has_nothing_to_share:
                result.others.append(fill)
            else:
                result.saved.setdefault(content_of(key, fill.source), []).append(fill)
        return result

    def needs(self, resources: Resources) -> Needs:
        by_content = {}
        for content, fills in self.saved.items():
            by_content[content] = Need.of(fills[0].source, [box for fill in fills for box in fill.boxes])
        return Needs(by_content, resources.memory)


class _Pass(NamedTuple):
    """Some of a rank's fills, divided into those that it does alone and those that it does with the others."""

    own: list[Fill]
    sharing: Sharing

    @staticmethod
    def of(fills: _Fills, share: Share, team: Team) -> _Pass:
        sharing = Sharing(share, fills.saved, team.rank, team.size)
        return _Pass([*fills.others, *sharing.own_fills()], sharing)


class FillPlan(NamedTuple):
    """How one rank fills its targets, and then compares those that are tied."""

    targets: Targets
    writing: _Pass
    comparing: _Pass
    resources: Resources


class _Filled(NamedTuple):
    """What one rank has read, and its tied keys that do not hold their saved values."""

    receipts: list[Receipt]
    notes: list[Note]


def plan_fills(
    targets: Targets, catalog: TableCatalog, checkpoint: Checkpoint, team: Team, resources: Resources
) -> FillPlan:
    """Agrees with the other ranks on who fetches what. It changes nothing. Every rank must call it."""
    saved_keys = {id(entry): key for key, entry in catalog.entries.items()}
    passes: list[_Fills] = []

    def reads() -> Iterator[tuple[LazyTensor, Box]]:
        every = list(targets.ordered_fills())
        for fills in passes:
            every += itertools.chain(fills.others, *fills.saved.values())
        return ((fill.source, box) for fill in every for box in fill.boxes)

    def trace() -> None:
        targets.settle()
        for wanted in (targets.fills(), targets.comparisons()):
            passes.append(_Fills.of(wanted, saved_keys, is_alone=team.size == 1))

    def report() -> list[Needs]:
        return [fills.needs(resources) for fills in passes]

    def decide(ranks: list[list[Needs]]) -> list[tuple[Share, ...]]:
        return list(zip(*(plan_shares(needs) for needs in zip(*ranks))))

    def divide() -> FillPlan:
        writing, comparing = (_Pass.of(fills, share, team) for fills, share in zip(passes, shares))
        # What lies between two of a rank's ranges is fetched by another rank.
        own = replace(resources, fetches_gaps=team.size == 1)
        return FillPlan(targets, writing, comparing, resources_for(targets.devices, own))

    team.run_on_all(trace)
    fetch_chunks(reads, checkpoint.source, team)
    shares = team.gather_and_scatter(report, decide)
    return team.run_on_all(divide)


def fill_targets(plan: FillPlan, checkpoint: Checkpoint, team: Team) -> list[Note]:
    """Fills the targets, and returns what was not exact. Every rank must call it."""
    receipts = team.run_on_all(lambda: _read_alone(plan))
    return team.gather_and_broadcast(
        lambda: _complete(plan, receipts, team), lambda ranks: _check(ranks, checkpoint, plan.resources)
    )


def _read_alone(plan: FillPlan) -> list[Receipt]:
    wait_for(plan.targets.devices)
    return _run([*plan.writing.own, *plan.targets.ordered_fills()], plan.resources)


def _complete(plan: FillPlan, receipts: list[Receipt], team: Team) -> _Filled:
    """Exchanges the shared bands, and compares tied targets."""
    exchange = ReplicaExchange(team)
    shared = Receipt()
    with plan.resources.sole_context() as context:
        plan.writing.sharing.exchange(exchange, context)
        plan.comparing.sharing.exchange(exchange, context)
        shared.close(context)
    exchange.raise_failure()
    compared = _run(plan.comparing.own, plan.resources)
    return _Filled([*receipts, shared, *compared], plan.targets.notes())


def _run(fills: Iterable[Fill], resources: Resources) -> list[Receipt]:
    return list(run_units(fill_units(fills, resources), resources).values())


def _check(ranks: Sequence[_Filled], checkpoint: Checkpoint, resources: Resources) -> list[Note]:
    """Runs on rank 0. Ranks that each read a part of a chunk check its CRC between them, and read nothing twice."""
    receipts = [receipt for rank in ranks for receipt in rank.receipts]
    checkpoint.files.check_unchanged()
    with resources.context() as context:
        settle(receipts, checkpoint.source.stored_tensors(), context)
    tied = dict.fromkeys(note for rank in ranks for note in rank.notes)
    return [*overflow_notes(total_stats(receipts)), *tied]
