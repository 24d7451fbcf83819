"""The first round of a save: every rank checks its arguments, and rank 0 checks the destination and the parent."""

from dataclasses import dataclass
from typing import NamedTuple

from ckpt.commit.destination import Destination
from ckpt.core.errors import UsageError
from ckpt.core.tensors.catalog import Globals
from ckpt.engine.ranks.rounds import RoundResult, consult_rank0
from ckpt.engine.ranks.team import Team
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import resolve
from ckpt.formats.dcp.format import DCP
from ckpt.formats.dcp.metadata import METADATA
from ckpt.formats.manifest import Metrics
from ckpt.formats.output import Footprint
from ckpt.runs.steps.metrics import as_metrics
from ckpt.storage.location import Location, locate
from ckpt.training.saving.deltas.planner import DeltaParent, open_parent
from ckpt.training.saving.planner import POLICIES
from ckpt.training.saving.request import SaveRequest


@dataclass(frozen=True, kw_only=True)
class CheckedArguments:
    """A save's arguments in the form in which it uses them."""

    destination: Destination
    parent: Location | None
    allow: Globals
    metrics: Metrics
    resources: Resources


class Admission(NamedTuple):
    """What a rank knows once a save may begin.

    Attributes:
        parent: the opened parent of a delta, on rank 0 only.
        non_finite_in_parent: the parent's weights that hold NaN or infinity, or None if that is not known.
    """

    arguments: CheckedArguments
    parent: DeltaParent | None
    non_finite_in_parent: list[str] | None


class _KindOfSave(NamedTuple):
    """What decides which rounds follow, and must therefore be the same on all ranks."""

    has_parent: bool
    keeps_hashes: bool


def admit_save(request: SaveRequest, team: Team) -> Admission:
    """Refuses a save that cannot succeed, before anything is written. Every rank must call it."""

    def check() -> RoundResult[CheckedArguments, _KindOfSave]:
        arguments = _check_arguments(request)
        kind = _KindOfSave(has_parent=arguments.parent is not None, keeps_hashes=request.keeps_hashes)
        return RoundResult(kept=arguments, sent=kind)

    def admit(
        arguments: CheckedArguments, kinds: list[_KindOfSave]
    ) -> RoundResult[DeltaParent | None, list[list[str] | None]]:
        if len(set(kinds)) > 1:
            raise UsageError("Only some ranks name a parent. Every rank must make the same call.")
        arguments.destination.refuse_existing(others_allowed=True)
        if arguments.parent is None:
            return RoundResult(kept=None, sent=[None] * team.size)
        parent = open_parent(arguments.parent, arguments.destination.location, request.options.allow)
        return RoundResult(kept=parent, sent=[parent.non_finite] * team.size)

    admitted = consult_rank0(team, check, admit)
    return Admission(admitted.own, parent=admitted.decided, non_finite_in_parent=admitted.answer)


def _check_arguments(request: SaveRequest) -> CheckedArguments:
    options = request.options
    if options.on_divergence not in POLICIES:
        raise UsageError(f"on_divergence must be one of {', '.join(POLICIES)}, not {options.on_divergence!r}.")
    location = locate(request.path, options.storage_options)
    allow = resolve(options.allow)
    return CheckedArguments(
        allow=allow,
        metrics=as_metrics(request.metrics),
        destination=Destination(Footprint(location, DCP, [METADATA]), options.overwrite, allow),
        resources=Resources.of(options.memory, options.workers).between(None, location),
        parent=None if request.parent is None else locate(request.parent, options.storage_options),
    )
