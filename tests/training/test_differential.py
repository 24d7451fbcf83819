"""Random jobs, handed over in random ways: a resumed run equals an unbroken one, bit for bit.

torch cannot resume every job on every route. Only where it cannot may we fall short too, and then never in
silence. Objects that are handed over as they are, or in a wrapper, must always resume.
"""

import io
import os
import random
import warnings

import pytest
import torch

import ckpt
from tests.stock import bits
from tests.training.random_jobs import GROUPINGS, Job, draw_recipe
from tests.training.routes import BY_NAMES, OBJECTS_ARE_KNOWN, ROUTES, Handover

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

SEEDS = int(os.environ.get("CKPT_TEST_SEEDS", 60))
STEPS = 7


def has_names_for_torch(recipe):
    """Whether torch's `get_state_dict` takes the job."""
    are_plain = all(part["form"] in GROUPINGS and part["optimizer"] != "CountsInState" for part in recipe["parts"])
    return are_plain and "hooks" not in recipe["layers"]


class Trial:
    """One job, where it is interrupted, and how it is handed over."""

    def __init__(self, seed):
        draw = random.Random(seed)
        self.recipe = draw_recipe(draw)
        routes = [route for route in ROUTES if route not in BY_NAMES or has_names_for_torch(self.recipe)]
        self.save_route = draw.choice(routes)
        self.load_route = draw.choice([self.save_route, *OBJECTS_ARE_KNOWN, *routes])
        self.is_async = draw.random() < 0.3
        self.saved_at = draw.choice([0, 1, 2, 3, 4, 4])
        if self.save_route in BY_NAMES:  # `get_state_dict` would step a fresh optimizer
            self.saved_at = max(self.saved_at, 1)
        self.steps_before_load = draw.choice([0, 0, 0, 1, 5])

    def job(self, seed, steps):
        job = Job(self.recipe, seed)
        job.train(range(steps))
        return job

    def finish(self, job):
        job.train(range(self.saved_at, STEPS))
        return {name: bits(value) if torch.is_tensor(value) else value for name, value in job.outcome().items()}

    def unbroken(self):
        return self.finish(self.job(0, self.saved_at))

    def through_torch(self, route):
        """Returns the outcome with `torch.save` and `load_state_dict`, or None if they fail."""
        file = io.BytesIO()
        resumed = self.job(1, self.steps_before_load)
        try:
            make_stateful, _ = ROUTES[route]
            torch.save(make_stateful(self.job(0, self.saved_at).objects()).state_dict(), file)
            file.seek(0)
            Handover(route, resumed.objects()).stateful.load_state_dict(torch.load(file, weights_only=False))
            return self.finish(resumed)
        except Exception:
            return None

    def through_ckpt(self, path):
        stopped = self.job(0, self.saved_at)
        state = Handover(self.save_route, stopped.objects()).state
        if self.is_async:
            future = ckpt.async_save(path, state)
            stopped.train([0])
            future.result()
        else:
            ckpt.save(path, state)
        resumed = self.job(1, self.steps_before_load)
        handover = Handover(self.load_route, resumed.objects())
        ckpt.load(path, handover.state)
        handover.finish()
        return self.finish(resumed)


def check(trial, path):
    unbroken = trial.unbroken()
    routes = {trial.save_route, trial.load_route} - set(OBJECTS_ARE_KNOWN)
    by_torch = [trial.through_torch(route) for route in routes]
    if routes and any(part["form"] == "warmup_of_combined" for part in trial.recipe["parts"]):
        by_torch.append(None)  # it resumes at best by luck, since the state dict lacks the position
    torch_resumes = all(outcome == unbroken for outcome in by_torch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outcome = trial.through_ckpt(path)
        except Exception as error:
            # Where torch fails, the calls of the route itself may fail here too.
            if torch_resumes or not (isinstance(error, ckpt.CheckpointError) or None in by_torch):
                raise
            return
    told = [str(item.message) for item in caught if item.category is ckpt.CheckpointWarning]
    if outcome == unbroken:
        is_there_already = trial.saved_at in (0, trial.steps_before_load)  # which a load cannot tell
        assert not told or not torch_resumes or is_there_already, told
        return
    different = [name for name in unbroken if outcome[name] != unbroken[name]]
    assert not torch_resumes, f"{different} differ. {told}"
    assert told, f"{different} differ in silence"


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.long] * (seed >= 20)) for seed in range(SEEDS)])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, seed):
    trial = Trial(seed)
    print(vars(trial))
    check(trial, tmp_path / "saved")
