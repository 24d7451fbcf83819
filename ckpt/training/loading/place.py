"""How the state at one place of the tree is restored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ckpt.training.capture.nodes import Node
from ckpt.training.capture.optimizers import LiveParameter
from ckpt.training.loading.saved_state import SavedNode

ABSENT: Any = object()  # stands for an entry that the rebuilt container is not to have


@dataclass(frozen=True)
class Place:
    """What the objects above a place in the tree mean for the state that stands there.

    Attributes:
        is_flexible: whether it takes whatever was saved. Otherwise it keeps its keys and shapes.
        is_owned: whether it will go through a `load_state_dict` that we call.
        is_top: whether it is a whole state dict.
        ranks: the saved ranks whose values it gets, as `SavedState.stored_key` takes them.
        or_any: whether it also gets what only other ranks have saved.
        parameter: the one whose optimizer state it is. New tensors are laid out like it, and otherwise on the CPU.
        reads_now: whether its tensors are needed before the others are filled.
    """

    is_flexible: bool = False
    is_owned: bool = False
    is_top: bool = False
    ranks: Sequence[int] | None = None
    or_any: bool = False
    parameter: LiveParameter | None = None
    reads_now: bool = False


class Tree(Protocol):
    """The walk through the live and the saved tree, to which modules and optimizers hand back what lies below them."""

    def restore(self, node: Node | None, saved: SavedNode | None, place: Place) -> Any:
        """Returns what is to stand at a place. Either side may have nothing there."""

    def rebuild(self, node: Node | None, saved: SavedNode, place: Place) -> Any:
        """Returns what was saved at a place, or ABSENT if all of it is another rank's."""
