"""Where the tests write: in memory if there is room, and each in a folder that has no neighbours."""

import itertools
import os
import re
import shutil

import pytest

_MEMORY = "/dev/shm"
_ROOM = 12 << 30
_numbers = itertools.count()


def _memory_has_room():
    if not os.access(_MEMORY, os.W_OK):
        return False
    mount = os.statvfs(_MEMORY)
    return mount.f_bavail * mount.f_frsize >= _ROOM and not mount.f_flag & os.ST_NOEXEC


def pytest_configure():
    """Every commit calls fsync, which is slow on a disk. TMPDIR or --basetemp chooses another place."""
    if "TMPDIR" not in os.environ and _memory_has_room():
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", _MEMORY)


@pytest.fixture(scope="session")
def _folder_of_tests(tmp_path_factory):
    return tmp_path_factory.mktemp("tests", numbered=False)


@pytest.fixture
def tmp_path(request, _folder_of_tests):
    """A folder for one test, which is removed unless the test has failed.

    A job that overwrites looks for deltas in the numbered folders near it. With pytest's own fixture, those would be
    the folders of all the tests before it.
    """
    name = re.sub(r"\W", "_", request.node.name)[:30]
    folder = _folder_of_tests / f"{name}{next(_numbers)}"
    folder.mkdir()
    failures = request.session.testsfailed
    yield folder
    if request.session.testsfailed == failures:
        shutil.rmtree(folder, ignore_errors=True)
