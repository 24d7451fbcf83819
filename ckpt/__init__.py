"""Save, load, reshard, convert and sync TorchRec checkpoints.

Names are imported on first use, so that the command line starts quickly and runs without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckpt.core.errors import CheckpointError as CheckpointError
    from ckpt.core.topology import Topology as Topology
    from ckpt.lifecycle.opened import open as open
    from ckpt.state.models import state_dict as state_dict
    from ckpt.state.plans import load_plan as load_plan
    from ckpt.state.plans import save_plan as save_plan

_HOMES = {
    "CheckpointError": "core.errors",
    "Topology": "core.topology",
    "open": "lifecycle.opened",
    "state_dict": "state.models",
    "save_plan": "state.plans",
    "load_plan": "state.plans",
}
_PACKAGES = ("modules", "state")

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"ckpt.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'ckpt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ckpt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
