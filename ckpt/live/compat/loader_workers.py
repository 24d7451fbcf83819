"""Takes the workers of data loaders out of a rank's process group.

torchrun signals the whole group. A worker would die of that, and its loader would raise before the job could save.
In a group of its own, a worker still ends when its loader does, and when it finds that its rank is gone.
"""

import multiprocessing
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from torch.utils.data._utils import signal_handling

from ckpt.core.private import require_attributes

_FEATURE = "Saving on a signal"
_CONFIG_KEY = "ckpt_loader_workers"


def shelter_workers() -> Callable[[], None]:
    """Gives each present and future worker its own process group, and returns the function that ends this."""
    process: Any = multiprocessing.current_process()
    require_attributes(process, "_config", feature=_FEATURE, library="multiprocessing")
    undo = ExitStack()
    undo.callback(_hook_worker_start())
    if _CONFIG_KEY not in process._config:
        process._config[_CONFIG_KEY] = _HookForSpawned()
        undo.callback(process._config.pop, _CONFIG_KEY, None)
    for child in multiprocessing.active_children():
        if child.daemon and child.pid:  # nothing else marks a running process as a loader's
            with suppress(OSError):  # it has ended, or it was spawned, and then only it can change its group
                os.setpgid(child.pid, 0)
    return undo.close


def _hook_worker_start() -> Callable[[], None]:
    """Extends the first call of each worker, torch's and torchdata's alike. Returns the function that undoes it."""
    require_attributes(signal_handling, "_set_worker_signal_handlers", feature=_FEATURE, library="torch")
    module: Any = signal_handling
    set_handlers = module._set_worker_signal_handlers

    def start_worker() -> None:
        os.setpgid(0, 0)
        set_handlers()

    def unhook() -> None:
        if module._set_worker_signal_handlers is start_worker:
            module._set_worker_signal_handlers = set_handlers

    module._set_worker_signal_handlers = start_worker
    return unhook


class _HookForSpawned:
    """Sets the hook in a spawned process, which inherits no memory, but is sent its parent's configuration."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_spawned_process, ()


def _in_spawned_process() -> _HookForSpawned:
    _hook_worker_start()
    return _HookForSpawned()
