"""Keeps a step in the form that its trainer resumes from: its layout, and its plan file."""

import copy
import json
from collections.abc import Mapping
from dataclasses import replace

from ckpt.checkpoint.opened import Checkpoint
from ckpt.checkpoint.trainers.base import TrainerStep
from ckpt.core.notes import Note
from ckpt.formats.side_files import SideFiles, with_content
from ckpt.tables.table import Table, TableCatalog
from ckpt.tables.trainer_plan import TRAINER_PLAN, entry_for
from converters.formats import OutputTarget

_REWRITTEN = (
    "rewritten for the new tables; start TorchEasyRec with FORCE_LOAD_SHARDING_PLAN=1, or it plans afresh, and loads "
    "row-wise optimizer state only in part wherever it chooses other column blocks"
)


def in_trainers_layout(
    target: OutputTarget, checkpoint: Checkpoint, catalog: TableCatalog
) -> tuple[OutputTarget, list[Note]]:
    """Returns a DCP target as a step of the source's trainer, if it has one and the edited keys still fit there."""
    step = checkpoint.source.trainer_step
    if not isinstance(step, TrainerStep):
        return target, []
    misfit = step.misfit(catalog)
    if misfit is not None:
        return target, [Note("changed", "", f"the result is DCP and no step of {step.trainer}, because {misfit}")]
    return replace(target, format=step.format, trainer_step=step), []


def rewritten_plan(
    checkpoint: Checkpoint, catalog: TableCatalog, origins: Mapping[str, Table]
) -> tuple[list[SideFiles], list[Note]]:
    """Returns TorchEasyRec's plan file for the new tables, unless the old one still holds.

    Args:
        origins: each table of `catalog` as it was, by its new key.
    """
    plan = checkpoint.trainer_plan
    if checkpoint.trainer_plan_problem and catalog.tables:
        message = f"it does not read as TorchEasyRec's plan ({checkpoint.trainer_plan_problem}), and is not rewritten"
        return [], [Note("unchecked", TRAINER_PLAN, f"{message}; if it is one, mend it and run this again")]
    if plan is None:
        return [], []
    tree = copy.deepcopy(plan.tree)
    staying = set()
    for key, new in catalog.tables.items():
        old = origins[key]
        path = plan.path_of(old.record.module, old.name)
        if path is None:
            continue
        entry = plan.tree[path][old.name]
        if not new.inferred:
            entry = {**entry, **entry_for(new.sharding, new.topology)}
        # The keys have a prefix, such as the name of their folder, that the plan's paths lack.
        new_path = new.record.module.removeprefix(old.record.module.removesuffix(path))
        tree.setdefault(new_path, {})[new.name] = entry
        staying.add((new_path, new.name))
    for old in checkpoint.catalog.tables.values():
        path = plan.path_of(old.record.module, old.name)
        if path is not None and (path, old.name) not in staying:
            tree[path].pop(old.name, None)
    if tree == plan.tree:
        return [], []
    content = json.dumps({path: tables for path, tables in tree.items() if tables}).encode()
    return [with_content(TRAINER_PLAN, content)], [Note("changed", TRAINER_PLAN, _REWRITTEN)]
