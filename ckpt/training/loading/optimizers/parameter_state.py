"""Restores the `state` of an optimizer's state dict, parameter by parameter."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ckpt.core.notes import Note
from ckpt.tables.classify import is_fused_state
from ckpt.tables.keys import keys_below
from ckpt.training.capture.nodes import Branch, Node, TensorLeaf
from ckpt.training.capture.optimizers import LiveParameter
from ckpt.training.loading.findings import Findings
from ckpt.training.loading.fitted import Fitted
from ckpt.training.loading.optimizers.moves import Move, Moves
from ckpt.training.loading.optimizers.param_groups import GroupRestorer
from ckpt.training.loading.optimizers.saved import SavedOptimizer, SavedParameter
from ckpt.training.loading.optimizers.stand_ins import StandIns
from ckpt.training.loading.optimizers.suitability import ELEMENT_WISE, Suitability
from ckpt.training.loading.place import ABSENT, Place, Tree
from ckpt.training.loading.saved_state import SavedNode, SavedState
from ckpt.training.loading.tensors import TensorRestorer
from ckpt.training.loading.warm_start import WarmStart


class StateRestorer:
    """Rebuilds each live parameter's state from that of the saved parameter that it is matched with."""

    def __init__(
        self,
        *,
        tree: Tree,
        tensors: TensorRestorer,
        stand_ins: StandIns,
        moves: Moves,
        groups: GroupRestorer,
        suitability: Suitability,
        saved_state: SavedState,
        fitted: Fitted,
        warm_start: WarmStart,
        findings: Findings,
    ) -> None:
        self._tree = tree
        self._tensors = tensors
        self._stand_ins = stand_ins
        self._moves = moves
        self._groups = groups
        self._suitability = suitability
        self._saved_state = saved_state
        self._fitted = fitted
        self._warm_start = warm_start
        self._findings = findings

    def rebuild(self, optimizer: SavedOptimizer, place: Place) -> dict[Any, Any]:
        """Returns the `state` of the state dict to load."""
        by_parameter = {}
        for parameter in optimizer.live.parameters.values():
            if parameter.is_local and not parameter.has_no_shard:
                by_parameter[parameter.id] = self._state_of(optimizer, parameter, place)
            elif parameter.has_no_shard and optimizer.live.optimizer is None:  # the caller's own load will count it
                by_parameter[parameter.id] = optimizer.branch.value["state"][parameter.id]
        by_parameter.update(self._unmatched_state(optimizer, place))
        return {name: state for name, state in by_parameter.items() if state is not ABSENT}

    def _unmatched_state(self, optimizer: SavedOptimizer, place: Place) -> dict[Any, Any]:
        """Returns what belongs to no parameter. Or, if nothing lists the parameters, to one without state so far."""
        lists_parameters = bool(optimizer.live.groups) or optimizer.live.is_keyed
        known = {match.id for match in optimizer.matches.values()}
        if lists_parameters:
            known.update(optimizer.parameter_ids())
        unmatched = {}
        for text, (step, _, node) in optimizer.states.items():
            is_parameter = optimizer.live.is_keyed or text.isdigit() or text in optimizer.settings
            if text in known or (lists_parameters and is_parameter) or _was_fused(node):
                continue
            if _is_warmup_position(node):  # the caller's own load would fail on it
                self._findings.mark_used(node)
                message = "a keyed optimizer's state dict has no place for the position of its warm-up"
                self._findings.notes.append(Note("dropped", optimizer.key, f"{message}; pass the optimizer itself"))
                continue
            live = optimizer.live_states.get(text)
            own_place = place if live else self._stand_ins.place_for(node, place)
            unmatched[step] = self._tree.restore(live, node, own_place)
        return unmatched

    def _state_of(self, optimizer: SavedOptimizer, parameter: LiveParameter, place: Place) -> Any:
        """Returns one parameter's state, or ABSENT if it had none when it was saved."""
        live = optimizer.live_states.get(str(parameter.id))
        match = optimizer.matches.get(parameter)
        saved = optimizer.states[match.id].node if match and match.id in optimizer.states else None
        if self._stays_fresh(optimizer, parameter, match, saved):
            self._findings.used.update(leaf.key for leaf in (saved.leaves if saved else ()))
            self._findings.left_out.append(f"{optimizer.key}.state.{parameter.name or parameter.id}")
            return live.value if live else ABSENT
        # A name means the same on every rank, and so does a position unless the ranks have saved different things.
        or_any = not match or (match.ranks is None and not optimizer.differs_by_rank)
        place = replace(place, ranks=match.ranks if match else None, or_any=or_any, parameter=parameter)
        is_fused = parameter.is_fused or (live is not None and any(map(_is_fused_leaf, live.walk())))
        move = self._moves.of(parameter)
        if move:
            return self._moved_state(optimizer, parameter, move, place)
        if match and not is_fused:
            settings = self._groups.settings_after_load(optimizer, parameter)
            self._suitability.check(optimizer, parameter, settings, saved)
        converted = self._converted_state(live)
        if converted:
            return self._with_the_rest(converted, live, saved, place)
        if saved is None and optimizer.settings and optimizer.live.is_keyed and parameter.shape == (0,):
            return ABSENT  # WarmupOptimizer keeps its position under an empty parameter, from the first step on
        if saved is None:
            is_needed = is_fused or self._suitability.needs_state(parameter)
            if live and (not match or is_needed or self._fitted.has_no_source(parameter.key)):
                self._findings.mark_missing(live)
                return live.value
            if not match and optimizer.live.groups:
                self._findings.missing.append(f"{optimizer.key}.state.{parameter.name or parameter.id}")
            return ABSENT
        if is_fused:
            return self._with_the_rest({}, live, saved, place)
        if parameter.weight is None and live is None:
            place = self._stand_ins.place_for(saved, place)
        self._check_shapes(parameter, live, saved, place)
        return self._with_sparse_state_fitted(self._tree.rebuild(live, saved, place), parameter, saved)

    def _stays_fresh(
        self, optimizer: SavedOptimizer, parameter: LiveParameter, match: SavedParameter | None, saved: SavedNode | None
    ) -> bool:
        """Whether a warm start leaves out the parameter, or all the state that was saved for it."""
        if self._moves.is_left_out(parameter):
            return True
        saved_id = match.id if match else parameter.name or parameter.id
        return saved is None and self._warm_start.leaves_out(f"{optimizer.key}.state.{saved_id}")

    def _converted_state(self, live: Node | None) -> dict[str, Any]:
        """Returns what `adapt` has made of a table's live state, by name."""
        state = {}
        for name, leaf in _children(live).items():
            if isinstance(leaf, TensorLeaf) and self._fitted.source(leaf.key):
                state[name] = self._tensors.fill_fixed(leaf)
        return state

    def _moved_state(self, optimizer: SavedOptimizer, parameter: LiveParameter, move: Move, place: Place) -> Any:
        """Returns the state of a table that has changed between a fused and a dense optimizer."""
        live = optimizer.live_states.get(str(parameter.id))
        self._drop_rest(move)
        self._findings.restored += 1
        state = {} if move.keys else self._converted_state(live)
        for name, key in move.keys.items():
            source = self._fitted.source(key)
            leaf = _children(live).get(name)
            if source and name == "step" and move.counts_in_number:
                state[name] = int(self._tensors.fill_flexible(key, source, None, Place(reads_now=True)))
            elif source and isinstance(leaf, TensorLeaf):
                state[name] = self._tensors.fill_live(key, source, leaf)
            elif source:
                state[name] = self._tensors.fill_new(key, source, None, place)
        if state:
            return state
        if parameter.is_fused and not _children(live):
            return live.value if live else ABSENT
        message = "the checkpoint has no state for its new optimizer, which starts afresh"
        self._findings.notes.append(Note("invented", f"{optimizer.key}.state.{parameter.name}", message))
        # An optimizer of torch's whose state has no fused counterpart makes it at its next step. Another may not.
        return live.value if live and not parameter.is_stepped_by_torch else ABSENT

    def _drop_rest(self, move: Move) -> None:
        """Gives up the old state that is not a table's to `adapt`, such as a sparse momentum or a plain number."""
        for owner in move.saved_owners:
            for key in keys_below(self._saved_keys, owner):
                if key not in self._findings.used:
                    self._findings.used.add(key)
                    self._findings.notes.append(Note("dropped", key, "the new optimizer has no counterpart for it"))

    @functools.cached_property
    def _saved_keys(self) -> list[str]:
        return sorted(self._saved_state.keys)

    def _with_sparse_state_fitted(self, state: Any, parameter: LiveParameter, saved: SavedNode) -> Any:
        """A sparse tensor, such as SGD's momentum of sparse gradients, is stored as a plain value."""
        heights = self._fitted.heights.get(parameter.key)
        for name, value in state.items() if isinstance(state, dict) else ():
            if not isinstance(value, torch.Tensor) or value.layout != torch.sparse_coo:  # no is_sparse if sharded
                continue
            if heights and value.shape[:1] == (heights.saved,):
                state[name] = _with_rows(value, heights.live)
            if name in ELEMENT_WISE and parameter.shape not in (None, state[name].shape):
                self._findings.wrong_shape(f"{saved.key}.{name}", tuple(value.shape), parameter.shape or ())
            elif name in ELEMENT_WISE and parameter.is_stepped_by_torch:
                state[name] = state[name].to(parameter.weight.device, parameter.weight.dtype)
        return state

    def _with_the_rest(self, state: dict[str, Any], live: Node | None, saved: SavedNode | None, place: Place) -> Any:
        """Completes a table's state by name. A fused kernel's has fixed names; a dense optimizer takes any."""
        children = _children(live)
        is_fused = any(map(_is_fused_leaf, children.values()))
        takes_new_names = not is_fused and bool(children or state)
        for step, name, node in saved.children(children) if saved else ():
            takes_it = name is not None or (takes_new_names and not _was_fused(node))
            if takes_it and str(step) not in state:
                value = self._tree.rebuild(children.get(name or ""), node, place)
                if value is not ABSENT:
                    state[str(step)] = value
        for name, leaf in children.items():
            if name not in state:
                self._findings.mark_missing(leaf)
                state[name] = leaf.value
        return state if state or live else ABSENT

    def _check_shapes(self, parameter: LiveParameter, live: Node | None, saved: SavedNode, place: Place) -> None:
        """State may have any shape, but torch's own optimizers would fail at their next step."""
        # With the count of steps, all of Adam's names pair at once.
        for step, name, node in saved.children({*ELEMENT_WISE, "step"}):
            key = node.own_leaf
            if name not in ELEMENT_WISE or key is None:
                continue
            leaf = _children(live).get(str(step))
            if isinstance(leaf, TensorLeaf):
                wanted = leaf.tensor.shape
            elif parameter.shape is not None and parameter.is_stepped_by_torch:
                wanted = parameter.shape
            else:
                continue
            stored = self._saved_state.stored_key(key, place.ranks, place.or_any)
            shape = getattr(self._saved_state.catalog.entries.get(stored or ""), "shape", wanted)
            heights = self._fitted.heights.get(parameter.key)
            if heights and shape[:1] == (heights.saved,):
                shape = (heights.live, *shape[1:])
            if shape != wanted:
                self._findings.wrong_shape(key, shape, wanted)


def _with_rows(sparse: torch.Tensor, rows: int) -> torch.Tensor:
    """Returns a sparse tensor of another height. New rows are zero."""
    sparse = sparse.coalesce()
    stays = sparse.indices()[0] < rows
    shape = (rows, *sparse.shape[1:])
    return torch.sparse_coo_tensor(sparse.indices()[:, stays], sparse.values()[stays], shape, check_invariants=True)


def _children(node: Node | None) -> Mapping[str, Node]:
    return node.children if isinstance(node, Branch) else {}


def _is_fused_leaf(node: Node) -> bool:
    return isinstance(node, TensorLeaf) and node.is_sharded and is_fused_state(node.key)


def _is_warmup_position(node: SavedNode) -> bool:
    return [leaf.path for leaf in node.leaves] == [("warmup",)]


def _was_fused(node: SavedNode) -> bool:
    """Whether it is a fused table's state, which a rank has only if it has a shard."""
    return any(is_fused_state(leaf.key) for leaf in node.leaves)
