"""Restores what each rank has saved for itself: a `PerRank` or a `DataPosition`."""

from typing import Any

from ckpt.core.notes import Note
from ckpt.core.text import counted
from ckpt.training.capture.attributes import is_stateful
from ckpt.training.capture.nodes import PerRankLeaf
from ckpt.training.data_position import DataPosition, load_refusal
from ckpt.training.loading.changes import JobChanges, Phase
from ckpt.training.loading.findings import Findings
from ckpt.training.loading.place import Place, Tree
from ckpt.training.loading.saved_state import SavedNode, SavedState
from ckpt.training.per_rank import rank_step


class PerRankRestorer:
    """Gives each rank its own value, or under another world size what `on_resize` makes of all ranks' values."""

    def __init__(self, *, tree: Tree, saved_state: SavedState, findings: Findings, changes: JobChanges) -> None:
        self._tree = tree
        self._saved_state = saved_state
        self._findings = findings
        self._changes = changes

    def restore(self, node: PerRankLeaf, saved: SavedNode | None, place: Place) -> Any:
        """Plans the change, and returns the wrapper, which stays in its place."""
        children = saved.children() if saved else []
        if not saved or not children:
            self._findings.missing.append(node.key)
            return node.value
        self._findings.mark_used(saved)
        self._findings.restored += 1
        count = len({str(child.step).partition(".")[0] for child in children})
        names = [rank_step(rank) for rank in range(count)]
        by_name = {child.name: child.node for child in saved.children(names)}
        if not all(name in by_name for name in names):
            self._leave(node, "not saved for each rank, so it is left as it is", "was not saved for each rank")
        elif count == self._saved_state.world_size:
            own = by_name[names[self._saved_state.rank]]
            self._hand_over(node, self._tree.rebuild(None, own, Place(is_flexible=True)))
        elif node.value.on_resize:
            self._resize(node, [by_name[name] for name in names])
        else:
            size = self._saved_state.world_size
            savers = counted(count, "rank")
            self._leave(
                node,
                f"saved by {savers}, so with {size} it is left as it is; on_resize= can convert it",
                f"was saved by {savers} and is loaded by {size}, so give its DataPosition an on_resize=",
            )
        return node.value

    def _leave(self, node: PerRankLeaf, note: str, problem: str) -> None:
        """A job that went on without its data position would train on the same data again, so that is refused."""
        if isinstance(node.value, DataPosition):
            self._findings.problems.append(f"{node.key!r} {problem}, or exclude it to start the data afresh")
        else:
            self._findings.notes.append(Note("skipped", node.key, note))

    def _resize(self, node: PerRankLeaf, by_rank: list[SavedNode]) -> None:
        values = [self._tree.rebuild(None, saved, Place(is_flexible=True, reads_now=True)) for saved in by_rank]
        try:
            value = node.value.on_resize(values)
        except Exception as error:
            self._findings.problems.append(f"the on_resize of {node.key!r} has failed: {type(error).__name__}: {error}")
            return
        self._hand_over(node, value)

    def _hand_over(self, node: PerRankLeaf, value: Any) -> None:
        wrapper = node.value
        if isinstance(wrapper, DataPosition):
            refusal = load_refusal(wrapper)
            if refusal:
                self._findings.problems.append(f"{node.key!r} cannot be moved: {refusal}")
            self._changes.add(Phase.CONTAINERS, node.key, wrapper.load_state_dict, value)
        elif is_stateful(wrapper.value):
            self._changes.add(Phase.CONTAINERS, node.key, wrapper.value.load_state_dict, value)
        else:
            self._changes.add(Phase.CONTAINERS, node.key, setattr, wrapper, "value", value)
