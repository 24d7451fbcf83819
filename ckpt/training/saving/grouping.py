"""Which rank hashes which rows for a delta. Like a save's plan, that is worked out once for an unchanged model."""

from ckpt.core.tensors.catalog import Catalog
from ckpt.deltas.families import Group, families_of, is_alike
from ckpt.engine.ranks.packed import Packed
from ckpt.training.saving.planner import SavePlanner


class Grouping:
    """The families of a planned model, against one kind of parent. Only rank 0 has one.

    Attributes:
        held: every group of every family, with its holders.
        by_rank: each rank's groups. It reports on them in this order.
        packed: the same, ready to be sent.
    """

    def __init__(self, planner: SavePlanner, parent: Catalog | None, world_size: int) -> None:
        self._planner = planner
        self._comparable = _comparable_keys(planner.catalog, parent)
        self.families = families_of(planner.catalog, planner.holders_by_box(), parent)
        self.held = [held for family in self.families for held in zip(family.groups, family.ranks)]
        self.by_rank: list[list[Group]] = [[] for _ in range(world_size)]
        for group, ranks in self.held:
            for rank in ranks:
                self.by_rank[rank].append(group)
        self.packed = [Packed(groups) for groups in self.by_rank]

    def serves(self, planner: SavePlanner, parent: Catalog | None) -> bool:
        """Whether it is what this plan and this parent would give."""
        return planner is self._planner and _comparable_keys(planner.catalog, parent) == self._comparable


def _comparable_keys(catalog: Catalog, parent: Catalog | None) -> list[str]:
    tensors = catalog.tensors()
    return [key for key in tensors if parent is None or is_alike(tensors[key], parent.entries.get(key))]
