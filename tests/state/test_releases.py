"""What a program meets on a TorchRec that is unsupported, broken or absent."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ckpt
from ckpt.state.compat import releases
from tests.stock import FIXTURES

ROOT = Path(__file__).parents[2]
OFFLINE = {"CheckpointError", "CheckpointWarning", "Topology", "PerRank"}
OFFLINE |= {"open", "inspect", "verify", "diff", "stats", "ls", "prune", "rollback", "sync", "follow", "record"}
IMPORTS = [f"from ckpt import {name}" for name in dir(ckpt) if name not in OFFLINE]
IMPORTS += ["import ckpt.modules", "import ckpt.serving", "import ckpt.state"]
PLAIN_TORCH = ("save", "async_save", "load", "Checkpointer", "CheckpointManager", "DataPosition")
NEED_TORCHREC = [statement for statement in IMPORTS if statement.split()[-1] not in PLAIN_TORCH]

# Runs each statement, and prints how it has ended. A module that is None in `sys.modules` counts as not installed.
PROGRAM = """
import json, sys
absent, statements = json.loads(sys.argv[1])
sys.modules.update(dict.fromkeys(absent))
import ckpt
ends = []
for statement in statements:
    try:
        exec(statement)
        ends.append(None)
    except ckpt.CheckpointError as error:
        ends.append([str(error), isinstance(error, ImportError)])
print(json.dumps(ends))
"""


def attempt(statements, absent=(), folder=ROOT):
    """Runs them in a new process that finds the packages in `folder` first."""
    command = [sys.executable, "-c", PROGRAM, json.dumps([absent, statements])]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def install(folder, distribution, version, package, code):
    (folder / f"{package}.py").write_text(code)
    info = folder / f"{distribution.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")


@pytest.fixture
def versions(monkeypatch):
    """The version of each distribution, for a test to fill in."""
    known = {}

    def version(name):
        if name not in known:
            raise importlib.metadata.PackageNotFoundError(name)
        return known[name]

    monkeypatch.setattr(importlib.metadata, "version", version)
    return known


@pytest.mark.parametrize(
    ("version", "release"),
    [
        ("1.3.0", (1, 3)),
        ("1.9.2+cu130", (1, 9)),
        ("1.5.0a0+44b363f", (1, 5)),
        ("1.7.0.dev20260501+cpu", (1, 7)),
        ("1.10.0", (1, 10)),
        ("2026.8.1+cu130", None),
    ],
)
def test_the_release_of_a_version(versions, version, release):
    versions.update(torchrec=version)
    assert releases.installed_release() == release


@pytest.mark.parametrize("version", ["0.8.0", "1.2.0+cu128"])
def test_a_release_that_is_too_old_is_named(versions, version):
    versions.update(torchrec=version)
    message = f"TorchRec {re.escape(version)} is not supported.*1.3 or later"
    with pytest.raises(ckpt.CheckpointError, match=message), releases.importing_torchrec():
        pytest.fail("it was let through")


@pytest.mark.parametrize("version", ["1.10.0a0", "1.30.0", "2.3.0", "2027.6.1+cpu"])
def test_a_newer_release_is_judged_by_what_it_has(versions, version):
    versions.update(torchrec=version)
    with releases.importing_torchrec():
        from torchrec.optim.keyed import KeyedOptimizer  # noqa: F401
    with pytest.raises(ckpt.CheckpointError, match="name 'Gone' from"), releases.importing_torchrec():
        from torchrec.optim.keyed import Gone  # noqa: F401
    with pytest.raises(ckpt.CheckpointError, match=r"torchrec\.gone"), releases.importing_torchrec():
        import torchrec.gone  # noqa: F401


def test_the_installer_has_the_known_releases():
    script = (ROOT / "scripts/install.sh").read_text()
    assert dict(re.findall(r"(\d\.\d+)\) torch=(\d\.\d+)", script)) == releases.TORCH_OF


def test_every_name_that_needs_torchrec_gives_the_one_message_if_that_is_too_old(tmp_path):
    install(tmp_path, "torchrec", "1.2.0", "torchrec", "raise SystemExit('it was imported')")
    ((message, is_import_error),) = {tuple(end) for end in attempt(NEED_TORCHREC, folder=tmp_path)}
    assert message.startswith("TorchRec 1.2.0 is not supported.")
    assert not is_import_error


@pytest.mark.parametrize("package", ["torch", "torchrec"])
def test_an_absent_package_is_named_and_is_still_an_import_error(package):
    for message, is_import_error in attempt(IMPORTS if package == "torch" else NEED_TORCHREC, absent=[package]):
        assert f"{package} is not installed" in message
        assert is_import_error


@pytest.mark.slow
@pytest.mark.long
def test_an_fbgemm_that_does_not_load_is_named_with_the_one_to_install(tmp_path):
    install(tmp_path, "fbgemm-gpu", "1.1.0", "fbgemm_gpu", "raise OSError('undefined symbol: _ZN3c10')")
    ((message, _),) = attempt(["ckpt.state_dict"], folder=tmp_path)
    release = ".".join(map(str, releases.installed_release()))
    for words in ("undefined symbol", "fbgemm-gpu 1.1.0", f"fbgemm-gpu-cpu=={release}.*"):
        assert words in message


@pytest.mark.slow
@pytest.mark.long
def test_the_offline_calls_and_the_torchrun_engine_need_no_torchrec(tmp_path):
    install(tmp_path, "torchrec", "1.2.0", "torchrec", "raise SystemExit('it was imported')")
    source = str(FIXTURES / "dcp_torchrec-torch2.13")
    assert attempt([f"ckpt.{name}" for name in OFFLINE], folder=tmp_path) == [None] * len(OFFLINE)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    reshard = ["-m", "ckpt", "reshard", source, "out", "--world-size", "3", "--engine", "torchrun"]
    subprocess.run([*launch, *reshard], cwd=tmp_path, check=True, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
    assert ckpt.diff(source, tmp_path / "out").equal
