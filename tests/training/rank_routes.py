"""The ways in which a job may hand its state over. All of them give the same keys."""

import warnings
from dataclasses import dataclass, field

import torch
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torchrec.distributed import DistributedModelParallel

import ckpt


def state_dicts(job):
    return {name: part.state_dict() for name, part in job.items()}


def load_state_dicts(job, state):
    for name, part in job.items():
        part.load_state_dict(state[name])


class Wrapper:
    """A Stateful that has the objects as its attributes."""

    def __init__(self, job):
        vars(self).update(job)

    def state_dict(self):
        return state_dicts(vars(self))

    def load_state_dict(self, state):
        load_state_dicts(vars(self), state)


class Opaque:
    """A Stateful whose objects cannot be reached."""

    def __init__(self, job):
        self.state_dict = lambda: state_dicts(job)
        self.load_state_dict = lambda state: load_state_dicts(job, state)


class Tutorial(Wrapper):
    """The Stateful of PyTorch's tutorial."""

    def state_dict(self):
        model, optim = get_state_dict(self.model, self.optim)
        return {"model": model, "optim": optim, **state_dicts(self.others())}

    def load_state_dict(self, state):
        set_state_dict(self.model, self.optim, model_state_dict=state["model"], optim_state_dict=state["optim"])
        load_state_dicts(self.others(), state)

    def others(self):
        return {name: part for name, part in vars(self).items() if name not in ("model", "optim")}


class TutorialForModel(Wrapper):
    """torch's helpers take neither a DistributedModelParallel nor a keyed optimizer, but the module within."""

    def state_dict(self):
        return {"model": get_model_state_dict(self.model.module), **state_dicts(self.others())}

    def load_state_dict(self, state):
        set_model_state_dict(self.model.module, state["model"])
        load_state_dicts(self.others(), state)

    def others(self):
        return {name: part for name, part in vars(self).items() if name != "model"}


def tutorial(job):
    return TutorialForModel(job) if isinstance(job["model"], DistributedModelParallel) else Tutorial(job)


ROUTES = {
    "objects": dict,
    "dicts": state_dicts,
    "wrapper": Wrapper,
    "opaque": Opaque,
    "nested": lambda job: Wrapper({name: Holder(part) for name, part in job.items()}),
    "tutorial": tutorial,
}


class Holder:
    """A Stateful around one object."""

    def __init__(self, part):
        self.part = part

    def state_dict(self):
        return self.part.state_dict()

    def load_state_dict(self, state):
        self.part.load_state_dict(state)


def save(path, job, route, **options):
    ckpt.save(path, {"app": ROUTES[route](job)}, **options)


def load(path, job, route):
    state = {"app": ROUTES[route](job)}
    ckpt.load(path, state)
    if route == "dicts":
        load_state_dicts(job, state["app"])


@dataclass
class Outcome:
    """What one rank has seen of a call. Ranks return it, so that one failed check does not end the others."""

    refusal: str = ""
    warnings: list = field(default_factory=list)
    differing: list = field(default_factory=list)


def attempt(call, *args, **options):
    outcome = Outcome()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ckpt.CheckpointWarning)
        try:
            call(*args, **options)
        except ckpt.CheckpointError as error:
            outcome.refusal = str(error)
    outcome.warnings = [str(one.message) for one in caught if one.category is ckpt.CheckpointWarning]
    return outcome


def differing(got, want):
    """Returns the names whose tensors are not the same on both sides."""
    names = sorted({*got, *want})
    return [name for name in names if name not in got or name not in want or not torch.equal(got[name], want[name])]


def resume(jobs, kind, path, route, want):
    """Loads a fresh job of `jobs`, and trains it on. The outcome names what then differs from `want`."""
    job = jobs.build(kind, seed=2)
    outcome = attempt(load, path, job, route)
    if not outcome.refusal:
        jobs.train(job, range(2, 4))
        outcome.differing = differing(jobs.snapshot(job), want)
    return outcome


def save_and_resume(jobs, folder, pairs_by_kind):
    """Returns the outcome of each kind of job under each pair of routes, and the end of each unbroken run."""
    outcomes = {}
    unbroken = {}
    for kind, pairs in pairs_by_kind.items():
        job = jobs.build(kind, seed=1)
        jobs.train(job, range(2))
        for route in dict.fromkeys(saving for saving, _ in pairs):
            save(folder / kind / route, job, route)
        jobs.train(job, range(2, 4))
        unbroken[kind] = jobs.snapshot(job)
        for saving, loading in pairs:
            outcomes[kind, saving, loading] = resume(jobs, kind, folder / kind / saving, loading, unbroken[kind])
    return outcomes, unbroken


def cases(pairs_by_kind):
    return [(kind, *pair) for kind, pairs in pairs_by_kind.items() for pair in pairs]
