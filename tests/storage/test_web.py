"""Files on an HTTP server."""

import pytest

import ckpt
import converters
from ckpt.core.errors import DeniedError, UnsupportedError
from ckpt.storage.location import locate
from tests.stock import FIXTURES, one_table, rand, write_dcp
from tests.storage.web_server import web_server

SOURCE = FIXTURES / "dcp_torchrec-torch2.13"


@pytest.fixture
def server(tmp_path, isolated):
    with web_server(tmp_path) as server:
        yield server


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_a_file_reads_as_it_does_from_the_disk(server, tmp_path, name, has_ranges):
    server.has_ranges = has_ranges
    converters.convert(SOURCE, tmp_path / name)
    url = f"http://{server.host}/{name}?sig=1"
    assert ckpt.verify(url).ok
    converters.convert(url, tmp_path / "out")
    assert ckpt.diff(tmp_path / "out", tmp_path / name).equal


def test_a_large_file_without_ranges_is_refused_at_its_first_read(server, tmp_path):
    server.has_ranges = False
    converters.convert(write_dcp(tmp_path / "large", one_table(rand(40_000, 64))), tmp_path / "a.safetensors")
    with pytest.raises(UnsupportedError, match=r"ignores the Range.*Download"):
        ckpt.inspect(f"http://{server.host}/a.safetensors")
    assert sum("Range" in headers for _, headers in server.requests) == 1


def test_only_an_absent_file_is_missing(server, tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    file = locate(f"http://{server.host}/a?sig=1")
    statuses = [503, 503]
    server.rule = lambda method, path: statuses.pop() if statuses else None
    assert file.size() == 3 and not statuses

    server.rule = lambda method, path: None if (method, path) == ("GET", "/a") else 403  # as for a link of S3
    assert file.size() == 3 and (file.parent / "b").info() is None

    server.rule = lambda method, path: 403  # the link has expired
    with pytest.raises(DeniedError, match="403"):
        file.info()
