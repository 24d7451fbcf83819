"""Learning-rate schedulers keep a list with one entry for each parameter group.

With fused optimizers the number of groups differs from rank to rank and from plan to plan, so a saved list cannot be
taken as it is.
"""

from typing import Any

from ckpt.core.errors import CheckpointError

_FROM_GROUPS = {"_last_lr": "lr", "base_lrs": "initial_lr"}
_CONFIGURATION = ("lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


def fit_schedule(loaded: dict[str, Any], own: dict[str, Any], optimizer: Any, groups_restored: bool) -> dict[str, Any]:
    """A scheduler's loaded state, for this rank's groups. If those were not restored, their rates come from it."""
    groups = list(optimizer.param_groups)
    for name, setting in _FROM_GROUPS.items():
        if name in loaded and not groups_restored:
            for group, value in zip(groups, _for_each(loaded[name], len(groups), name)):
                group[setting] = value
        if name in loaded:
            loaded[name] = [group.get(setting, group["lr"]) for group in groups]
    for name in _CONFIGURATION:
        if isinstance(loaded.get(name), list) and len(loaded[name]) != len(own[name]):
            loaded[name] = own[name]
    for inner, own_inner in zip(loaded.get("_schedulers", ()), own.get("_schedulers", ())):
        fit_schedule(inner, own_inner, optimizer, groups_restored=True)
    return loaded


def _for_each(saved: list[Any], count: int, name: str) -> list[Any]:
    if len(saved) != count and len(set(saved)) != 1:
        raise CheckpointError(
            f"The scheduler's {name} has {len(saved)} different rates, and this rank has {count} parameter groups. "
            "Leave the scheduler out of the load, and step it to the right place."
        )
    return saved if len(saved) == count else saved[:1] * count
