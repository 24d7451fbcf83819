"""The wheel and a git URL, in an empty environment without torch."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.stock import FIXTURES

pytestmark = [pytest.mark.slow, pytest.mark.long]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_works_beside_a_users_own_modules(tmp_path, source):
    def call(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    python = tmp_path / "env" / "bin" / "python"
    project = Path(__file__).parents[1]
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", project)
        (package,) = tmp_path.glob("dist/*.whl")
    elif (project / ".git").exists():
        package = f"git+{project.as_uri()}"
    else:
        pytest.skip("This is no git checkout.")
    call(sys.executable, "-m", "venv", "--without-pip", "env")
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", package)
    (tmp_path / "converters").mkdir()
    for own in ("cli.py", "converters/__init__.py"):
        (tmp_path / own).write_text("raise SystemExit('the wrong module')")
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))
    fixture = FIXTURES / "dcp_torchrec-torch2.13"
    call(python, "-m", "ckpt", "reshard", fixture, "out", "--world-size", "3")
    assert "3 of 3 shared keys are equal" in call(python.with_name("ckpt"), "diff", fixture, "out")
