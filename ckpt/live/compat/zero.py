"""torch's ZeroRedundancyOptimizer, whose ranks each keep the state of some parameters."""

import sys
from typing import Any

from torch.optim import Optimizer

from ckpt.core.errors import CheckpointError
from ckpt.core.private import require_attributes


def is_zero(optimizer: object) -> bool:
    """Its package is not imported for this, since that takes long and warns."""
    package = sys.modules.get("torch.distributed.optim")
    return package is not None and isinstance(optimizer, package.ZeroRedundancyOptimizer)


def local_weights(optimizer: Any) -> set[int]:
    """Returns the ids of the parameters whose state this rank keeps."""
    return {id(weight) for group in optimizer.optim.param_groups for weight in group["params"]}


def local_state_dict(optimizer: Any) -> dict[str, Any]:
    """Returns this rank's part of the consolidated state dict, without a copy and without the other ranks."""
    state_dict = Optimizer.state_dict(optimizer)
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    local = optimizer.optim.state
    state_dict["state"] = {position: local[weight] for position, weight in enumerate(weights) if weight in local}
    return state_dict


def whole_state_dict(optimizer: Any) -> dict[str, Any]:
    """Returns the state of all ranks, for a rank that saves by itself."""
    if optimizer.world_size == 1:
        return local_state_dict(optimizer)
    require_attributes(optimizer, "_all_state_dicts", feature="Saving a ZeRO optimizer from one rank", library="torch")
    if not optimizer._all_state_dicts:
        raise CheckpointError("this rank has only its part. Save on all ranks, or call consolidate_state_dict() first.")
    return dict(optimizer.state_dict())


def load(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """Loads this rank's part, or the whole."""
    optimizer.optim.state.clear()  # its own load keeps the state of a parameter that had none when it was saved
    optimizer.load_state_dict(state_dict)
    optimizer.state.clear()  # and leaves a second copy here, which no step uses
