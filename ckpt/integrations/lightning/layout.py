"""Where the parts of Lightning's checkpoint dict lie in a saved state.

The weights are under `state_dict`, each optimizer under `optimizer_N`, and all the rest under `trainer`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ckpt.integrations.checkpoints import FrameworkCheckpoints
from ckpt.storage.location import PathLike

WEIGHTS = "state_dict"
OPTIMIZERS = "optimizer_states"
_REST = "trainer"


def state_to_save(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    rest = {name: value for name, value in checkpoint.items() if name not in (WEIGHTS, OPTIMIZERS)}
    return {WEIGHTS: checkpoint[WEIGHTS], **_by_name(checkpoint.get(OPTIMIZERS, [])), _REST: rest}


def load_checkpoint(
    checkpoints: FrameworkCheckpoints,
    path: PathLike,
    *,
    module: nn.Module | None = None,
    optimizers: Sequence[Optimizer] = (),
    strict: bool = True,
) -> dict[str, Any]:
    """Loads the module and the optimizers in place, and returns the rest of Lightning's checkpoint dict.

    The result has the optimizers only if they were loaded. A file of Lightning's own, with all at the top, loads too.
    """
    saved = checkpoints.names(path)
    is_ours = _REST in saved
    rest = {_REST} if is_ours else saved - {WEIGHTS, OPTIMIZERS}
    state: dict[str, Any] = dict.fromkeys(sorted(rest))
    if module is not None:
        state[WEIGHTS] = module
    loads_optimizers = bool(optimizers) and ("optimizer_0" if is_ours else OPTIMIZERS) in saved
    if loads_optimizers:
        state.update(_by_name(optimizers) if is_ours else {OPTIMIZERS: list(optimizers)})
    checkpoints.load(path, state, strict=strict)

    checkpoint = dict(state[_REST]) if is_ours else {name: state[name] for name in rest}
    if loads_optimizers:
        checkpoint[OPTIMIZERS] = list(optimizers)
    return checkpoint


def _by_name(optimizers: Sequence[Optimizer]) -> dict[str, Optimizer]:
    return {f"optimizer_{index}": optimizer for index, optimizer in enumerate(optimizers)}
