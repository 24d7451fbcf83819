"""Rebuilds the saved state for a live tree. It changes nothing, so that a mismatch leaves the job as it was.

Parameters, tables and other large tensors are filled where they are. All else is rebuilt as it was saved, and goes
back through its owner's `load_state_dict`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Entry, Value
from ckpt.live.values import decode
from ckpt.training.capture.nodes import Branch, Node, Owner, PerRankLeaf, TensorLeaf, ValueLeaf
from ckpt.training.loading.changes import JobChanges, Phase
from ckpt.training.loading.findings import Findings
from ckpt.training.loading.fitted import Fitted
from ckpt.training.loading.place import ABSENT, Place
from ckpt.training.loading.saved_state import SavedNode, SavedState
from ckpt.training.loading.tensors import TensorRestorer
from ckpt.training.loading.warm_start import WarmStart
from ckpt.transforms.keys.containers import build_container

# Restores a module, an optimizer or a scheduler, given as its `Owner` or as its state dict; or a `PerRank`.
Handler = Callable[[Any, SavedNode | None, Place], Any]


class Restorer:
    """One rank's walk through the live and the saved tree.

    It restores containers, plain values and Statefuls itself, and leaves the rest to its handlers.

    Attributes:
        handlers: by the class of the node whose state they restore.
    """

    def __init__(
        self,
        *,
        tensors: TensorRestorer,
        saved_state: SavedState,
        fitted: Fitted,
        warm_start: WarmStart,
        findings: Findings,
        changes: JobChanges,
    ) -> None:
        self.handlers: dict[type[Node], Handler] = {}
        self._tensors = tensors
        self._saved_state = saved_state
        self._fitted = fitted
        self._warm_start = warm_start
        self._findings = findings
        self._changes = changes

    def restore_root(self, root: Branch) -> dict[str, bool]:
        """Restores the whole state, and returns for each top-level name whether anything goes there."""
        by_name = {child.name: child.node for child in self._saved_state.root.children(root.children)}
        restored = {}
        for name, child in root.children.items():
            before = self._findings.restored
            self._changes.set_child(root, name, self.restore(child, by_name.get(name), Place()))
            restored[name] = self._findings.restored > before
        return restored

    def restore(self, node: Node | None, saved: SavedNode | None, place: Place) -> Any:
        """Returns what is to stand at a place. Either side may have nothing there."""
        if node is None:
            assert saved
            return self.rebuild(None, saved, place)
        if isinstance(node, Owner) and node.is_wrapper:
            return self._restore_stateful(node, saved)
        handler = self.handlers.get(type(node.state if isinstance(node, Owner) else node))
        if handler:
            return handler(node, saved, place)
        if isinstance(node, TensorLeaf) and node.key in self._fitted.fixed:
            # `adapt` goes by keys, and does not find a table's state that was saved under a position.
            is_paired = saved is not None and place.parameter is not None
            if not is_paired or self._fitted.source(node.key):
                return self._tensors.fill_fixed(node)
        if isinstance(node, Branch) and node.children and not place.is_flexible:
            return self._update_container(node, saved)
        if saved is None:
            self._findings.mark_missing(node)
            return node.value
        return self.rebuild(node, saved, place if place.is_flexible else replace(place, is_flexible=True))

    def _update_container(self, node: Branch, saved: SavedNode | None) -> Any:
        """Returns a container of the caller's own, which keeps its keys and gets the saved values. A list may grow."""
        if saved and saved.own_leaf in self._saved_state.catalog.entries:
            whole = self.rebuild(None, saved, Place(is_flexible=True, reads_now=True))
            self._update_from_whole(node, whole)
            return node.value
        children = saved.children(node.children) if saved else []
        by_name = {child.name: child.node for child in children}
        values = {text: self.restore(child, by_name.get(text), Place()) for text, child in node.children.items()}
        if isinstance(node.value, tuple):
            return tuple(values.values())
        for text, value in values.items():
            self._changes.set_child(node, text, value)
        for child in children:
            if isinstance(node.value, list) and child.name is None and type(child.step) is int:
                item = self.rebuild(None, child.node, Place(is_flexible=True))
                if item is not ABSENT:
                    self._changes.add(Phase.CONTAINERS, node.key, node.value.append, item)
        return node.value

    def _update_from_whole(self, node: Branch, whole: Any) -> None:
        """Through torch 2.3, DCP stored a container without tensors as one value."""
        for text, child in node.children.items():
            try:
                value = whole[node.names[text]]
            except (LookupError, TypeError):
                self._findings.mark_missing(child)
                continue
            if isinstance(child, Branch) and child.children:
                self._update_from_whole(child, value)
            elif isinstance(child, (Branch, ValueLeaf)):
                self._changes.set_child(node, text, value)
            else:
                self._findings.mark_missing(child)

    def _restore_stateful(self, node: Owner, saved: SavedNode | None) -> Any:
        restored = self._findings.restored
        missing = len(self._findings.missing)
        state = self.restore(node.state, saved, Place(is_flexible=True, is_owned=True, is_top=True))
        if saved is not None or self._findings.restored > restored:
            self._changes.add(Phase.STATEFULS, node.key, node.value.load_state_dict, state)
        elif len(self._findings.missing) == missing and self._saved_state.records_empty_dicts:
            self._findings.missing.append(node.key)
        return node.value

    def rebuild(self, node: Node | None, saved: SavedNode, place: Place) -> Any:
        """Returns what was saved at a place, or ABSENT if all of it is another rank's."""
        key = saved.own_leaf
        if key is not None and key in self._saved_state.catalog.entries:
            or_any = place.or_any or (node is not None and place.ranks is None)
            entry = self._take(key, place.ranks, or_any)
            if entry is None:
                return ABSENT
            if isinstance(entry, Value):
                return self._decode(entry, node)
            return self._tensors.fill_flexible(key, entry, node if isinstance(node, TensorLeaf) else None, place)
        if isinstance(node, TensorLeaf) and node.is_sharded:
            self._findings.problems.append(f"{node.key!r} is a tensor here, and a container in the checkpoint")
        return self._rebuild_container(node if isinstance(node, Branch) else None, saved, place)

    def _take(self, key: str, ranks: Sequence[int] | None, or_any: bool) -> Entry | None:
        """Returns this rank's value of a saved entry, or None if it had none or a conversion has used it up."""
        stored = self._saved_state.stored_key(key, ranks, or_any)
        entry = self._fitted.unused_entry(key)
        if stored is None or entry is None:
            return None
        self._findings.used.add(key)
        self._findings.restored += 1
        return entry if stored == key else self._saved_state.catalog.entries[stored]

    def _decode(self, entry: Value, node: Node | None) -> Any:
        if node and any(isinstance(leaf, TensorLeaf) and leaf.is_sharded for leaf in node.walk()):
            self._findings.problems.append(f"{node.key!r} is sharded here, and a plain value in the checkpoint")
        return decode(entry, self._saved_state.allow)

    def _rebuild_container(self, node: Branch | None, saved: SavedNode, place: Place) -> Any:
        live = node.children if node else {}
        inner = replace(place, is_top=False) if place.is_top else place
        # Our own saves keep their nesting: "loss.mean" is no entry of "loss", although a flat file would say so.
        whole_names = {name for name, child in live.items() if self._saved_state.records_empty_dicts and _is_end(child)}
        children = saved.children(live, whole_names)
        items: list[tuple[str | int, Any]] = []
        for step, name, child in children:
            value = self.restore(None if name is None else live[name], child, inner)
            if value is not ABSENT:
                items.append((step if name is None or str(step) == name else live[name].path[-1], value))
        if children and not items and node is None:
            return ABSENT
        matched = {child.name for child in children}
        for name, child_node in live.items():
            if name not in matched and self._stays(name, child_node, place):
                items.append((child_node.path[-1], self.restore(child_node, None, inner)))
        return self._build(saved.key, items, node)

    def _stays(self, name: str, node: Node, place: Place) -> bool:
        """Whether a live entry that was not saved is missing, and stays as it is. Otherwise it came after the save."""
        if (place.is_top and name.isidentifier()) or self._warm_start.leaves_out(node.key):
            return True
        if isinstance(node, Branch) and not node.children:
            return not self._saved_state.records_empty_dicts
        return any(below.key in self._fitted.fixed or isinstance(below, (Owner, PerRankLeaf)) for below in node.walk())

    def _build(self, saved_key: str, items: list[tuple[str | int, Any]], node: Branch | None) -> Any:
        """Returns a container of the saved type."""
        if all(type(step) is int for step, _ in items):
            items = sorted(items, key=lambda item: item[0])
        record = self._saved_state.catalog.containers.get(saved_key)
        container, has_saved_type = build_container(
            record, items, node.value if node else None, self._saved_state.allow
        )
        if record and not has_saved_type:
            message = f"it was a {record.type}, and is a {type(container).__name__} now; allow= keeps its class"
            self._findings.notes.append(Note("unchecked", saved_key, message))
        return container


def _is_end(node: Node) -> bool:
    """Whether the live state has nothing below this node."""
    return not node.children if isinstance(node, Branch) else not isinstance(node, (Owner, PerRankLeaf))
