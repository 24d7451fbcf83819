"""Restores the dicts and lists that the caller has put together. They keep their keys, and get the saved values."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from ckpt.training.capture.nodes import Branch, ValueLeaf
from ckpt.training.loading.phases import Phase
from ckpt.training.loading.place import ABSENT, Place
from ckpt.training.loading.saved_state import SavedNode

if TYPE_CHECKING:
    from ckpt.training.loading.restorer import Restorer


def update_container(restorer: Restorer, node: Branch, saved: SavedNode | None) -> Any:
    """Returns the container that is to hold the saved values: the live one, unless it is a tuple. A list may grow."""
    if saved and saved.own_leaf in restorer.saved.catalog.entries:
        whole = restorer.rebuild(None, saved, Place(is_flexible=True, reads_now=True))
        _update_from_whole(restorer, node, whole)
        return node.value
    children = saved.children(node.children) if saved else []
    by_name = {child.name: child.node for child in children}
    values = {text: restorer.restore(child, by_name.get(text), Place()) for text, child in node.children.items()}
    if isinstance(node.value, tuple):
        return tuple(values.values())
    for text, value in values.items():
        update_child(restorer, node, text, value)
    for child in children:
        if isinstance(node.value, list) and child.name is None and type(child.step) is int:
            item = restorer.rebuild(None, child.node, Place(is_flexible=True))
            if item is not ABSENT:
                restorer.later(Phase.CONTAINERS, node.key, node.value.append, item)
    return node.value


def update_child(restorer: Restorer, parent: Branch, name: str, value: Any) -> None:
    if value is not parent.children[name].value:
        restorer.later(Phase.CONTAINERS, parent.key, operator.setitem, parent.value, parent.names[name], value)


def _update_from_whole(restorer: Restorer, node: Branch, whole: Any) -> None:
    """Through torch 2.3, DCP stored a container without tensors as one value."""
    for text, child in node.children.items():
        try:
            value = whole[node.names[text]]
        except (LookupError, TypeError):
            restorer.mark_missing(child)
            continue
        if isinstance(child, Branch) and child.children:
            _update_from_whole(restorer, child, value)
        elif isinstance(child, (Branch, ValueLeaf)):
            update_child(restorer, node, text, value)
        else:
            restorer.mark_missing(child)


def replace_contents(restorer: Restorer, node: Branch, state: Any) -> Any:
    """Makes a state dict of the caller's own hold the restored state, for the caller to load."""
    if not isinstance(node.value, dict):
        return state
    restorer.later(Phase.STATEFULS, node.key, node.value.clear)
    restorer.later(Phase.STATEFULS, node.key, node.value.update, state)
    return node.value
