"""Finds each live parameter in a saved optimizer: by name where both sides have names, else by position."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ckpt.core.notes import Note
from ckpt.tables.keys import KeyPairs, paired
from ckpt.training.capture.nodes import Branch, Node, OptimizerBranch
from ckpt.training.capture.optimizers import LiveParameter
from ckpt.training.capture.settings import saved_group
from ckpt.training.loading.findings import Findings
from ckpt.training.loading.place import ABSENT, Place, Tree
from ckpt.training.loading.saved_state import SavedNode, SavedState
from ckpt.training.loading.warm_start import WarmStart

PARTS = ("state", "param_groups")  # the entries of a state dict that every optimizer has
MEMBERS = ("params", "param_names")  # the entries of a group that list its parameters


class SavedParameter(NamedTuple):
    """One parameter of a saved optimizer.

    Attributes:
        id: the text of what the saved state dict calls it.
        ranks: those on which that id is this parameter, or None for all.
    """

    id: str
    ranks: tuple[int, ...] | None = None


class SavedGroup(NamedTuple):
    """A saved parameter group. `position` is None for a keyed optimizer's, which the manifest records."""

    position: int | None
    settings: dict[str, Any]


class SavedOptimizer:
    """What a checkpoint has for one live optimizer.

    Args:
        moved: the live parameters that have changed between a fused and a dense optimizer.

    Attributes:
        key, branch, live: those of the live optimizer.
        live_states: each parameter's live state, by the text of its id.
        exists: whether it has anything.
        settings: what the manifest records, by the parameter's name.
        states: each parameter's saved state, by the text of its id.
    """

    def __init__(
        self,
        branch: OptimizerBranch,
        saved: SavedNode | None,
        *,
        moved: Collection[LiveParameter],
        tree: Tree,
        saved_state: SavedState,
        warm_start: WarmStart,
        findings: Findings,
    ) -> None:
        key = branch.key
        self.key = key
        self.branch = branch
        self.live = branch.optimizer
        by_id = branch.children["state"]
        self.live_states: Mapping[str, Node] = by_id.children if isinstance(by_id, Branch) else {}
        self._rank = saved_state.rank
        self._moved = set(moved)
        self._tree = tree
        self._saved_state = saved_state
        self._warm_start = warm_start
        self._findings = findings
        recorded = self._saved_state.catalog.settings
        same_names = [name for name in recorded if warm_start.pairs.name_of(name) == warm_start.pairs.name_of(key)]
        recorded_key = paired([key], same_names).get(key)
        self.settings: Mapping[str, dict[str, Any]] = recorded[recorded_key] if recorded_key is not None else {}
        self.exists = saved is not None or recorded_key is not None
        self._leaves = saved.leaves if saved else []
        parts = {child.name: child.node for child in saved.children(PARTS)} if saved else {}
        self._groups_node = parts.get("param_groups")
        self._groups: dict[tuple[int, ...] | None, list[dict[str, Any]]] = {}
        self._group_indexes: dict[tuple[int, ...] | None, dict[str, int]] = {}
        by_parameter = parts["state"].children(self._possible_ids()) if "state" in parts else []
        self.states = {str(child.step): child for child in by_parameter}

    def _possible_ids(self) -> set[str]:
        """Returns the ids at which a key is cut. A live position is none, since a saved name may start with digits."""
        names = {text for text in self.live.parameters if not text.isdigit()}
        if self.has_groups:
            return names.union(self.parameter_ids())
        return names if self.settings else set(self.live.parameters)

    def parameter_ids(self) -> list[str]:
        """Returns the ids that the saved groups list, in order."""
        return [str(own) for group in self.groups() for own in group["params"]]

    @property
    def has_groups(self) -> bool:
        return self._groups_node is not None

    def groups(self, ranks: tuple[int, ...] | None = None) -> list[dict[str, Any]]:
        """Returns the parameter groups as these ranks have saved them."""
        if ranks not in self._groups:
            place = Place(is_flexible=True, ranks=ranks, reads_now=True)
            groups = self._tree.restore(None, self._groups_node, place) if self._groups_node else ABSENT
            self._groups[ranks] = [] if groups is ABSENT else _as_groups(groups, self._warm_start)
            members = enumerate(group["params"] for group in self._groups[ranks])
            self._group_indexes[ranks] = {str(own): index for index, ids in members for own in ids}
        return self._groups[ranks]

    @functools.cached_property
    def differs_by_rank(self) -> bool:
        """Whether the ranks have saved different values under the same keys."""
        records = self._saved_state.catalog.ranks
        return any(leaf.key in records and len(records[leaf.key].groups) > 1 for leaf in self._leaves)

    @functools.cached_property
    def matches(self) -> dict[LiveParameter, SavedParameter]:
        """The saved parameter of each live one that has any."""
        live = list(self.live.parameters.values())
        by_name = self._by_name()
        pairs = KeyPairs(by_name, (parameter.name for parameter in live if parameter.name))
        saved_names = {parameter: pairs.saved_key(parameter.name) for parameter in live}
        matches = {parameter: by_name[name] for parameter, name in saved_names.items() if name is not None}
        if len(matches) == len(live):
            return matches
        if not (self.has_groups and self.live.groups):
            for parameter in live:
                if str(parameter.id) in self.states:
                    matches.setdefault(parameter, SavedParameter(str(parameter.id)))
            return matches
        return self._with_positions(matches, by_name)

    def _by_name(self) -> dict[str, SavedParameter]:
        by_name = {}
        for name, settings in self.settings.items():
            places = settings.get("positions", [[name, None]])
            own = [place for place in places if place[1] is None or self._rank in place[1]]
            saved_id, ranks = (own or places)[0]
            by_name[name] = SavedParameter(str(saved_id), ranks and tuple(ranks))
        ids = {}  # by the names that the state dict itself has
        if not any("positions" in settings for settings in self.settings.values()):
            for group in self.groups():
                for saved_id, name in zip(group["params"], group.get("param_names") or group["params"]):
                    if isinstance(name, str):
                        ids[name] = str(saved_id)
        # Beside positions, a name stands for state that belongs to no parameter.
        if not any(saved_id.isdigit() for saved_id in self.parameter_ids()):
            listed = set(ids.values())
            ids.update({text: text for text in self.states if not text.isdigit() and text not in listed})
        recorded_names = paired(ids, by_name)  # earlier releases have recorded names without their wrappers
        recorded = {name: by_name.pop(recorded_name) for name, recorded_name in recorded_names.items()}
        for name, saved_id in ids.items():
            by_name[name] = SavedParameter(saved_id, recorded[name].ranks if name in recorded else None)
        return by_name

    def _with_positions(
        self, matches: dict[LiveParameter, SavedParameter], by_name: Mapping[str, SavedParameter]
    ) -> dict[LiveParameter, SavedParameter]:
        """Pairs the parameters that no name has paired, as torch does, if the groups have the same sizes."""
        live = list(self.live.parameters.values())
        have_names = bool(by_name or self._moved) and all(parameter.name for parameter in live)
        sizes = [len(group["params"]) for group in self.live.groups]
        saved_sizes = [len(group["params"]) for group in self.groups()]
        if self.differs_by_rank and not all(self._saved_state.is_same_world(leaf.key) for leaf in self._leaves):
            if not have_names:
                self._findings.problems.append(
                    f"the ranks that saved {self.key!r} held different state, which cannot be told apart without "
                    "the names of its parameters. Load it under the same world size"
                )
            return matches
        if sizes != saved_sizes:
            if not have_names:
                self._findings.problems.append(
                    f"'{self.key}.param_groups' has {saved_sizes} parameters in the checkpoint, {sizes} here"
                )
            return matches
        if not have_names and self.states and any(map(self._warm_start.is_new, live)):
            message = "it was saved without names, so its state goes by position, although the job has new parameters"
            self._findings.notes.append(Note("unchecked", self.key, f"{message}; exclude it if the others have moved"))
        taken = {saved.id for saved in matches.values() if saved.ranks is None or self._rank in saved.ranks}
        for parameter, saved_id in zip(live, self.parameter_ids()):
            if parameter not in matches and saved_id not in taken and parameter not in self._moved:
                matches[parameter] = SavedParameter(saved_id)
                if have_names and not self._warm_start.leaves_out_state_of(parameter):
                    message = "the checkpoint has no parameter of this name, so it gets the state at its position"
                    self._findings.notes.append(Note("unchecked", f"{self.key}.state.{parameter.name}", message))
        return matches

    def settings_of(self, parameter: LiveParameter) -> Mapping[str, Any]:
        """Returns what the manifest records about a live parameter."""
        return self.settings.get(self._recorded_names.get(parameter.name, ""), {})

    @functools.cached_property
    def _recorded_names(self) -> dict[str, str]:
        return paired((parameter.name for parameter in self.live.parameters.values()), self.settings)

    def group_of(self, parameter: LiveParameter) -> SavedGroup | None:
        """Returns the group that a live parameter was saved in, unless that was of the other kind of optimizer."""
        if parameter in self._moved:
            return None
        saved = self.matches.get(parameter)
        if saved and self.has_groups:
            groups = self.groups(saved.ranks)
            index = self._group_indexes[saved.ranks].get(saved.id)
            if index is not None:
                return SavedGroup(index, without_members(groups[index]))
        settings = self.settings_of(parameter)
        # `reshard` leaves the record of a table that it moves as it was.
        if "group" in settings and ("kernel" in settings) == parameter.is_fused:
            return SavedGroup(None, saved_group(self.key, settings, self._saved_state.allow))
        return None


def _as_groups(saved: Any, warm_start: WarmStart) -> list[dict[str, Any]]:
    """Returns what stands under `param_groups` as a list of groups."""
    candidates = saved.values() if isinstance(saved, dict) else saved
    groups = [group for group in candidates if isinstance(group, dict) and "params" in group]
    if groups or not isinstance(saved, dict):
        return [_with_renamed_members(group, warm_start) for group in groups]
    # With `flatten_optimizer_state_dict`, torch writes each setting once for each parameter, as `<name>.<setting>`.
    by_name: dict[str, dict[str, Any]] = {}
    for key, value in saved.items():
        name, _, setting = str(key).rpartition(".")
        if setting != "param_names":  # it lists the whole group, of which a warm start may have left out some
            by_name.setdefault(name, {})[setting] = value
    for _, run in itertools.groupby(by_name, key=lambda name: repr(by_name[name])):
        names = list(run)
        groups.append({**by_name[names[0]], "params": names})
    return groups


def _with_renamed_members(group: dict[str, Any], warm_start: WarmStart) -> dict[str, Any]:
    """A rename changes keys, and these names were saved as values."""
    lists = [name for name in MEMBERS if isinstance(group.get(name), list)]
    return {**group, **{name: [warm_start.name_of(member) for member in group[name]] for name in lists}}


def without_members(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in MEMBERS}
