"""Rebuilds the saved state for a live tree. It changes nothing, so that a mismatch leaves the job as it was.

Parameters, tables and other large tensors are filled where they are. All else is rebuilt as it was saved, and goes
back through its owner's `load_state_dict`.
"""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ckpt.core.arrays import is_float
from ckpt.core.catalog import Entry, Value
from ckpt.core.context import Context
from ckpt.core.notes import Note
from ckpt.core.tensors import LazyTensor
from ckpt.core.text import MiB, format_shape
from ckpt.formats.checkpoint import Checkpoint
from ckpt.formats.containers import build_container
from ckpt.state.tensors import LiveTensor, as_torch, torch_dtype
from ckpt.state.values import decode
from ckpt.training.capture.attributes import is_stateful
from ckpt.training.capture.nodes import Branch, Node, Owner, PerRankLeaf, TensorLeaf, ValueLeaf
from ckpt.training.loading.saved_state import SavedNode, SavedState
from ckpt.training.loading.targets import Targets
from ckpt.training.per_rank import rank_step
from ckpt.transforms.adapt import Adapted
from ckpt.transforms.cast import Cast

LARGE_BYTES = MiB
ABSENT: Any = object()  # stands for an entry that the rebuilt container is not to have


class Phase(enum.IntEnum):
    """The order in which the job is changed, once the tensors are filled."""

    CONTAINERS = enum.auto()
    MODULES = enum.auto()
    OPTIMIZERS = enum.auto()
    SCHEDULERS = enum.auto()  # they look at their optimizers' groups
    STATEFULS = enum.auto()
    AFTER_STATEFULS = enum.auto()


@dataclass(frozen=True)
class Place:
    """How the state at one place is restored.

    Attributes:
        is_flexible: whether it takes whatever was saved. Otherwise it keeps its keys and shapes.
        is_owned: whether it will go through a `load_state_dict` that we call.
        is_top: whether it is a whole state dict.
        ranks: the saved ranks whose values it gets, as `SavedState.stored_key` takes them.
        or_any: whether it also gets what only other ranks have saved.
        allocate: makes a tensor for a saved one that has no place yet. By default that is on the CPU.
        reads_now: whether its tensors are needed before the others are filled.
    """

    is_flexible: bool = False
    is_owned: bool = False
    is_top: bool = False
    ranks: Sequence[int] | None = None
    or_any: bool = False
    allocate: Callable[[str, LazyTensor], tuple[torch.Tensor, LiveTensor] | None] | None = None
    reads_now: bool = False


Handler = Callable[["Restorer", Any, SavedNode | None, Place], Any]


class Restorer:
    """Attributes:
    used: the saved keys that this rank takes.
    restored: how many entries it has restored so far.
    missing: the live keys that the checkpoint lacks.
    problems: why the load cannot go on, as clauses.
    steps: the changes to the job, each with its phase and key.
    unexpected: the saved keys that were left to a module's hooks, and that these did not take.
    restored_groups: the ids of keyed optimizers' groups whose settings are restored.
    has_sharded_parameters: whether the job has sharded tensors other than tables, as under FSDP2.
    group_orders: by the id of an optimizer whose groups are restored, the saved index of each group, if known.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        saved: SavedState,
        adapted: Adapted,
        fixed: Collection[str],
        handlers: Mapping[type[Node], Handler],
        rank: int,
        world_size: int,
    ) -> None:
        self.allow = checkpoint.allow
        self.saved = saved
        self.targets = Targets()
        self.used = set(saved.keys) - set(adapted.unused)
        self.restored = 0
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.problems = list(adapted.problems)
        self.notes = list(adapted.notes)
        self.steps: list[tuple[Phase, str, Callable[[], object]]] = []
        self.group_orders: dict[int, list[int | None]] = {}
        self.restored_groups: set[int] = set()
        self.has_sharded_parameters = False
        manifest = checkpoint.manifest
        # Only our own saves, since they record roles, tell an empty state dict from one that was never saved.
        self.records_empty_dicts = bool(manifest and not manifest.job and manifest.roles is not None)
        self._adapted = adapted
        self._unmatched = set(adapted.unused)
        self._fixed = fixed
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
            self._update_child(root, name, self.restore(child, by_name.get(name), Place()))
            restored[name] = self.restored > before
        return restored

    def _update_child(self, parent: Branch, name: str, value: Any) -> None:
        if value is not parent.children[name].value:
            self.later(Phase.CONTAINERS, parent.key, operator.setitem, parent.value, parent.names[name], value)

    def restore(self, node: Node | None, saved: SavedNode | None, place: Place) -> Any:
        """Returns what is to stand at a place. Either side may have nothing there."""
        if node is None:
            assert saved
            return self.rebuild(None, saved, place)
        handler = self._handlers.get(type(node.state if isinstance(node, Owner) else node))
        if handler:
            return handler(self, node, saved, place)
        if isinstance(node, Owner):
            return self._restore_stateful(node, saved)
        if isinstance(node, PerRankLeaf):
            self._restore_per_rank(node, saved)
            return node.value
        if isinstance(node, TensorLeaf) and node.key in self._fixed:
            return self.fill_fixed(node)
        if isinstance(node, Branch) and node.children and not place.is_flexible:
            return self._update_container(node, saved)
        if saved is None:
            self.mark_missing(node)
            return node.value
        return self.rebuild(node, saved, replace(place, is_flexible=True))

    def mark_missing(self, node: Node) -> None:
        self.missing += [leaf.key for leaf in node.walk() if not isinstance(leaf, (Branch, Owner))]

    def adapted_source(self, key: str) -> LazyTensor | None:
        """Returns the values for a key of the layout, with that key's shape and dtype."""
        entry = self._adapted.catalog.entries.get(key) if key in self._fixed else None
        return entry if isinstance(entry, LazyTensor) and key not in self._unmatched else None

    def fill_fixed(self, leaf: TensorLeaf, in_place: bool = True) -> Any:
        source = self.adapted_source(leaf.key)
        if source is None:
            self.missing.append(leaf.key)
            return leaf.value
        self.restored += 1
        if in_place or leaf.is_sharded:
            self.targets.add(leaf.key, source, leaf.tensor)
            return leaf.value
        return self.fill_new(leaf.key, source, leaf, Place())

    def _restore_stateful(self, node: Owner, saved: SavedNode | None) -> Any:
        if saved is None:
            count = len(self.missing)
            self.mark_missing(node)
            if count == len(self.missing) and self.records_empty_dicts:
                self.missing.append(node.key)
        else:
            state = self.restore(node.state, saved, Place(is_flexible=True, is_owned=True, is_top=True))
            self.later(Phase.STATEFULS, node.key, node.value.load_state_dict, state)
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

    def _update_container(self, node: Branch, saved: SavedNode | None) -> Any:
        """A container of the caller's own keeps its keys, and gets their values. A list may grow."""
        if saved and saved.own_leaf in self.saved.catalog.entries:
            self._update_from_whole(node, self.rebuild(None, saved, Place(is_flexible=True, reads_now=True)))
            return node.value
        children = saved.children(node.children) if saved else []
        by_name = {child.name: child.node for child in children if child.name is not None}
        values = {text: self.restore(child, by_name.get(text), Place()) for text, child in node.children.items()}
        if isinstance(node.value, tuple):
            return tuple(values.values())
        for text, value in values.items():
            self._update_child(node, text, value)
        if isinstance(node.value, list):
            for child in children:
                if child.name is None and type(child.step) is int:
                    item = self.rebuild(None, child.node, Place(is_flexible=True))
                    self.later(Phase.CONTAINERS, node.key, node.value.extend, [] if item is ABSENT else [item])
        return node.value

    def _update_from_whole(self, node: Branch, whole: Any) -> None:
        """Through torch 2.3, DCP stored a container without tensors as one value."""
        for text, child in node.children.items():
            try:
                value = whole[node.names[text]]
            except (LookupError, TypeError):
                self.mark_missing(child)
                continue
            if isinstance(child, Branch) and child.children:
                self._update_from_whole(child, value)
            elif isinstance(child, (Branch, ValueLeaf)):
                self._update_child(node, text, value)
            else:
                self.mark_missing(child)

    def rebuild(self, node: Node | None, saved: SavedNode, place: Place) -> Any:
        """Returns what was saved at a place, or ABSENT if all of it is another rank's."""
        key = saved.own_leaf
        if key in self.saved.catalog.entries:
            assert key is not None
            entry = self.take(key, replace(place, or_any=place.or_any or (node is not None and place.ranks is None)))
            if entry is None:
                return ABSENT
            if isinstance(entry, Value):
                return self._decode(entry, node)
            return self._tensor(key, entry, node if isinstance(node, TensorLeaf) else None, place)
        if isinstance(node, TensorLeaf) and node.is_sharded:
            self.problems.append(f"{node.key!r} is a tensor here, and a container in the checkpoint")
        return self.rebuild_container(node if isinstance(node, Branch) else None, saved, place)

    def take(self, key: str, place: Place) -> Entry | None:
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

    def rebuild_container(self, node: Branch | None, saved: SavedNode, place: Place) -> Any:
        live = node.children if node else {}
        inner = replace(place, is_top=False)
        children = saved.children(live)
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
        return self.build(saved.key, items, node)

    def _stays(self, name: str, node: Node, place: Place) -> bool:
        """Whether a live entry that was not saved is missing, and stays as it is. Otherwise it came after the save."""
        if place.is_top and name.isidentifier():
            return True
        if isinstance(node, Branch) and not node.children:
            return not self.records_empty_dicts
        return any(below.key in self._fixed or isinstance(below, (Owner, PerRankLeaf)) for below in node.walk())

    def build(self, saved_key: str, items: list[tuple[str | int, Any]], node: Branch | None) -> Any:
        """Returns a container of the saved type."""
        if all(type(step) is int for step, _ in items):
            items = sorted(items, key=lambda item: item[0])
        record = self.saved.catalog.containers.get(saved_key)
        container, has_saved_type = build_container(record, items, node.value if node else None, self.allow)
        if record and not has_saved_type:
            message = f"it was a {record.type}, and is a {type(container).__name__} now; allow= keeps its class"
            self.notes.append(Note("unchecked", saved_key, message))
        return container

    def _tensor(self, key: str, source: LazyTensor, leaf: TensorLeaf | None, place: Place) -> Any:
        if place.reads_now:
            with Context() as context:
                values = source.numpy(context)
                context.reader.settle()
            return as_torch(values).to(leaf.value.device if leaf else "cpu")
        if leaf is None:
            return self.fill_new(key, source, None, place)
        target = leaf.tensor
        if leaf.is_sharded:
            return self._fill_sharded(source, leaf)
        is_alike = (source.shape, source.dtype) == (target.shape, target.dtype)
        if is_alike and (not place.is_owned or target.nbytes >= LARGE_BYTES) and self._is_free(leaf):
            self.targets.add(leaf.key, source, target)
            return leaf.value
        return self.fill_new(key, source, leaf, place)

    def _is_free(self, leaf: TensorLeaf) -> bool:
        """A fresh object may hold one tensor twice, or a broadcast one, where the saved one had values of its own."""
        return leaf.value.is_contiguous() and self.targets.reserve(leaf.tensor)

    def _fill_sharded(self, source: LazyTensor, leaf: TensorLeaf) -> Any:
        target = leaf.tensor
        if source.shape != target.shape:
            self.wrong_shape(leaf.key, source.shape, target.shape)
        elif source.dtype == target.dtype or not target.local:
            self.targets.add(leaf.key, source, target)
        elif is_float(source.dtype) and is_float(target.dtype):
            self.notes.append(Note("cast", leaf.key, f"from {source.dtype} to {target.dtype}"))
            self.targets.add(leaf.key, Cast(leaf.key, source, target.dtype), target)
        else:
            self.problems.append(
                f"{leaf.key!r} is {source.dtype} in the checkpoint, which cannot become {target.dtype}"
            )
        return leaf.value

    def wrong_shape(self, key: str, saved: tuple[int, ...], live: tuple[int, ...]) -> None:
        self.problems.append(f"{key!r} is {format_shape(saved)} in the checkpoint and {format_shape(live)} here")

    def fill_new(self, key: str, source: LazyTensor, like: TensorLeaf | None, place: Place) -> torch.Tensor:
        """Returns a new tensor, which will be filled with the saved values in their own dtype."""
        made = place.allocate(key, source) if place.allocate else None
        if made is None:
            device = like.value.device if like else "cpu"
            tensor = torch.empty(source.shape, dtype=torch_dtype(source.dtype), device=device)
            made = tensor, LiveTensor.of(key, tensor)
        self.targets.add(key, source, made[1])
        return made[0]

    def replace_contents(self, node: Branch, state: Any) -> Any:
        """Makes a dict of the caller's own hold the restored state, for the caller to load."""

        def replace_all() -> None:
            node.value.clear()
            node.value.update(state)

        if not isinstance(node.value, dict):
            return state
        self.later(Phase.STATEFULS, node.key, replace_all)
        return node.value
