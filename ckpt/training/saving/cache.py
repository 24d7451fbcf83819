"""What the ranks keep from one save to the next, so that an unchanged model is planned once."""

from dataclasses import dataclass
from typing import NamedTuple

from ckpt.engine.ranks.rounds import of_rank0
from ckpt.formats.dcp.metadata import EncodedChunks
from ckpt.training.saving.dealing import Deal
from ckpt.training.saving.grouping import Grouping
from ckpt.training.saving.planner import SavePlanner
from ckpt.training.saving.replicas.copies import HeldPiece


class KeptPlan(NamedTuple):
    """One rank's part of a plan. It is used again only if every rank has the same plan, and would report the same.

    Attributes:
        id: that of the save for which it was made.
        made_for: the fingerprint of this rank's report, with its place in the team.
        replicated: its pieces that other ranks hold too.
        planner: on rank 0 only.
    """

    id: str
    made_for: bytes
    replicated: list[HeldPiece]
    planner: SavePlanner | None


class KeptChunks(NamedTuple):
    """The bulk of a whole save's metadata, with the deal and each rank's chunks that it was made for."""

    deal: Deal
    fingerprints: list[bytes]
    encoded: EncodedChunks


@dataclass
class PlanCache:
    """One rank's last plan. Only rank 0 has `chunks` and `grouping`."""

    plan: KeptPlan | None = None
    chunks: KeptChunks | None = None
    grouping: Grouping | None = None

    @property
    def planner(self) -> SavePlanner:
        """That of the save which has begun. Only code that runs on rank 0 may ask for it."""
        assert self.plan
        return of_rank0(self.plan.planner)

    def clear(self) -> None:
        self.plan = None
        self.chunks = None
        self.grouping = None
