"""Ranks that are started once and serve many tests, each with a new process group.

They are replaced after a test that fails on one, kills one, or leaves behind a patch, a changed constant, a thread or
a signal handler.
"""

import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from multiprocessing.connection import wait
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import debug as dtensor_debug
from torchrec.distributed import collective_utils, comm

from ckpt.training import calls
from samples import local_ranks

MAX_RANKS = 4
_WATCHED = ("ckpt", "converters", "samples", "tests", "torchrec", "os", "time")
_TIMEOUT = 300
# DTensor's caches name the groups of an earlier test. Where torch cannot clear them, each test gets new ranks.
_clear_dtensor_caches = getattr(dtensor_debug, "_clear_sharding_prop_cache", None)


class RankPool:
    def __init__(self):
        self._ranks = {}  # our end of a rank's pipe -> its process
        self._folder = None

    def run(self, world_size, work, *args, node_size):
        """Does what `run_ranks` does."""
        if world_size > MAX_RANKS or torch.cuda.device_count() or not _clear_dtensor_caches:
            return local_ranks.run_ranks(world_size, work, *args, node_size=node_size)
        call = pickle.dumps((work, args))
        is_reusable = False
        try:
            pipes = self._take(world_size)
            folder = tempfile.mkdtemp(dir=self._folder.name)
            for rank, pipe in enumerate(pipes):
                pipe.send((os.getcwd(), (rank, world_size, node_size, False, folder, _TIMEOUT, call)))
            answers = _answers(pipes)
            if len(answers) < world_size:
                self._kill()
            codes = [0 if pipe in answers else self._ranks[pipe].exitcode for pipe in pipes]
            results = local_ranks.results_in(folder, codes)
            is_reusable = all(answers.values())
            return results
        finally:
            if not is_reusable:
                self.close()

    def close(self):
        self._kill()
        self._ranks.clear()
        if self._folder:
            self._folder.cleanup()
            self._folder = None

    def _kill(self):
        for process in self._ranks.values():
            process.kill()
            process.join()

    def _take(self, count):
        self._folder = self._folder or tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("forkserver")
        while len(self._ranks) < count:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=[theirs], daemon=True)
            process.start()
            theirs.close()
            self._ranks[ours] = process
        return list(self._ranks)[:count]


def _answers(pipes):
    """Returns, for each rank that has succeeded, whether it can serve another test."""
    answers = {}
    waiting = set(pipes)
    deadline = time.monotonic() + _TIMEOUT
    while waiting and (ready := wait(waiting, deadline - time.monotonic())):
        waiting.difference_update(ready)
        for pipe in ready:
            try:
                answers[pipe] = pipe.recv()
            except EOFError:
                deadline = min(deadline, time.monotonic() + 1)  # the others get time to say what they have seen
    return answers


def _serve(pipe):
    random_state = torch.get_rng_state()
    at_first = {module: dict(vars(module)) for module in (comm, collective_utils)}  # TorchRec keeps its groups there
    while True:
        folder, arguments = pipe.recv()
        os.chdir(folder)
        pickle.loads(arguments[-1])  # imports the test's module, so that it is watched too
        torch.set_rng_state(random_state)
        before = _Snapshot()
        with mock.patch.dict(os.environ):
            if not local_ranks.run_rank(*arguments):
                os._exit(1)
        for module, values in at_first.items():
            vars(module).update(values)
        is_reusable = before.is_unchanged()
        if is_reusable:
            _forget_the_process_group()
        pipe.send(is_reusable)


def _forget_the_process_group():
    importlib.reload(calls)  # `ckpt.save` keeps its connections, its staging memory and its rows' hashes there
    _clear_dtensor_caches()
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.distributed.tensor"):
            for value in list(vars(module).values()):
                if hasattr(type(value), "cache_clear"):
                    value.cache_clear()
    dist.destroy_process_group()
    gc.collect()


class _Snapshot:
    """What the watched modules and their classes hold, and the signals' handlers."""

    def __init__(self):
        modules = [module for name, module in sys.modules.items() if name.partition(".")[0] in _WATCHED]
        classes = {value for module in modules for value in vars(module).values() if _is_class_of(module, value)}
        self._held = [(owner, dict(vars(owner))) for owner in (*modules, *classes)]
        own = [vars(module) for module in modules if module.__name__.startswith("tests")]
        constants = [value for names in own for name, value in names.items() if name.isupper() and type(value) is dict]
        self._constants = [(constant, dict(constant)) for constant in constants]
        self._handlers = _handlers()

    def is_unchanged(self):
        for constant, held in self._constants:
            if constant.keys() != held.keys() or any(constant[name] is not held[name] for name in held):
                return False
        for owner, held in self._held:
            now = dict(vars(owner))
            if getattr(now.get("step"), "hooked", False):  # torch wraps it when an optimizer's class is first used
                held["step"] = now["step"]
            if any(now.get(name) is not value for name, value in held.items()):
                return False
            is_class = isinstance(owner, type)  # a module also grows by what it imports lazily
            if is_class and any(callable(now[name]) for name in now.keys() - held.keys()):
                return False
        return _handlers() == self._handlers and threading.active_count() == 1


def _is_class_of(module, value):
    return issubclass(type(value), type) and value.__module__ == module.__name__


def _handlers():
    return [signal.getsignal(number) for number in signal.valid_signals()]


POOL = RankPool()
