"""Save, load, reshard, convert and sync TorchRec checkpoints.

Names are imported on first use, so that the command line starts quickly and runs without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ckpt.core.private import importing_from

if TYPE_CHECKING:
    from ckpt.core.errors import CheckpointError as CheckpointError
    from ckpt.core.errors import CheckpointWarning as CheckpointWarning
    from ckpt.core.topology import Topology as Topology
    from ckpt.diagnose.comparison import diff as diff
    from ckpt.diagnose.inspection import inspect as inspect
    from ckpt.diagnose.opened import open as open
    from ckpt.diagnose.statistics import stats as stats
    from ckpt.diagnose.verification import verify as verify
    from ckpt.runs.following import follow as follow
    from ckpt.runs.keeping.pruning import prune as prune
    from ckpt.runs.lines.rolling_back import rollback as rollback
    from ckpt.runs.listing import ls as ls
    from ckpt.runs.recording import record as record
    from ckpt.runs.sync.syncing import sync as sync
    from ckpt.state.models import state_dict as state_dict
    from ckpt.state.pipelines import batches_in_flight as batches_in_flight
    from ckpt.state.pipelines import detached as detached
    from ckpt.state.plans import load_plan as load_plan
    from ckpt.state.plans import save_plan as save_plan
    from ckpt.training.calls import async_save as async_save
    from ckpt.training.calls import load as load
    from ckpt.training.calls import save as save
    from ckpt.training.checkpointer import Checkpointer as Checkpointer
    from ckpt.training.data_position import DataPosition as DataPosition
    from ckpt.training.managing.manager import CheckpointManager as CheckpointManager
    from ckpt.training.per_rank import PerRank as PerRank

_HOMES = {
    "CheckpointError": "core.errors",
    "CheckpointWarning": "core.errors",
    "Topology": "core.topology",
    "open": "diagnose.opened",
    "inspect": "diagnose.inspection",
    "verify": "diagnose.verification",
    "diff": "diagnose.comparison",
    "stats": "diagnose.statistics",
    "ls": "runs.listing",
    "follow": "runs.following",
    "record": "runs.recording",
    "prune": "runs.keeping.pruning",
    "rollback": "runs.lines.rolling_back",
    "sync": "runs.sync.syncing",
    "state_dict": "state.models",
    "save_plan": "state.plans",
    "load_plan": "state.plans",
    "save": "training.calls",
    "async_save": "training.calls",
    "load": "training.calls",
    "PerRank": "training.per_rank",
    "DataPosition": "training.data_position",
    "Checkpointer": "training.checkpointer",
    "CheckpointManager": "training.managing.manager",
    "detached": "state.pipelines",
    "batches_in_flight": "state.pipelines",
}
_PACKAGES = ("modules", "serving", "state")

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"ckpt.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'ckpt' has no attribute {name!r}")
    with importing_from("torch", feature=f"ckpt.{name}"):
        return getattr(importlib.import_module(f"ckpt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
