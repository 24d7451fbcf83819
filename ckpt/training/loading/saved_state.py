"""A checkpoint as the nested state that was saved, and as one rank is to see it."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ckpt.checkpoint.opened import Checkpoint
from ckpt.checkpoint.replicas import is_learned, no_single_value
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import KeyPath, key_of
from ckpt.core.tensors.records import RANK_COPIES, rank_copy_key
from ckpt.engine.ranks.team import Team
from ckpt.tables.keys import KeyPairs, top_names, unwrapped
from ckpt.tables.table import TableCatalog


class SavedLeaf(NamedTuple):
    """An entry, with its path below some node. An empty container has no entry, and counts as a leaf all the same."""

    path: KeyPath
    key: str


class SavedChild(NamedTuple):
    """A child of a saved node. `name` is that of the live child that it belongs to, or None if there is none."""

    step: str | int
    name: str | None
    node: SavedNode


@dataclass
class SavedNode:
    """One place in the saved state, and the leaves at or below it."""

    key: str
    leaves: list[SavedLeaf] = field(default_factory=list)

    @property
    def own_leaf(self) -> str | None:
        """The key of the leaf that stands here, if this is no container."""
        for path, key in self.leaves:
            if not path:
                return key
        return None

    def children(self, live_names: Collection[str] = (), whole_names: Collection[str] = ()) -> list[SavedChild]:
        """Returns the children in their saved order, each paired with the live child of the same name.

        The two sides may nest their keys differently, as a flat safetensors file does, and may have other wrappers.

        Args:
            live_names: those of the live children.
            whole_names: those among them for which no saved name is cut in two.
        """
        direct = self._direct_children(live_names)
        if direct is not None:
            return direct
        leaves = [leaf for leaf in self.leaves if leaf.path]
        own_names: set[str] = set()
        if not self.key:
            own_names = top_names({leaf.key: leaf.path for leaf in leaves}, {name: (name,) for name in live_names})
        starts = [_same_start(leaf.path, live_names) for leaf in leaves]
        if live_names and None in starts:
            plain_names = {unwrapped(name, own_names) for name in live_names}
            starts = [
                _start(leaf.path, live_names, plain_names, own_names) if start is None else start
                for leaf, start in zip(leaves, starts)
            ]
        names = _live_names_of([start for start in starts if start is not None], live_names, own_names)
        children: dict[tuple[bool, str], SavedChild] = {}
        for leaf, start in zip(leaves, starts):
            name = None if start is None else names.get(start)
            step = leaf.path[0]
            rest = leaf.path[1:]
            if start is not None and name is not None and (start != str(step) or start != name):
                step = name
                rest = path_after(leaf.path, start.count(".") + 1)
            if name in whole_names and rest and rest != leaf.path[-len(rest) :]:
                name = None
                step = leaf.path[0]
                rest = leaf.path[1:]
            identity = (name is None, str(step) if name is None else name)
            if identity not in children:
                key = leaf.key.removesuffix(f".{key_of(rest)}") if rest else leaf.key
                children[identity] = SavedChild(step, name, SavedNode(key))
            children[identity].node.leaves.append(SavedLeaf(rest, leaf.key))
        return list(children.values())

    def _direct_children(self, live_names: Collection[str]) -> list[SavedChild] | None:
        """Returns the children if all are leaves whose pairing is obvious, as in each parameter's optimizer state."""
        children = []
        for path, key in self.leaves:
            if len(path) != 1 or (live_names and str(path[0]) not in live_names):
                return None
            name = str(path[0]) if live_names else None
            children.append(SavedChild(path[0], name, SavedNode(key, [SavedLeaf((), key)])))
        return children


def _same_start(path: KeyPath, live_names: Collection[str]) -> str | None:
    """Returns the first step of a path if that is its live name, as it is unless the sides are nested differently."""
    first = str(path[0])
    return first if first in live_names and (len(path) == 1 or key_of(path) not in live_names) else None


def _start(
    path: KeyPath, live_names: Collection[str], plain_names: Collection[str], own_names: Collection[str]
) -> str | None:
    """Returns the leading segments of a path that may be one of the live names, or None. An exact match comes first."""
    segments = key_of(path).split(".")
    starts = [".".join(segments[:count]) for count in range(len(segments), 0, -1)]
    exact = (start for start in starts if start in live_names)
    proposed = (start for start in starts if unwrapped(start, own_names) in plain_names)
    return next(itertools.chain(exact, proposed), None)


def _live_names_of(starts: Collection[str], live_names: Collection[str], own_names: Collection[str]) -> dict[str, str]:
    """Returns the live name that each start is paired with. It raises a CheckpointError for a collision."""
    if all(start in live_names for start in starts):
        return {start: start for start in starts}
    pairs = KeyPairs(starts, live_names, own_names)
    by_name = {name: pairs.saved_key(name) for name in live_names}
    return {start: name for name, start in by_name.items() if start is not None}


def path_after(path: KeyPath, segments: int) -> KeyPath:
    """Returns the rest of a path, after this many dotted segments."""
    for index, step in enumerate(path):
        own = str(step).count(".") + 1
        if own > segments:
            head = str(step).split(".", segments)[-1] if segments else step
            return (head, *path[index + 1 :])
        segments -= own
    return ()


class SavedState:
    """The saved tree, and which of the ranks' values under each key this rank gets.

    Attributes:
        root: the top of the tree, without the copies that ranks have of their own.
        allow: the classes that its plain values may hold.
        records_empty_dicts: whether it tells an empty state dict from one that was never saved.
        notes: one for each key that this rank gets from another.
    """

    def __init__(self, catalog: TableCatalog, checkpoint: Checkpoint, team: Team) -> None:
        self.catalog = catalog
        self.allow = checkpoint.allow
        self._location = checkpoint.location
        manifest = checkpoint.manifest
        self.records_empty_dicts = bool(manifest and not manifest.job and manifest.roles is not None)  # our own saves
        self.notes: list[Note] = []
        self.rank = team.rank
        self.world_size = team.size
        paths = {key: path for key, path in catalog.paths.items() if not key.startswith(f"{RANK_COPIES}.")}
        self.keys = list(paths)
        paths.update(_empty_containers(catalog))
        self.root = SavedNode("", [SavedLeaf(path, key) for key, path in paths.items()])

    def is_same_world(self, key: str) -> bool:
        record = self.catalog.ranks.get(key)
        return record is None or record.world_size == self.world_size

    def stored_key(self, key: str, ranks: Sequence[int] | None = None, or_any: bool = False) -> str | None:
        """Returns the key under which this rank's value of an entry is stored, or None if it had none.

        Args:
            key: the entry.
            ranks: those whose value is wanted. By default this rank's under the saved world size, else any.
            or_any: whether another rank's value will do, if none of those had one.
        """
        record = self.catalog.ranks.get(key)
        if record is None:
            return key
        if record.world_size == self.world_size and (ranks is None or self.rank in ranks):
            ranks = [self.rank]
        groups = [group for group in record.groups if ranks is None or not set(group).isdisjoint(ranks)]
        if not groups and not or_any:
            return None
        groups = groups or list(record.groups)
        stored = key if groups[0] == record.groups[0] else rank_copy_key(key, groups[0])
        if len(groups) > 1 and is_learned(key, self.catalog.entries[key]):
            raise no_single_value(self._location, [key])
        if len(groups) > 1 or stored not in self.catalog.entries:
            message = f"the {record.world_size} ranks that saved it held different values, and one rank's is loaded"
            self.notes.append(Note("diverged", key, message))
        return stored if stored in self.catalog.entries else key

    def as_this_rank(self, keys: Collection[str]) -> TableCatalog:
        """Returns the catalog with this rank's own value under each of these keys."""
        entries = dict(self.catalog.entries)
        for key in keys:
            entries[key] = self.catalog.entries[self.stored_key(key, or_any=True) or key]
        return replace(self.catalog, entries=entries)


def _empty_containers(catalog: TableCatalog) -> dict[str, KeyPath]:
    """Returns the path of each recorded container that has no entry below it."""
    if not any(record.keys == () for record in catalog.containers.values()):
        return {}
    known: dict[str, KeyPath] = {"": ()}
    lists = {key for key, record in catalog.containers.items() if record.type in ("builtins.list", "builtins.tuple")}
    for path in catalog.paths.values():
        for depth in range(1, len(path) + 1):
            known[key_of(path[:depth])] = path[:depth]
            if type(path[depth - 1]) is int:
                lists.add(key_of(path[: depth - 1]))
    empty = {}
    for key in sorted(catalog.containers.keys() - known.keys(), key=len):
        parent = key
        while parent not in known:
            parent = parent.rpartition(".")[0]
        text = key.removeprefix(f"{parent}.") if parent else key
        known[key] = (*known[parent], int(text) if parent in lists and text.isdigit() else text)
        if catalog.containers[key].keys == ():
            empty[key] = known[key]
    return empty
