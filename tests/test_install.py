"""The wheel, in an empty environment without torch."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.stock import FIXTURES

pytestmark = pytest.mark.slow


def test_the_wheel_works_beside_a_users_own_modules(tmp_path):
    def call(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    python = tmp_path / "env" / "bin" / "python"
    call(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", Path(__file__).parents[1])
    call(sys.executable, "-m", "venv", "--without-pip", "env")
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *tmp_path.glob("dist/*.whl"))
    (tmp_path / "converters").mkdir()
    for own in ("cli.py", "converters/__init__.py"):
        (tmp_path / own).write_text("raise SystemExit('the wrong module')")
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))
    source = FIXTURES / "dcp_torchrec-torch2.13"
    call(python, "-m", "ckpt", "reshard", source, "out", "--world-size", "3")
    assert "3 of 3 shared keys are equal" in call(python.with_name("ckpt"), "diff", source, "out")
