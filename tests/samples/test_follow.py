"""The sample with a trainer, an evaluator and a server."""

import re
import subprocess
import sys

import pytest

import ckpt

pytestmark = [pytest.mark.slow, pytest.mark.long]


def test_each_delta_is_scored_and_the_last_is_served(tmp_path):
    command = [sys.executable, "-m", "samples.follow", tmp_path / "run"]
    job = subprocess.run(command, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    assert re.search(r"step 6: the new vector was served \d+\.\d\d s after its save", job.stdout), job.stdout
    steps = ckpt.ls(tmp_path / "run").steps
    assert [bool(step.parent) for step in steps] == [False, *[True] * 5]
    losses = [step.metrics["loss"] for step in steps]
    assert losses == sorted(set(losses), reverse=True)
