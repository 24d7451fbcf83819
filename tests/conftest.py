import gc
import json

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

import cli
from ckpt.core import unheard
from ckpt.storage import local

pytest_plugins = ["tests.folders", "tests.long_cases", "tests.stores"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # the imports are done, and the collector would walk all of torch again and again


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test's background saves and uploads end while its stores are still set up, and their failure is its own."""
    try:
        result = yield
    finally:
        has_failed = unheard._report_failures()
    assert not has_failed, "background work has failed, and the test has not asked for its result"
    return result


@pytest.fixture
def run():
    """Runs the command line in this process. Any exception but an exit fails the test, as a traceback would."""

    def invoke(*args, code=0):
        result = CliRunner().invoke(cli.main, [str(arg) for arg in args], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in args else result

    return invoke


@pytest.fixture
def read(monkeypatch):
    """The size of each read that we make from a local file."""
    sizes, original = [], local._Handle.read_into
    monkeypatch.setattr(local._Handle, "read_into", lambda *args: sizes.append(len(args[2])) or original(*args))
    return sizes
