"""The sample with real torchrun agents, of which one dies with its disk."""

import re
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.long]


def test_two_hosts_finish_the_job_of_three(tmp_path):
    folder = tmp_path / "hosts"
    command = [sys.executable, "-m", "samples.lost_host", folder]
    job = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert job.returncode == 0, "\n".join([job.stdout, *(log.read_text() for log in folder.glob("*.log"))])
    starts = re.findall(r"starting after step (\d+) on (\d) hosts", job.stdout)
    assert starts[0] == ("0", "3")
    assert starts[-1] in {("10", "2"), ("20", "2")}  # the save of step 20 may have been under way
    assert "step 40 has each of the 3,840 lookups exactly once" in job.stdout
    assert not (folder / "host-2").exists()
