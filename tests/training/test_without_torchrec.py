"""All that does not involve TorchRec's objects works with plain torch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_ddp_fsdp2_and_tensor_parallelism_resume_with_torchrec_and_fbgemm_blocked(tmp_path):
    command = [sys.executable, "-m", "tests.training.without_torchrec", tmp_path]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    for rank in (0, 1):
        assert f"rank {rank} has resumed ddp, fsdp2, tensor-parallel" in done.stdout, done.stderr
