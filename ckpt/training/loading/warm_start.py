"""A load that takes only a part of a checkpoint, or takes it under other names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.errors import some
from ckpt.core.tensors.catalog import Entry
from ckpt.core.text import listed
from ckpt.formats.codecs.objects import ObjectValue
from ckpt.tables.keys import KeyPairs, top_names
from ckpt.tables.table import Table, TableCatalog
from ckpt.training.capture.live_state import LiveState
from ckpt.training.capture.nodes import Branch, OptimizerBranch, TensorLeaf
from ckpt.training.capture.optimizers import LiveParameter
from ckpt.training.report import Report
from ckpt.transforms.keys.renaming import Renames, rename, rename_rules, renamed_text
from ckpt.transforms.keys.selecting import Selection


@dataclass(frozen=True)
class Edits:
    """The arguments of `load` that make it a warm start."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    renames: Sequence[str] = ()
    resize: bool = False

    @staticmethod
    def of(include: Iterable[str], exclude: Iterable[str], renames: Renames, resize: bool) -> Edits:
        return Edits(tuple(listed(include)), tuple(listed(exclude)), tuple(rename_rules(renames)), resize)

    def __bool__(self) -> bool:
        return bool(self.include or self.exclude or self.renames or self.resize)


class WarmStart:
    """The checkpoint after the edits, and what they leave out of one rank's state.

    A pattern names saved keys. It may also name those that only the job has, such as a new table's.

    Attributes:
        edits: as they were given.
        catalog: the saved keys that are kept, under their new names.
        saved_keys: the key that each has in the checkpoint.
        pairs: the one pairing of the load. It has the keys that are left out too, so that no other takes their place.
        selection: what the patterns have made of the checkpoint.
        unmatched: the patterns that name nothing, there or on this rank.
    """

    def __init__(self, checkpoint: Checkpoint, edits: Edits, live: LiveState, tables: Mapping[str, Table]) -> None:
        self.edits = edits
        self.selection = Selection(checkpoint.catalog, edits.include, edits.exclude)
        self.catalog, new_keys = rename(self.selection.catalog(), edits.renames)
        self.saved_keys = {new: old for old, new in new_keys.items()}
        self.unmatched = list(self.selection.unmatched)
        dropped = [key for key in self.selection.names if key not in self.selection.kept]
        renamed = renamed_text(dropped, edits.renames)
        live_paths = {node.key: node.path for node in live.root.children.values()}
        own_names = top_names(checkpoint.catalog.paths, self.catalog.paths, live_paths)
        self.pairs = KeyPairs([*self.catalog.entries, *renamed], live.leaves, own_names)
        self._left_out: set[str] = set()  # live keys
        self._left_out_names: set[str] = set()  # saved keys and their containers, as `pairs` names them
        self._fresh_parameters: set[LiveParameter] = set()
        self._new_keys: set[str] = set()  # left out, and not in the checkpoint either
        if edits.include or edits.exclude:
            self._leave_out([*dropped, *renamed], live, tables)

    def _leave_out(self, dropped: list[str], live: LiveState, tables: Mapping[str, Table]) -> None:
        edits = self.edits
        name_of = self.pairs.name_of
        # A live value may have been saved as a container, so the keys above an entry count too.
        kept = self._names_with_parents(self.catalog.entries)
        self._left_out_names = self._names_with_parents(dropped) - kept
        paired = (self.pairs.live_key(key) for key in dropped if key not in self.catalog.entries)
        self._left_out.update(filter(None, paired))

        in_job = Selection(_catalog_of(live, tables), edits.include, edits.exclude)
        without_source = {key for key in in_job.names if name_of(key) not in kept}
        self._new_keys = {key for key in without_source - in_job.kept if not self.leaves_out(key)}
        self._left_out.update(self._new_keys)
        self.unmatched = [pattern for pattern in self.unmatched if without_source.isdisjoint(in_job.matches[pattern])]
        for node in reversed(live.nodes):  # children come first
            children = node.children.values() if isinstance(node, Branch) else ()
            if children and all(self.leaves_out(child.key) for child in children) and name_of(node.key) not in kept:
                self._left_out.add(node.key)

        for branch in live.each(OptimizerBranch):
            parameters = branch.optimizer.parameters.values()
            fresh = [one for one in parameters if one.key and self.leaves_out(one.key)]
            # An optimizer that is included without any of its parameters is meant to be loaded by itself.
            if not edits.include or len(fresh) < sum(bool(one.key) for one in parameters):
                self._fresh_parameters.update(fresh)
            if self.leaves_out(branch.key):
                self._fresh_parameters.update(parameters)

    def leaves_out(self, key: str) -> bool:
        """Whether the edits are the reason that nothing is loaded at or below a key."""
        return key in self._left_out or self.pairs.name_of(key) in self._left_out_names

    def leaves_out_state_of(self, parameter: LiveParameter) -> bool:
        return parameter in self._fresh_parameters

    def is_new(self, parameter: LiveParameter) -> bool:
        """Whether it is left out, and only the job has it."""
        return parameter.key in self._new_keys

    def name_of(self, saved: Any) -> Any:
        """Returns what the renames make of a parameter's name that was saved as a value. A position stays."""
        return renamed_text([saved], self.edits.renames)[0] if isinstance(saved, str) else saved

    def _names_with_parents(self, keys: Iterable[str]) -> set[str]:
        """Returns the keys as `pairs` names them, and each container above them."""
        found = set()
        for name in map(self.pairs.name_of, keys):
            while name and name not in found:
                found.add(name)
                name = name.rpartition(".")[0]
        return found


def _catalog_of(live: LiveState, tables: Mapping[str, Table]) -> TableCatalog:
    """Returns this rank's keys, and those of its empty containers, as patterns see them."""
    ends = [*live.leaves.values(), *(branch for branch in live.each(Branch) if not branch.children)]
    entries: dict[str, Entry] = {}
    for node in ends:
        entries[node.key] = node.tensor if isinstance(node, TensorLeaf) else ObjectValue(None)
    return TableCatalog(entries, {node.key: node.path for node in ends}, tables=tables)


def summary(report: Report) -> str:
    """Says what a warm start has not restored. Empty if it has restored everything."""
    clauses = []
    if report.left_out:
        clauses.append(f"left out: {some(report.left_out)}")
    if report.missing:
        clauses.append(f"not in the checkpoint: {some(report.missing)}")
    resized = [f"{note.key} ({note.message})" for note in report.notes if note.kind == "resized"]
    if resized:
        clauses.append(f"resized: {some(resized)}")
    skipped = [f"{note.key} ({note.message})" for note in report.notes if note.kind == "skipped"]
    if skipped:
        clauses.append(f"skipped: {some(skipped, 2)}")
    if not clauses:
        return ""
    return f"Not all was restored from {report.path}, and the rest keeps its values; {'; '.join(clauses)}."
