"""Finds how a fresh optimizer's state is to be sharded, when only its state dict is at hand.

That has neither parameters nor state. But the model's tensors of the same shape show it, if they all lie alike.
"""

from dataclasses import replace

from ckpt.core.tensors.records import RankRecord
from ckpt.live.shards import have_one_placement
from ckpt.training.capture.optimizers import LiveParameter
from ckpt.training.loading.place import Place
from ckpt.training.loading.restorer import Restorer
from ckpt.training.loading.saved_state import SavedNode


def with_stand_in(restorer: Restorer, saved: SavedNode, place: Place) -> Place:
    """Returns the place for one parameter's saved state, with a DTensor that stands in for the parameter if need be."""
    if not any(leaf.is_sharded for leaf in restorer.dense_tensors):
        return place
    catalog = restorer.saved.catalog
    keys = []
    for saved_leaf in saved.leaves:
        if not _is_of_one_rank(catalog.ranks.get(saved_leaf.key)):
            keys.append(restorer.saved.stored_key(saved_leaf.key, place.ranks, place.or_any) or "")
    sharded = [key for key in keys if key in catalog.sharded_dense]
    shapes = {getattr(catalog.entries.get(key), "shape", ()) for key in sharded or keys} - {()}
    alike = [leaf for leaf in restorer.dense_tensors if shapes == {leaf.tensor.shape}]
    if sharded:
        alike = [leaf for leaf in alike if leaf.is_sharded]
    are_cut_alike = all(leaf.local_shapes == alike[0].local_shapes for leaf in alike)
    if are_cut_alike and have_one_placement([leaf.value for leaf in alike]):
        return replace(place, parameter=LiveParameter("", "", alike[0].value, local_shapes=alike[0].local_shapes))
    if sharded:
        restorer.problems.append(
            f"{sharded[0]!r} is sharded, and the state dict of a fresh optimizer does not show how. Pass the "
            "optimizer itself, or take its state dict from get_state_dict"
        )
    return place


def _is_of_one_rank(record: RankRecord | None) -> bool:
    """FSDP1's state is a plain tensor on each rank, even where it has the shape of a whole parameter."""
    return record is not None and any(len(group) == 1 for group in record.groups)
