"""samples/train.py under torchrun: preempted, resumed on another number of ranks, and as a warm start."""

import os
import re
import signal
import subprocess
import sys

import pytest

import ckpt

pytestmark = [pytest.mark.slow, pytest.mark.long]


def torchrun(ranks, *arguments):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *launch, "-m", "samples.train", *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)


def finished(job):
    output = job.communicate()[0]
    assert job.returncode == 0, output
    return output


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): held-out loss (\S+)", output)}


def test_a_preempted_job_goes_on_as_if_unbroken(tmp_path):
    root = tmp_path / "run"
    job = torchrun(2, root, "--steps=100000")
    assert any(line.startswith("step 10:") for line in job.stdout)
    job.send_signal(signal.SIGTERM)  # the launcher passes it on to each rank in turn
    output = job.communicate()[0]
    (stopped,) = map(int, re.findall(r"preempted after step (\d+)", output))
    assert ckpt.CheckpointManager(root).steps()[-1] == stopped

    last = (stopped // 10 + 3) * 10
    output = finished(torchrun(3, root, f"--steps={last}"))
    assert f"after step {stopped} on 3 ranks" in output
    unbroken = losses(finished(torchrun(2, tmp_path / "unbroken", f"--steps={last}")))
    # The ranks add up their gradients in another order.
    assert losses(output) == pytest.approx({step: unbroken[step] for step in (last - 20, last - 10, last)}, abs=1e-5)

    output = finished(torchrun(1, tmp_path / "shops", "--steps=10", "--shops=5", f"--warm-start={root}/step-{last}"))
    assert re.search(r"left out: .*shop\.weight", output), output
