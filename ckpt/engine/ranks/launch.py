"""Chooses the team that `--engine` names."""

from ckpt.core.errors import UsageError
from ckpt.core.text import one_of
from ckpt.engine.ranks.team import Team


def team_of(engine: str) -> Team:
    """Returns this process alone for `threads`, and all of the launcher's processes for `torchrun`."""
    if one_of(engine, ("threads", "torchrun"), "an engine") == "threads":
        return Team()
    try:
        from ckpt.engine.ranks.gloo_team import torchrun_team
    except ImportError as error:
        raise UsageError("--engine torchrun needs torch. Install it, or use threads.") from error
    return torchrun_team()
