"""Rank 0's verdict on a load: before anything changes, and again once the modules' load hooks have had their say."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.errors import CheckpointError, sentence
from ckpt.core.notes import Note
from ckpt.formats.codecs.objects import ObjectValue
from ckpt.training.capture.live_state import LiveState
from ckpt.training.loading.plan import LoadPlan
from ckpt.training.loading.warm_start import WarmStart
from ckpt.training.report import Report
from ckpt.transforms.adapt.leftovers import leftover_problems


@dataclass(frozen=True, kw_only=True)
class RankFindings:
    """What rank 0 is told of one rank's `Findings` and plan.

    Attributes:
        unmatched: the patterns of a warm start that name nothing here.
    """

    used: set[str]
    missing: list[str]
    left_out: list[str]
    problems: list[str]
    notes: list[Note]
    restored: dict[str, bool]
    unmatched: list[str]

    @staticmethod
    def of(plan: LoadPlan) -> RankFindings:
        findings = plan.findings
        missing, left_out = _split(findings.missing, plan.warm_start)
        return RankFindings(
            used=findings.used,
            missing=missing,
            left_out=left_out + findings.left_out,
            problems=findings.problems,
            notes=findings.notes,
            restored=plan.restored,
            unmatched=plan.warm_start.unmatched,
        )


class HookFindings(NamedTuple):
    """The keys that modules with load hooks have found missing or did not take, and those of them that are left out."""

    missing: list[str]
    unused: list[str]
    left_out: list[str]

    @staticmethod
    def of(plan: LoadPlan) -> HookFindings:
        missing, left_out = _split(plan.modules.not_found, plan.warm_start)
        return HookFindings(missing, plan.modules.not_taken, left_out)


class Verdict(NamedTuple):
    """A load that may go ahead.

    Attributes:
        untouched: the top-level names for which the checkpoint has nothing.
    """

    report: Report
    untouched: list[str]


def judge(ranks: Sequence[RankFindings], plan: LoadPlan, checkpoint: Checkpoint, strict: bool) -> Verdict:
    """Refuses a load that does not fit. No rank knows alone what is unused: fused state lies only where shards do."""
    warm_start = plan.warm_start
    warm_start.selection.refuse(text for text in ranks[0].unmatched if all(text in one.unmatched for one in ranks))
    used = set().union(*(rank.used for rank in ranks))
    missing = _joined(rank.missing for rank in ranks)
    problems = _joined(rank.problems for rank in ranks)
    entries = plan.saved.catalog.entries
    unused = [key for key in plan.saved.keys if key not in used and not _is_empty_dict(entries[key])]
    names = _joined(rank.restored for rank in ranks)
    if strict:
        stray = {key for name in names for key in warm_start.pairs.saved_below(name)}
        problems += leftover_problems(missing, [key for key in unused if key in stray], unused)
    if problems:
        raise CheckpointError(f"Cannot load {checkpoint.location}, and nothing was changed: {sentence(problems[:10])}")

    notes = list(dict.fromkeys(note for rank in ranks for note in rank.notes))
    checkpoint.require_all_copies(saved for key, saved in warm_start.saved_keys.items() if key in used)
    untouched = []
    for name in names:
        is_missing = any(key == name or key.startswith(f"{name}.") for key in missing)
        if is_missing and not any(rank.restored.get(name) for rank in ranks):
            untouched.append(name)
    left_out = _joined(rank.left_out for rank in ranks)
    return Verdict(Report(str(checkpoint.location), notes, missing, unused, left_out), untouched)


def judge_hooks(ranks: Sequence[HookFindings], checkpoint: Checkpoint, strict: bool) -> HookFindings:
    """Returns the findings of all ranks, or refuses them."""
    missing = _joined(rank.missing for rank in ranks)
    unused = _joined(rank.unused for rank in ranks)
    if strict and (missing or unused):
        problems = leftover_problems(missing, unused, unused)
        raise CheckpointError(f"Cannot load {checkpoint.location}: {sentence(problems)}")
    return HookFindings(missing, unused, _joined(rank.left_out for rank in ranks))


def untouched_by_hooks(live: LiveState, missing: set[str]) -> list[str]:
    """Returns the top-level names whose modules' load hooks have found nothing in what was saved."""
    names = {str(leaf.path[0]) for key, leaf in live.leaves.items() if key in missing}
    names -= {str(leaf.path[0]) for key, leaf in live.leaves.items() if key not in missing}
    return sorted(names)


def _split(keys: Sequence[str], warm_start: WarmStart) -> tuple[list[str], list[str]]:
    """Splits the live keys that have got nothing into those that are missing, and those that are left out."""
    missing = [key for key in keys if not warm_start.leaves_out(key)]
    left_out = [key for key in keys if warm_start.leaves_out(key)]
    return missing, left_out


def _joined(lists: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(text for texts in lists for text in texts))


def _is_empty_dict(entry: object) -> bool:
    """A `torch.save` file has an entry for these, where DCP has none."""
    return isinstance(entry, ObjectValue) and isinstance(entry.tree, dict) and not entry.tree
