"""The fixtures that give a test a new place in a store. The emulators start on first use."""

import importlib.util
import os
import shutil
import socket
import uuid

import fsspec.config
import pytest

from samples import local_stores

os.environ.update(local_stores.GOOGLE_ISOLATED)
fsspec.config.set_conf_env(fsspec.config.conf)

_ODD_NAME = "a b+%20=é[x]*"  # no layer may take it for a pattern or an escape


def _serve(server, is_installed, missing, tmp_path_factory):
    if not is_installed:
        (pytest.fail if os.environ.get("CKPT_TEST_REQUIRE_STORES") else pytest.skip)(
            f"{missing}, and run `make setup`."
        )
    folder = tmp_path_factory.mktemp("store")
    with server(folder) as environment:
        yield environment
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    missing = "SeaweedFS is missing, so nothing is tested against S3. Install micromamba"
    yield from _serve(local_stores.local_s3, local_stores.tool("weed"), missing, tmp_path_factory)


@pytest.fixture(scope="session")
def az_server(tmp_path_factory):
    missing = "Azurite is missing, so nothing is tested against Azure. Install Node.js with npm"
    is_installed = local_stores.AZURITE.exists() and shutil.which("node")
    yield from _serve(local_stores.local_azure, is_installed, missing, tmp_path_factory)


@pytest.fixture(scope="session")
def gs_server(tmp_path_factory):
    missing = "gcp-storage-emulator is missing, so nothing is tested against Google. Check your package index"
    is_installed = importlib.util.find_spec("gcp_storage_emulator")
    for environment in _serve(local_stores.local_google, is_installed, missing, tmp_path_factory):
        # gcsfs reads the address at each request, also when the collector closes a file long after its test.
        os.environ["STORAGE_EMULATOR_HOST"] = environment["STORAGE_EMULATOR_HOST"]
        yield environment


def _new_prefix(scheme, environment, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return f"{scheme}://{local_stores.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def isolated(monkeypatch):
    """Takes the machine's own credentials away, and fails a test that looks up any host but this one."""
    strangers = []
    resolve = socket.getaddrinfo

    def only_loopback(host, *args, **options):
        if host not in ("127.0.0.1", "localhost"):
            strangers.append(host)
            raise socket.gaierror(f"a test has looked up {host}")
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_")) and name not in local_stores.GOOGLE_ISOLATED:
            monkeypatch.delenv(name)
    yield
    assert not strangers


@pytest.fixture
def s3(s3_server, isolated, monkeypatch):
    return _new_prefix("s3", s3_server, monkeypatch)


@pytest.fixture
def az(az_server, isolated, monkeypatch):
    return _new_prefix("az", az_server, monkeypatch)


@pytest.fixture
def gs(gs_server, isolated, monkeypatch):
    return _new_prefix("gs", gs_server, monkeypatch)


def _slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


def _new_root(request, tmp_path):
    if request.param == "local":
        return f"{tmp_path}/{_ODD_NAME}"
    if request.param == "memory":
        return f"memory://{uuid.uuid4().hex}/{_ODD_NAME}"
    return f"{request.getfixturevalue(request.param)}/{_ODD_NAME}"


@pytest.fixture(params=["local", "memory", pytest.param("s3", marks=[pytest.mark.slow, pytest.mark.long])])
def root(request, tmp_path):
    """A new place in each kind of store: a disk, a file system of fsspec, and a bucket."""
    return _new_root(request, tmp_path)


@pytest.fixture(params=["local", "memory", *_slow("s3", "az", "gs")])
def any_root(request, tmp_path):
    """A new place in every store that we name."""
    return _new_root(request, tmp_path)
