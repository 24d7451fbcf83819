"""`--engine`."""

from ckpt.core.errors import UsageError
from ckpt.core.text import normal_name
from ckpt.engine.team import Team


def team_of(engine: str) -> Team:
    if normal_name(engine) == "threads":
        return Team()
    if normal_name(engine) != "torchrun":
        raise UsageError(f"{engine!r} is not an engine. Use threads or torchrun.")
    try:
        from ckpt.engine.gloo_team import torchrun_team
    except ImportError as error:
        raise UsageError("--engine torchrun needs torch. Install it, or use threads.") from error
    return torchrun_team()
