import json
import os
import shutil
import uuid

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

import cli
from ckpt.storage import local

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def run():
    """Runs the command line in this process. Any exception but an exit fails the test, as a traceback would."""

    def invoke(*args, code=0):
        result = CliRunner().invoke(cli.main, [str(arg) for arg in args], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in args else result

    return invoke


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from samples.local_s3 import local_s3, tool

    if not tool("weed"):
        message = "SeaweedFS is missing, so nothing is tested against S3. Install micromamba, and run `make setup`."
        (pytest.fail if os.environ.get("CKPT_TEST_REQUIRE_S3") else pytest.skip)(message)
    with local_s3(folder := tmp_path_factory.mktemp("s3")) as environment:
        yield environment
    shutil.rmtree(folder)


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A new prefix in the bucket."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.items():
        monkeypatch.setenv(name, value)
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture(params=["local", "memory", pytest.param("s3", marks=pytest.mark.slow)])
def root(request, tmp_path):
    """A new place in each kind of store, under a name that no layer may take for a pattern or an escape."""
    if request.param == "s3":
        return f"{request.getfixturevalue('s3')}/a b+%20=é[x]*"
    return f"{tmp_path if request.param == 'local' else 'memory://' + uuid.uuid4().hex}/a b+%20=é[x]*"


@pytest.fixture
def read(monkeypatch):
    """The size of each read that we make from a local file."""
    sizes, original = [], local._Handle.read_into
    monkeypatch.setattr(local._Handle, "read_into", lambda *args: sizes.append(len(args[2])) or original(*args))
    return sizes
