"""Rebuilds the saved state for a live tree. It changes nothing, so that a mismatch leaves the job as it was.

Parameters, tables and other large tensors are filled where they are. All else is rebuilt as it was saved, and goes
back through its owner's `load_state_dict`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Entry, Value
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.text import format_shape
from ckpt.live.values import decode
from ckpt.tables.keys import unwrapped
from ckpt.training.capture.attributes import is_stateful
from ckpt.training.capture.nodes import Branch, Node, Owner, PerRankLeaf, TensorLeaf
from ckpt.training.loading.own_containers import update_child, update_container
from ckpt.training.loading.phases import Phase
from ckpt.training.loading.place import ABSENT, Place
from ckpt.training.loading.resizing import Heights
from ckpt.training.loading.saved_state import SavedNode, SavedState
from ckpt.training.loading.targets import Targets
from ckpt.training.loading.tensors import fill_fixed, fill_flexible
from ckpt.training.loading.warm_start import WarmStart
from ckpt.training.per_rank import rank_step
from ckpt.transforms.adapt.to_layout import Adapted
from ckpt.transforms.keys.containers import build_container

# Restores a module, an optimizer or a scheduler, given as its `Owner` or as its state dict.
Handler = Callable[["Restorer", Any, SavedNode | None, Place], Any]


class Restorer:
    """One rank's walk through the live and the saved tree, and the plan that comes of it.

    Attributes:
        targets: the tensors to fill.
        steps: the other changes to the job, each with its phase and key.
        used: the saved keys that this rank takes.
        restored: how many entries it has restored so far.
        missing: the live keys that the checkpoint lacks, or that a warm start has taken out of it.
        left_out: the optimizer state that stays as it is, because its parameter does.
        heights: as `Resizer` has them.
        unexpected: the saved keys that were left to a module's hooks, and that these did not take.
        problems: why the load cannot go on, as clauses.
        cast_keys: the keys, without wrappers, that `adapt` delivers in another dtype.
        restored_groups: the ids of keyed optimizers' groups whose settings are restored.
        group_orders: by the id of an optimizer whose groups are restored, the saved index of each group, if known.
        dense_tensors: the job's tensors of a fixed shape, without its tables.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        saved: SavedState,
        adapted: Adapted,
        fixed: Collection[str],
        warm_start: WarmStart,
        heights: Mapping[str, Heights],
        handlers: Mapping[type[Node], Handler],
        rank: int,
        world_size: int,
    ) -> None:
        self.allow = checkpoint.allow
        self.saved = saved
        self.warm_start = warm_start
        self.heights = heights
        self.left_out: list[str] = []
        self.targets = Targets()
        self.used = set(saved.keys) - set(adapted.unused)
        self.restored = 0
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.problems = list(adapted.problems)
        self.notes = list(adapted.notes)
        self.cast_keys = {unwrapped(note.key) for note in adapted.notes if note.kind == "cast"}
        self.steps: list[tuple[Phase, str, Callable[[], object]]] = []
        self.group_orders: dict[int, list[int | None]] = {}
        self.restored_groups: set[int] = set()
        self.dense_tensors: list[TensorLeaf] = []
        manifest = checkpoint.manifest
        # Only our own saves, since they record roles, tell an empty state dict from one that was never saved.
        self.records_empty_dicts = bool(manifest and not manifest.job and manifest.roles is not None)
        self._adapted = adapted
        self._unmatched = set(adapted.unused)
        self._fixed = fixed
        self._without_source = {unwrapped(key) for key in fixed if key not in adapted.origins}
        self._handlers = handlers
        self.rank = rank
        self._world_size = world_size

    def later(self, phase: Phase, key: str, step: Callable[..., object], *arguments: Any) -> None:
        self.steps.append((phase, key, functools.partial(step, *arguments)))

    def restore_root(self, root: Branch) -> dict[str, bool]:
        """Restores the whole state, and returns for each top-level name whether anything goes there."""
        by_name = {child.name: child.node for child in self.saved.root.children(root.children)}
        restored = {}
        for name, child in root.children.items():
            before = self.restored
            update_child(self, root, name, self.restore(child, by_name.get(name), Place()))
            restored[name] = self.restored > before
        return restored

    def restore(self, node: Node | None, saved: SavedNode | None, place: Place) -> Any:
        """Returns what is to stand at a place. Either side may have nothing there."""
        if node is None:
            assert saved
            return self.rebuild(None, saved, place)
        if isinstance(node, Owner) and node.is_wrapper:
            return self._restore_stateful(node, saved)
        handler = self._handlers.get(type(node.state if isinstance(node, Owner) else node))
        if handler:
            return handler(self, node, saved, place)
        if isinstance(node, PerRankLeaf):
            self._restore_per_rank(node, saved)
            return node.value
        if isinstance(node, TensorLeaf) and node.key in self._fixed:
            # `adapt` goes by keys, and does not find a table's state that was saved under a position.
            is_paired = saved is not None and place.parameter is not None
            if not is_paired or self.adapted_source(node.key):
                return fill_fixed(self, node)
        if isinstance(node, Branch) and node.children and not place.is_flexible:
            return update_container(self, node, saved)
        if saved is None:
            self.mark_missing(node)
            return node.value
        return self.rebuild(node, saved, replace(place, is_flexible=True))

    def mark_missing(self, node: Node) -> None:
        self.missing += [leaf.key for leaf in node.walk() if not isinstance(leaf, (Branch, Owner))]

    def has_no_source(self, key: str) -> bool:
        """Whether a tensor of the layout, given by its key without wrappers, is not restored."""
        return key in self._without_source

    def wrong_shape(self, key: str, saved: tuple[int, ...], live: tuple[int, ...]) -> None:
        self.problems.append(f"{key!r} is {format_shape(saved)} in the checkpoint and {format_shape(live)} here")

    def adapted_source(self, key: str) -> LazyTensor | None:
        """Returns the values for a key of the layout, with that key's shape and dtype."""
        entry = self._adapted.catalog.entries.get(key) if key in self._fixed else None
        return entry if isinstance(entry, LazyTensor) and key not in self._unmatched else None

    def _restore_stateful(self, node: Owner, saved: SavedNode | None) -> Any:
        restored = self.restored
        missing = len(self.missing)
        state = self.restore(node.state, saved, Place(is_flexible=True, is_owned=True, is_top=True))
        if saved is not None or self.restored > restored:
            self.later(Phase.STATEFULS, node.key, node.value.load_state_dict, state)
        elif len(self.missing) == missing and self.records_empty_dicts:
            self.missing.append(node.key)
        return node.value

    def _restore_per_rank(self, node: PerRankLeaf, saved: SavedNode | None) -> None:
        by_rank = saved.children([rank_step(self.rank)]) if saved else []
        if not saved or not by_rank:
            self.missing.append(node.key)
            return
        self.used.update(leaf.key for leaf in saved.leaves)
        self.restored += 1
        count = len({str(child.step).partition(".")[0] for child in by_rank})
        own = [child.node for child in by_rank if child.name]
        if count != self._world_size or not own:
            message = f"saved by {count} ranks, so with {self._world_size} it is left as it is"
            self.notes.append(Note("skipped", node.key, message))
            return
        value = self.rebuild(None, own[0], Place(is_flexible=True))
        if is_stateful(node.value.value):
            self.later(Phase.CONTAINERS, node.key, node.value.value.load_state_dict, value)
        else:
            self.later(Phase.CONTAINERS, node.key, setattr, node.value, "value", value)

    def rebuild(self, node: Node | None, saved: SavedNode, place: Place) -> Any:
        """Returns what was saved at a place, or ABSENT if all of it is another rank's."""
        key = saved.own_leaf
        if key is not None and key in self.saved.catalog.entries:
            or_any = place.or_any or (node is not None and place.ranks is None)
            entry = self._take(key, replace(place, or_any=or_any))
            if entry is None:
                return ABSENT
            if isinstance(entry, Value):
                return self._decode(entry, node)
            return fill_flexible(self, key, entry, node if isinstance(node, TensorLeaf) else None, place)
        if isinstance(node, TensorLeaf) and node.is_sharded:
            self.problems.append(f"{node.key!r} is a tensor here, and a container in the checkpoint")
        return self._rebuild_container(node if isinstance(node, Branch) else None, saved, place)

    def _take(self, key: str, place: Place) -> Entry | None:
        """Returns this rank's value of a saved entry, or None if it had none or a conversion has used it up."""
        stored = self.saved.stored_key(key, place.ranks, place.or_any)
        if stored is None or key not in self._unmatched:
            return None
        self.used.add(key)
        self.restored += 1
        return self._adapted.catalog.entries[key] if stored == key else self.saved.catalog.entries[stored]

    def _decode(self, entry: Value, node: Node | None) -> Any:
        if node and any(isinstance(leaf, TensorLeaf) and leaf.is_sharded for leaf in node.walk()):
            self.problems.append(f"{node.key!r} is sharded here, and a plain value in the checkpoint")
        return decode(entry, self.allow)

    def _rebuild_container(self, node: Branch | None, saved: SavedNode, place: Place) -> Any:
        live = node.children if node else {}
        inner = replace(place, is_top=False)
        # Our own saves keep their nesting: "loss.mean" is no entry of "loss", although a flat file would say so.
        whole_names = {name for name, child in live.items() if self.records_empty_dicts and _is_end(child)}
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
        if (place.is_top and name.isidentifier()) or self.warm_start.leaves_out(node.key):
            return True
        if isinstance(node, Branch) and not node.children:
            return not self.records_empty_dicts
        return any(below.key in self._fixed or isinstance(below, (Owner, PerRankLeaf)) for below in node.walk())

    def _build(self, saved_key: str, items: list[tuple[str | int, Any]], node: Branch | None) -> Any:
        """Returns a container of the saved type."""
        if all(type(step) is int for step, _ in items):
            items = sorted(items, key=lambda item: item[0])
        record = self.saved.catalog.containers.get(saved_key)
        container, has_saved_type = build_container(record, items, node.value if node else None, self.allow)
        if record and not has_saved_type:
            message = f"it was a {record.type}, and is a {type(container).__name__} now; allow= keeps its class"
            self.notes.append(Note("unchecked", saved_key, message))
        return container


def _is_end(node: Node) -> bool:
    """Whether the live state has nothing below this node."""
    return not node.children if isinstance(node, Branch) else not isinstance(node, (Owner, PerRankLeaf))
