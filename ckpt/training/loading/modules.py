"""Restores a module's state dict.

Its keys and shapes are checked before anything changes, except below a module that has load hooks of its own. That
one gets what was saved, and judges for itself.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping
from typing import Any

from ckpt.core.tensors.records import ContainerRecord
from ckpt.live.compat.torch_modules import EXTRA_STATE, load_module, prefixes_with_load_hooks
from ckpt.live.framework import framework
from ckpt.tables.keys import KeyPairs, paired, unwrapped
from ckpt.tables.table import TableCatalog
from ckpt.training.capture.nodes import ModuleBranch, Owner, TensorLeaf
from ckpt.training.loading.changes import JobChanges, Phase
from ckpt.training.loading.findings import Findings
from ckpt.training.loading.fitted import Fitted
from ckpt.training.loading.place import ABSENT, Place, Tree
from ckpt.training.loading.saved_state import SavedNode, SavedState
from ckpt.training.loading.tensors import LARGE_BYTES, TensorRestorer

_DEFAULT_VERSION = {"version": 1}


class ModuleRules:
    """What a module allows of the saved state."""

    def __init__(self, branch: ModuleBranch, containers: Mapping[str, ContainerRecord]) -> None:
        self._branch = branch
        self._prefixes = prefixes_with_load_hooks(branch.module) if branch.module is not None else []
        self._plain_prefixes = tuple(map(unwrapped, self._prefixes))
        self._own_versions = getattr(branch.value, "_metadata", None)
        key = unwrapped(branch.key)
        record = containers.get(branch.key) or next((containers[k] for k in containers if unwrapped(k) == key), None)
        self.versions = self._saved_versions(record)

    def _saved_versions(self, record: ContainerRecord | None) -> Any:
        """Returns the `_metadata` to load with. A checkpoint without versions is taken to have the module's own."""
        if self._own_versions is None or record is None or record.versions is None:
            return self._own_versions
        by_plain_name = {_plain_prefix(name): version for name, version in record.versions.items()}
        versions = collections.OrderedDict()
        for name in self._own_versions:
            versions[name] = dict(record.versions.get(name) or by_plain_name.get(_plain_prefix(name), _DEFAULT_VERSION))
        return versions

    def has_hooks(self, name: str) -> bool:
        """Whether a module with load hooks gets this entry. Unless it is one of its tensors, only its name tells."""
        if name in self._branch.paths:
            return self._branch.paths[name].startswith(tuple(self._prefixes))
        return unwrapped(name).startswith(self._plain_prefixes)

    def live_name(self, saved_name: str) -> str:
        """Returns a saved name with the wrappers that the state dict has in front of the module that will get it."""
        plain = unwrapped(saved_name)
        prefix = max((one for one in self._plain_prefixes if plain.startswith(one)), key=len)
        for name in self._branch.children:
            if unwrapped(name).startswith(prefix):
                return name.removesuffix(unwrapped(name).removeprefix(prefix)) + plain.removeprefix(prefix)
        return saved_name

    @functools.cached_property
    def _upgraded(self) -> tuple[str, ...]:
        own = self._own_versions or {}
        return tuple(_plain_prefix(name) for name in own if self.versions[name] != own[name])

    def is_upgraded(self, name: str) -> bool:
        """Whether a hook may take the entry from an older version of its module to this one."""
        may_have_hooks = self._branch.module is None or self.has_hooks(name)
        return may_have_hooks and unwrapped(name).startswith(self._upgraded)

    @functools.cached_property
    def _holders(self) -> collections.Counter[int]:
        leaves = (child for child in self._branch.children.values() if isinstance(child, TensorLeaf))
        return collections.Counter(_address(leaf) for leaf in leaves)

    def wants_copy(self, name: str, leaf: TensorLeaf) -> bool:
        """A hook may compare the saved values with the module's own, or make these from those."""
        if self.is_upgraded(name):
            return True
        is_tied = self._holders[_address(leaf)] > 1  # only in place are the saved values of tied weights compared
        return self.has_hooks(name) and leaf.tensor.nbytes < LARGE_BYTES and not is_tied

    def flexible_keys(self, source: TableCatalog, pairs: KeyPairs) -> set[str]:
        """Returns the tensors that take the saved shape: extra state, and buffers that a hook may resize."""
        module = self._branch.module
        keys: set[str] = set()
        for name, child in self._branch.children.items():
            leaves = [leaf for leaf in child.walk() if isinstance(leaf, TensorLeaf) and not leaf.is_sharded]
            if name.endswith(EXTRA_STATE):
                keys.update(leaf.key for leaf in leaves)
            elif isinstance(child, TensorLeaf) and leaves:
                saved_shape = getattr(source.entries.get(pairs.saved_key(child.key) or ""), "shape", None)
                is_buffer = self.has_hooks(name) and name not in self._branch.parameters
                is_unfilled = module is None and not child.value.numel()
                may_be_resized = is_buffer or is_unfilled or self.is_upgraded(name)
                if may_be_resized and saved_shape not in (None, child.tensor.shape):
                    keys.add(child.key)
        return keys


def _plain_prefix(module_path: str) -> str:
    return unwrapped(f"{module_path}.") if module_path else ""


def _address(leaf: TensorLeaf) -> int:
    return next((shard.tensor.data_ptr() for shard in leaf.tensor.local), 0)


class ModuleRestorer:
    """Restores modules and their state dicts.

    Attributes:
        not_found: the live keys that the modules' load hooks have reported as missing, once they have run.
        not_taken: the saved keys that were left to those hooks, and that they did not take.
    """

    def __init__(
        self,
        *,
        tree: Tree,
        tensors: TensorRestorer,
        saved_state: SavedState,
        fitted: Fitted,
        findings: Findings,
        changes: JobChanges,
    ) -> None:
        self.not_found: list[str] = []
        self.not_taken: list[str] = []
        self._tree = tree
        self._tensors = tensors
        self._saved_state = saved_state
        self._fitted = fitted
        self._findings = findings
        self._changes = changes

    def restore(self, node: Owner | ModuleBranch, saved: SavedNode | None, place: Place) -> Any:
        """Returns the module, which will be loaded; or the state dict for whoever will load it."""
        branch = node.state if isinstance(node, Owner) else node
        assert isinstance(branch, ModuleBranch)
        if saved is None:
            self._findings.mark_missing(branch)
            return node.value
        rules = ModuleRules(branch, self._saved_state.catalog.containers)
        is_owned = isinstance(node, Owner) or place.is_owned
        state, left_to_hooks = self._rebuild(branch, saved, rules, is_owned)
        if branch.module is not None:
            self._changes.add(Phase.AFTER_STATEFULS, node.key, framework().forget_history, branch.module)
        if isinstance(node, Owner):
            self._changes.add(Phase.MODULES, node.key, self._load, branch, state, left_to_hooks)
            return node.value
        if is_owned or not isinstance(branch.value, dict):
            return state
        if rules.versions is not None:
            self._changes.add(Phase.CONTAINERS, node.key, setattr, branch.value, "_metadata", rules.versions)
        return self._changes.replace_contents(branch, state)

    def _rebuild(
        self, branch: ModuleBranch, saved: SavedNode, rules: ModuleRules, is_owned: bool
    ) -> tuple[Any, dict[str, str]]:
        """Returns the state dict to load, and by name the key of each entry that only the hooks can account for."""
        children = saved.children(branch.children)
        by_name = {child.name: child.node for child in children if child.name is not None}
        flexible = Place(is_flexible=True, is_owned=is_owned)
        state: Any = collections.OrderedDict() if rules.versions is not None else {}
        left_to_hooks = {}
        for name, child in branch.children.items():
            own_name = branch.names[name]
            if rules.has_hooks(name) and name not in by_name:
                left_to_hooks[name] = child.key
            elif isinstance(child, TensorLeaf) and self._fitted.source(child.key):
                state[own_name] = self._tensors.fill_fixed(child, in_place=not rules.wants_copy(name, child))
            else:
                state[own_name] = self._tree.restore(child, by_name.get(name), flexible if name in by_name else Place())
        for step, live_name, node in children:
            if live_name is None and rules.has_hooks(str(step)):
                value = self._tree.restore(None, node, flexible)
                if value is not ABSENT:
                    state[rules.live_name(str(step))] = value
                    left_to_hooks[rules.live_name(str(step))] = node.key
            elif live_name is None and is_owned and branch.module is None and rules.versions is None:
                # Only its names make it look like a module's. It may be an average that gains them one by one.
                value = self._tree.restore(None, node, flexible)
                if value is not ABSENT:
                    state[step] = value
        if rules.versions is not None:
            state._metadata = rules.versions
        return state, left_to_hooks

    def _load(self, branch: ModuleBranch, state: Any, left_to_hooks: Mapping[str, str]) -> None:
        assert branch.module is not None
        for name, table in branch.tables.items():
            if not table.is_data_parallel:  # it is filled already. TorchRec's own load would copy it once more.
                state.pop(name, None)
        # A value that is not in the module's own memory takes effect only if the module finds it.
        must_be_found = {
            name: child.key for name, child in branch.children.items() if state.get(name) is not child.value
        }
        must_be_found.update(left_to_hooks)
        missing, unexpected = load_module(branch.module, state)
        # Some wrappers report their keys with segments that their state dict leaves out.
        names = paired([*missing, *unexpected], [*branch.children, *left_to_hooks])
        self.not_found += [left_to_hooks[names[name]] for name in missing if names.get(name) in left_to_hooks]
        self.not_taken += [must_be_found[names[name]] for name in unexpected if names.get(name) in must_be_found]
