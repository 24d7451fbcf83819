"""One load: the ranks agree on what they will do, fill their tensors, and hand the rest to its owners."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.errors import CheckpointError, CheckpointWarning, sentence
from ckpt.core.notes import INEXACT, Note
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.engine.filling import Fill, fill_units
from ckpt.engine.pool import run_units
from ckpt.engine.ranks.team import Team
from ckpt.engine.receipts import Receipt, settle, total_stats
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.objects import ObjectValue
from ckpt.formats.codecs.unpickle import Allow
from ckpt.live.devices import wait_for
from ckpt.live.transfers import resources_for
from ckpt.storage.location import Location, PathLike, StorageOptions, locate
from ckpt.tables.classify import is_fused_state
from ckpt.tables.keys import KeyIndex
from ckpt.training.capture.job_layout import RankState
from ckpt.training.capture.live_state import LiveState, capture
from ckpt.training.capture.nodes import (
    FlatOptimizerBranch,
    ModuleBranch,
    Node,
    OptimizerBranch,
    SchedulerBranch,
    TensorLeaf,
)
from ckpt.training.loading.layout import JobTables, live_layout, recognize_job, report_for_load
from ckpt.training.loading.modules import restore_module
from ckpt.training.loading.optimizers.flat import restore_flat_optimizer
from ckpt.training.loading.optimizers.restoring import restore_optimizer
from ckpt.training.loading.optimizers.schedules import restore_scheduler
from ckpt.training.loading.resizing import Resizer
from ckpt.training.loading.restorer import Handler, Restorer
from ckpt.training.loading.same_save import require_same_save
from ckpt.training.loading.saved_state import SavedState
from ckpt.training.loading.sharing import Content, ContentPart, Needs, Ring, Sharing, plan_rings
from ckpt.training.loading.warm_start import Edits, WarmStart, summary
from ckpt.training.report import Report, warn
from ckpt.transforms.adapt.leftovers import leftover_problems
from ckpt.transforms.adapt.to_layout import adapt
from ckpt.transforms.cast import Cast, overflow_notes

_HANDLERS: dict[type[Node], Handler] = {
    ModuleBranch: restore_module,
    OptimizerBranch: restore_optimizer,
    FlatOptimizerBranch: restore_flat_optimizer,
    SchedulerBranch: restore_scheduler,
}
_NOTHING_SAVED = "the checkpoint has nothing for it, so it is left as it is"
_PARTLY_OVERWRITTEN = "The state is partly overwritten: load another checkpoint."


@dataclass(frozen=True)
class LoadRequest:
    """The arguments of `load`."""

    path: PathLike | Location
    state: Mapping[str, Any]
    strict: bool
    drop_overflow: bool
    allow: Allow
    memory: int | str | None
    workers: int | None
    storage_options: StorageOptions
    edits: Edits = field(default_factory=Edits)


@dataclass
class RankPlan:
    """What one rank has found.

    Attributes:
        restored: for each top-level name, whether anything goes there.
        unmatched: the patterns of a warm start that name nothing here.
    """

    used: set[str]
    missing: list[str]
    problems: list[str]
    notes: list[Note]
    restored: dict[str, bool]
    left_out: list[str]
    unmatched: list[str]


class _Unsettled(NamedTuple):
    """The keys that modules with load hooks have found missing or did not take, and those of them that are left out."""

    missing: list[str]
    unused: list[str]
    left_out: list[str]


class LoadJob:
    def __init__(self, request: LoadRequest, team: Team) -> None:
        self._request = request
        self._team = team

    def run(self) -> Report:
        team = self._team
        # The ranks agree on the checkpoint before any `state_dict()`, which may itself be collective.
        team.run_on_all(self._open)
        require_same_save(self._checkpoint, team)
        live = capture(self._request.state, team, for_save=False)
        tables = team.gather_and_broadcast(lambda: self._report(live), recognize_job)
        report = team.gather_and_broadcast(lambda: self._plan(live, tables), self._judge)
        rings = team.gather_and_scatter(lambda: self._needs(tables), plan_rings)
        try:
            team.run_on_all(lambda: self._read(rings))
            report.notes.extend(team.gather_and_broadcast(self._complete, self._check))
            missing, unused, left_out = team.gather_and_broadcast(self._hand_over, self._judge_hooks)
        except CheckpointError as error:
            raise type(error)(f"{error} {_PARTLY_OVERWRITTEN}") from error
        report.missing.extend(missing)
        report.unused.extend(unused)
        report.left_out.extend(left_out)
        report.notes.extend(_left_by_hooks(live, set(missing)))
        self._warn(report)
        return report

    def _warn(self, report: Report) -> None:
        notes = [note for note in report.notes if note.kind in INEXACT or note.kind == "unchecked"]
        not_restored = summary(report) if self._request.edits else ""
        if not_restored:
            warnings.warn(not_restored, CheckpointWarning, stacklevel=2)
            notes = [note for note in notes if note.kind != "resized" and note.message != _NOTHING_SAVED]
        warn(notes)

    def _open(self) -> None:
        request = self._request
        location = locate(request.path, request.storage_options)
        self._resources = Resources.of(request.memory, request.workers).between(location)
        self._checkpoint = Checkpoint(location, request.allow)
        self._checkpoint.files.check()

    def _report(self, live: LiveState) -> RankState:
        live.find_memory()
        return report_for_load(live, self._team)

    def _plan(self, live: LiveState, tables: JobTables) -> RankPlan:
        checkpoint = self._checkpoint
        team = self._team
        request = self._request
        warm_start = WarmStart(checkpoint, request.edits, live, tables.tables)
        catalog = warm_start.catalog
        saved = SavedState(catalog, team.rank, team.size)
        layout = live_layout(live, tables, catalog)
        index = KeyIndex(catalog.entries, layout.tensors)
        source = saved.as_this_rank([key for key in catalog.ranks if index.wanted_as(key)])
        resizer = Resizer(live, layout, request.drop_overflow)
        with self._resources.context() as context:
            source, resize_notes = resizer.resize(source, context) if request.edits.resize else (source, [])
            adapted = adapt(source, layout, context, drop_overflow=request.drop_overflow)
        restorer = Restorer(
            checkpoint, saved, adapted, layout.tensors, warm_start, resizer.heights, _HANDLERS, team.rank, team.size
        )
        for leaf in live.each(TensorLeaf):
            if leaf.key in layout.tensors:
                restorer.targets.reserve(leaf.tensor)
                if leaf.key not in tables.tables and not is_fused_state(leaf.key):
                    restorer.dense_tensors.append(leaf)
        restored = restorer.restore_root(live.root)
        self._restorer = restorer
        used = {warm_start.saved_keys.get(key, key) for key in restorer.used}
        for tensor in checkpoint.source.stored_tensors():
            if tensor.key in used:
                tensor.check_coverage()
        notes = [*checkpoint.source.notes, *saved.notes, *resize_notes, *restorer.notes]
        missing, left_out = self._missing_and_left_out()
        left_out += restorer.left_out
        return RankPlan(restorer.used, missing, restorer.problems, notes, restored, left_out, warm_start.unmatched)

    def _missing_and_left_out(self) -> tuple[list[str], list[str]]:
        """Splits the live keys that have got nothing."""
        keys = self._restorer.missing
        is_left_out = self._restorer.warm_start.leaves_out
        return [key for key in keys if not is_left_out(key)], [key for key in keys if is_left_out(key)]

    def _judge(self, plans: list[RankPlan]) -> Report:
        """Runs on rank 0. One rank cannot tell what is unused: fused state has a key only where it has a shard."""
        checkpoint = self._checkpoint
        warm_start = self._restorer.warm_start
        warm_start.selection.refuse(text for text in plans[0].unmatched if all(text in one.unmatched for one in plans))
        used = set().union(*(plan.used for plan in plans))
        missing = list(dict.fromkeys(key for plan in plans for key in plan.missing))
        problems = list(dict.fromkeys(problem for plan in plans for problem in plan.problems))
        unused = [key for key in self._restorer.saved.keys if key not in used and not self._is_empty_dict(key)]
        names = dict.fromkeys(name for plan in plans for name in plan.restored)
        if self._request.strict:
            index = KeyIndex(unused, ())
            stray = {key for name in names for key in index.below(name)}
            problems += leftover_problems(missing, [key for key in unused if key in stray], unused)
        if problems:
            raise CheckpointError(
                f"Cannot load {checkpoint.location}, and nothing was changed: {sentence(problems[:10])}"
            )
        notes = list(dict.fromkeys(note for plan in plans for note in plan.notes))
        notes += checkpoint.divergence(saved for key, saved in warm_start.saved_keys.items() if key in used)
        for name in names:
            is_missing = any(key == name or key.startswith(f"{name}.") for key in missing)
            if is_missing and not any(plan.restored.get(name) for plan in plans):
                notes.append(Note("unchecked", name, _NOTHING_SAVED))
        left_out = list(dict.fromkeys(key for plan in plans for key in plan.left_out))
        return Report(str(checkpoint.location), notes, missing, unused, left_out)

    def _is_empty_dict(self, key: str) -> bool:
        """A `torch.save` file has an entry for these, where DCP has none."""
        entry = self._restorer.saved.catalog.entries[key]
        return isinstance(entry, ObjectValue) and isinstance(entry.tree, dict) and not entry.tree

    def _needs(self, tables: JobTables) -> Needs:
        """Returns what this rank would read that others may read too."""
        catalog = self._restorer.saved.catalog
        saved_keys = {id(entry): key for key, entry in catalog.entries.items()}
        table_keys = {key for table in tables.tables.values() for key in table.kind.keys(table)}
        if any(key in catalog.ranks for table in catalog.tables.values() for key in catalog.keys_of(table)):
            table_keys = set()  # the ranks have saved tables of their own

        def content_of(key: str, source: LazyTensor) -> Content | None:
            # A target's own key does not do in general: `state.0` is another parameter's on each pipeline stage.
            saved = source.source if isinstance(source, Cast) else source
            if id(saved) in saved_keys:
                return Content(saved_keys[id(saved)], False, source.dtype.name)
            if key in table_keys:
                return Content(key, True, source.dtype.name)
            return None

        self._shareable = self._restorer.targets.settle(content_of)
        parts = [
            ContentPart(content, box)
            for content, target in self._shareable.items()
            for box in target.boxes
            if box.numel
        ]
        return Needs.of(list(dict.fromkeys(parts)), self._resources.reads_remote, self._team)

    def _read(self, rings: list[Ring]) -> None:
        targets = self._restorer.targets
        self._sharing = Sharing(rings, self._shareable, self._team)
        self._resources = resources_for(targets.devices, self._resources)
        wait_for(targets.devices)
        self._receipts = self._run(targets.fills(self._sharing))

    def _complete(self) -> tuple[list[Receipt], list[Note]]:
        """Takes the other replicas' shares, and compares tied targets."""
        targets = self._restorer.targets
        with self._resources.context() as context:
            self._sharing.exchange(context)
        return self._receipts + self._run(targets.comparisons()), targets.notes()

    def _run(self, fills: Iterable[Fill]) -> list[Receipt]:
        return list(run_units(fill_units(fills, self._resources), self._resources).values())

    def _check(self, shares: list[tuple[list[Receipt], list[Note]]]) -> list[Note]:
        """Runs on rank 0. Ranks that each read a part of a chunk check its CRC between them, and read nothing twice."""
        receipts = [receipt for own, _ in shares for receipt in own]
        self._checkpoint.files.check_unchanged()
        with self._resources.context() as context:
            settle(receipts, self._checkpoint.source.stored_tensors(), context)
        tied = dict.fromkeys(note for _, notes in shares for note in notes)
        return [*overflow_notes(total_stats(receipts)), *tied]

    def _hand_over(self) -> _Unsettled:
        restorer = self._restorer
        restorer.missing.clear()
        failure = None
        for _, key, step in sorted(restorer.steps, key=lambda step: step[0]):
            try:
                step()
            except Exception as error:  # the other ranks may be waiting in a later `load_state_dict()`
                failure = failure or (key, error)
        wait_for(restorer.targets.devices)
        if failure:
            key, cause = failure
            detail = cause if isinstance(cause, CheckpointError) else f"{type(cause).__name__}: {cause}"
            raise CheckpointError(f"{key!r} did not take its saved state: {str(detail).rstrip('.')}.") from cause
        missing, left_out = self._missing_and_left_out()
        return _Unsettled(missing, restorer.unexpected, left_out)

    def _judge_hooks(self, results: list[_Unsettled]) -> _Unsettled:
        missing = list(dict.fromkeys(key for result in results for key in result.missing))
        unused = list(dict.fromkeys(key for result in results for key in result.unused))
        left_out = list(dict.fromkeys(key for result in results for key in result.left_out))
        if self._request.strict and (missing or unused):
            problems = leftover_problems(missing, unused, unused)
            raise CheckpointError(f"Cannot load {self._checkpoint.location}: {sentence(problems)}")
        return _Unsettled(missing, unused, left_out)


def _left_by_hooks(live: LiveState, missing: set[str]) -> list[Note]:
    """Returns a note for each top-level name whose modules' load hooks have found nothing in what was saved."""
    names = {str(leaf.path[0]) for key, leaf in live.leaves.items() if key in missing}
    names -= {str(leaf.path[0]) for key, leaf in live.leaves.items() if key not in missing}
    return [Note("unchecked", name, _NOTHING_SAVED) for name in sorted(names)]
