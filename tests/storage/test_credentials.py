"""A URL's password or signature reaches its server, and nothing that is printed or stored."""

import base64
import logging
import pathlib

import numpy as np
import pytest
from click.testing import CliRunner

import ckpt
import cli
import converters
from ckpt.core.credentials import printable_url, without_credentials
from ckpt.core.errors import UsageError
from ckpt.storage.location import locate
from ckpt.storage.remote.web import WebStore
from tests.stock import FIXTURES, WEIGHT, one_table, rand, write_dcp
from tests.storage.web_server import web_server

SECRET = "dummy0secret"
SOURCE = FIXTURES / "dcp_torchrec-torch2.13"
WEB_URLS = ["http://{}?X-Amz-Signature=" + SECRET, f"http://me:{SECRET}@{{}}", f"http://{SECRET}@{{}}"]


def holds_secret(folder):
    return any(SECRET.encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())


@pytest.fixture
def source(tmp_path):
    return write_dcp(tmp_path / "source", one_table(rand(8, 4)))


@pytest.fixture
def table(source):
    return ckpt.inspect(source).tables[0].table


@pytest.fixture
def server(tmp_path, isolated):
    np.save(tmp_path / "rows.npy", np.ones((8, 4), np.float32))
    np.save(tmp_path / "map.npy", np.arange(8))
    with web_server(tmp_path) as server:
        yield server


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pw@host:8/a@b?id=1#c", "https://host:8/a@b"),
        ("https://me@mail.org:p@w@host/a", "https://host/a"),
        ("s3://KEY:4/se+cret@bucket/a", "s3://bucket/a"),
        ("az://container/a?sv=1&sig=x", "az://container/a"),
        ("zip://a::sftp://me:pw@host/a", "zip://a::sftp://host/a"),
        ("http://host/ahttp://me:pw@host/a", "http://host/ahttp://host/a"),  # as it used to be stored
        ("s3://bucket/a:b@c?versionId=1#2", None),
        ("abfs://container@account.dfs.core.windows.net/a:b@c", None),
        ("sftp://me@host:22/a@b", None),
        ("http://[::1]:80/a@b", None),
    ],
)
def test_the_printable_form(url, shown):
    assert printable_url(url) == (shown or url)
    assert without_credentials(f"Is it '{url}', or me:you@home?") == f"Is it '{shown or url}', or me:you@home?"


def test_a_signed_link_may_hide_the_ids_of_its_rows(source, table, server, tmp_path):
    server.rule = lambda method, path: None if path == "/rows.npy" else 403
    rows = {table: f"http://{server.host}/rows.npy?sig={SECRET}"}
    with pytest.raises(UsageError, match=r"may have its ids in rows\.ids\.npy.*--id-column @order"):
        converters.convert(source, tmp_path / "out", set=rows)
    converters.convert(source, tmp_path / "out", set=rows, id_column={table: "@order"})
    assert (ckpt.open(tmp_path / "out")[WEIGHT][...] == 1).all()


@pytest.mark.parametrize("form", WEB_URLS)
def test_a_job_that_reads_from_a_url(form, source, table, server, tmp_path, run, caplog):
    caplog.set_level(logging.DEBUG)
    rows, row_map = (form.format(f"{server.host}/{name}.npy") for name in ("rows", "map"))
    output = run(
        "convert", source, tmp_path / "out", "--set", f"{table}={rows}", "--remap", f"{table}={row_map}"
    ).output
    assert f"http://{server.host}/rows.npy" in output
    assert SECRET not in output + caplog.text + repr(locate(rows))
    assert not holds_secret(tmp_path / "out")
    assert (ckpt.open(tmp_path / "out")[WEIGHT][...] == 1).all()
    for path, headers in server.requests:
        assert SECRET in path or SECRET.encode() in base64.b64decode(headers["Authorization"].split()[1])


@pytest.mark.parametrize(
    "form",
    [
        *WEB_URLS,
        f"http://me:a/{SECRET}@{{}}",
        f"http:/me:{SECRET}@{{}}",
        f"s3://KEY:1/{SECRET}@bucket/a",
        f"abfs://KEY:{SECRET}@bucket/a",
        f"az://container/a?sv=1&sig={SECRET}",
        f"memory://me:{SECRET}@a/b",
        f"file://me:{SECRET}@host/a",
        f"nonsense://me:{SECRET}@host/a",
        f"simplecache::http://{{}}?key={SECRET}",
    ],
)
def test_no_refusal_shows_it(form, source, table, server, tmp_path):
    url = form.format(f"{server.host}/absent.pt")
    out = tmp_path / "out"
    commands = [[name, url] for name in ("inspect", "verify", "stats", "ls")]
    commands += [["prune", url, "--keep", 1], ["rollback", url, "--to", 1], ["diff", source, url]]
    commands += [["sync", url, out], ["sync", source, url], ["convert", source, url]]
    commands += [["convert", source, out, "--parent", url], ["convert", source, out, "--set", f"{table}={url}"]]
    commands += [["plan", source, "--world-size", 2, "--plan", url]]
    if "://" in url:  # in a place where no path belongs
        commands += [["convert", source, out, "--set", url], ["inspect", source, url]]
    for command in commands:
        result = CliRunner().invoke(cli.main, list(map(str, command)))
        assert isinstance(result.exception, SystemExit), (command, result.exception)
        assert SECRET not in result.output, command


@pytest.mark.parametrize("name", ["old", "old.safetensors", "old.pt"])
def test_a_stored_note_is_cleaned_when_it_is_carried_on(name, source, table, server, tmp_path, run, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(WebStore, "url", lambda self, path: f"http://me:{SECRET}@host{path}?sig={SECRET}")
        converters.convert(source, tmp_path / "a" / name, set={table: f"http://{server.host}/rows.npy"})
    assert holds_secret(tmp_path / "a")
    for result in ("new", "new.safetensors", "new.pt"):
        converters.convert(tmp_path / "a" / name, tmp_path / "b" / result)
    assert not holds_secret(tmp_path / "b")
    for path in (tmp_path / "a" / name, tmp_path / "b" / "new"):
        output = str(run("inspect", path, "--json"))
        assert "http://host/rows.npy" in output and SECRET not in output


def test_a_url_that_has_been_through_pathlib_is_no_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=r"s3://bucket/step .*pathlib"):
        converters.convert(SOURCE, pathlib.Path("s3://bucket") / "step")
    assert not list(tmp_path.iterdir())
    assert not locate("./s3:/bucket").is_remote
