"""What `make gpu` runs, on CPU ranks, so that it still works on the day that it meets a GPU."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import ckpt
from tests import jobs  # noqa: F401  # has the ranks fork with their imports done
from tests.hardware import torch_job
from tests.hardware.checks import Checks
from tests.hardware.matrix import CASES, Case, run_case

pytestmark = pytest.mark.slow


def summary_of(*arguments, **environment):
    command = [sys.executable, *arguments]
    environment = {**os.environ, **environment}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.partition("---- summary ----\n")[2]


def test_a_case_passes_every_check(tmp_path):
    outcome = run_case(CASES["uvm-cache"], tmp_path / "case", timeout=300)
    assert (outcome.failures, outcome.passed) == ({}, list(Checks.NAMES))


@pytest.mark.long
def test_the_command_runs_every_case():
    summary = summary_of("-O", "-m", "tests.hardware", "--cpu", "--skip", "benchmark")
    assert summary.startswith("NO GPU")
    assert f"{len(CASES)} passed, 0 failed, 0 skipped" in summary


@pytest.mark.long
def test_the_command_runs_with_torch_alone(tmp_path):
    for name in ("torchrec", "fbgemm_gpu", "pytest"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('it is blocked')")
    summary = summary_of("-m", "tests.hardware", "--cpu", "fsdp2", "2d", "benchmark", PYTHONPATH=str(tmp_path))
    assert "skipped 2d, benchmark: TorchRec does not import" in summary
    assert "1 passed, 0 failed, 2 skipped" in summary


@contextmanager
def checks(folder):
    """A job whose loads forget the optimizer, and whose ranks die in the check of deltas."""
    load = ckpt.load

    def load_the_model(path, state):
        load(path, {key: value for key, value in state.items() if key != "optim"}, strict=False)

    def die():
        try:
            dist.barrier()  # so that both have finished the check before
        finally:
            os._exit(3)

    with torch_job.checks(folder) as faulty, mock.patch.object(ckpt, "load", load_the_model):
        faulty.deltas = die
        yield faulty


def test_wrong_values_and_dead_ranks_are_reported_beside_what_has_passed(tmp_path):
    outcome = run_case(Case("test_matrix", 2), tmp_path / "case", timeout=300)
    assert outcome.passed == ["save", "rollback"]
    assert outcome.failures.keys() == {"resume", "async_save", "other_plan", "ranks"}
    assert "after the load, these differ: 0.weight.exp_avg, " in outcome.failures["resume"]
    assert "exit codes [3, 3]" in outcome.failures["ranks"]
