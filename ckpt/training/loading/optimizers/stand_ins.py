"""Finds how a fresh optimizer's state is to be sharded, when only its state dict is at hand.

That has neither parameters nor state. But the model's tensors of the same shape show it, if they all lie alike.
"""

from collections.abc import Sequence
from dataclasses import replace

from ckpt.core.tensors.records import RankRecord
from ckpt.live.shards import have_one_placement
from ckpt.training.capture.nodes import TensorLeaf
from ckpt.training.capture.optimizers import LiveParameter
from ckpt.training.loading.findings import Findings
from ckpt.training.loading.place import Place
from ckpt.training.loading.saved_state import SavedNode, SavedState


class StandIns:
    """Finds a tensor of the model that shows how a parameter's new state is to be sharded.

    Args:
        dense_tensors: the job's tensors of a fixed shape, without its tables.
    """

    def __init__(self, dense_tensors: Sequence[TensorLeaf], saved_state: SavedState, findings: Findings) -> None:
        self._dense_tensors = dense_tensors
        self._saved_state = saved_state
        self._findings = findings

    def place_for(self, saved: SavedNode, place: Place) -> Place:
        """Returns the place for one parameter's saved state, with a DTensor in place of the parameter if need be."""
        if not any(leaf.is_sharded for leaf in self._dense_tensors):
            return place
        catalog = self._saved_state.catalog
        keys = []
        for saved_leaf in saved.leaves:
            if not _is_of_one_rank(catalog.ranks.get(saved_leaf.key)):
                keys.append(self._saved_state.stored_key(saved_leaf.key, place.ranks, place.or_any) or "")
        sharded = [key for key in keys if key in catalog.sharded_dense]
        shapes = {getattr(catalog.entries.get(key), "shape", ()) for key in sharded or keys} - {()}
        alike = [leaf for leaf in self._dense_tensors if shapes == {leaf.tensor.shape}]
        if sharded:
            alike = [leaf for leaf in alike if leaf.is_sharded]
        are_cut_alike = all(leaf.local_shapes == alike[0].local_shapes for leaf in alike)
        if are_cut_alike and have_one_placement([leaf.value for leaf in alike]):
            return replace(place, parameter=LiveParameter("", "", alike[0].value, local_shapes=alike[0].local_shapes))
        if sharded:
            self._findings.problems.append(
                f"{sharded[0]!r} is sharded, and the state dict of a fresh optimizer does not show how. Pass the "
                "optimizer itself, or take its state dict from get_state_dict"
            )
        return place


def _is_of_one_rank(record: RankRecord | None) -> bool:
    """FSDP1's state is a plain tensor on each rank, even where it has the shape of a whole parameter."""
    return record is not None and any(len(group) == 1 for group in record.groups)
