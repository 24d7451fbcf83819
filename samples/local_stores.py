"""Object stores on loopback, for the tests, the benchmarks, and trying `ckpt` without a cloud.

Each is a context manager that takes a folder for its data. It makes the bucket BUCKET, and yields the environment
variables that lead a client there and nowhere else.
"""

import base64
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

BUCKET = "bucket"
_TOOLS = Path(__file__).parents[1] / ".tools"  # `make setup` fills it
AZURITE = _TOOLS / "azurite/node_modules/azurite/dist/src/blob/main.js"
AZURE_ACCOUNTS = ("one", "two")
AZURE_KEY = base64.b64encode(b"a key for loopback only").decode()
S3_CREDENTIALS = {"AWS_ACCESS_KEY_ID": "local-key", "AWS_SECRET_ACCESS_KEY": "local-secret"}
# No real credentials may be found, no metadata address asked, and no telemetry sent.
S3_ISOLATED = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_DEFAULT_REGION": "us-east-1",
    "NO_PROXY": "127.0.0.1",
}
# These count only if they are set before fsspec and gcsfs are imported.
GOOGLE_ISOLATED = {
    "FSSPEC_GS_TOKEN": "anon",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "GOOGLE_API_USE_CLIENT_CERTIFICATE": "false",
}


def tool(name: str) -> str | None:
    return shutil.which(name, path=_TOOLS / "bin") or shutil.which(name)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


@contextmanager
def local_s3(folder: Path) -> Iterator[dict[str, str]]:
    """SeaweedFS, which is a real S3 server."""
    key, secret = S3_CREDENTIALS.values()
    credentials = [{"accessKey": key, "secretKey": secret}]
    identity = {"name": "local", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{service}.port{kind}" for service in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names))))
    flags = "-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none -s3 -s3.port.iceberg=0"
    flags += " -s3.config=s3.json -master.volumeSizeLimitMB=1024 -volume.max=200"
    command = [str(tool("weed")), "server", *flags.split(), *(f"-{name}={port}" for name, port in ports.items())]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"

    def make_bucket() -> None:
        import s3fs

        fs = s3fs.S3FileSystem(
            key=key, secret=secret, endpoint_url=endpoint, client_kwargs={"region_name": "us-east-1"}
        )
        fs.makedirs(BUCKET, exist_ok=True)
        fs.pipe_file(f"{BUCKET}/ready", b"x" * 4096)

    with _running(command, folder, make_bucket):
        yield {**S3_CREDENTIALS, **S3_ISOLATED, "AWS_ENDPOINT_URL": endpoint}


def azure_connection(port: int, account: str = AZURE_ACCOUNTS[0]) -> str:
    endpoint = f"http://127.0.0.1:{port}/{account}"
    return f"DefaultEndpointsProtocol=http;AccountName={account};AccountKey={AZURE_KEY};BlobEndpoint={endpoint};"


@contextmanager
def local_azure(folder: Path) -> Iterator[dict[str, str]]:
    """Azurite, with the container in each of AZURE_ACCOUNTS."""
    (port,) = free_ports(1)
    flags = f"--blobHost 127.0.0.1 --blobPort {port} --location . --disableTelemetry --skipApiVersionCheck --silent"
    accounts = ";".join(f"{account}:{AZURE_KEY}" for account in AZURE_ACCOUNTS)

    def make_containers() -> None:
        from azure.storage.blob import ContainerClient

        for account in AZURE_ACCOUNTS:
            ContainerClient.from_connection_string(azure_connection(port, account), BUCKET).create_container(
                retry_total=0
            )

    with _running(["node", str(AZURITE), *flags.split()], folder, make_containers, {"AZURITE_ACCOUNTS": accounts}):
        yield {"AZURE_STORAGE_CONNECTION_STRING": azure_connection(port), "NO_PROXY": "127.0.0.1"}


@contextmanager
def local_google(folder: Path) -> Iterator[dict[str, str]]:
    """gcp-storage-emulator. It ignores the conditions of a write, so it cannot show that one is exclusive."""
    (port,) = free_ports(1)
    flags = f"start --host 127.0.0.1 --port {port} --default-bucket {BUCKET} --no-store-on-disk --quiet"
    command = [sys.executable, "-m", "gcp_storage_emulator", *flags.split()]
    with _running(command, folder, lambda: socket.create_connection(("127.0.0.1", port)).close()):
        yield {**GOOGLE_ISOLATED, "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}", "NO_PROXY": "127.0.0.1"}


@contextmanager
def _running(
    command: Sequence[str], folder: Path, prepare: Callable[[], None], variables: Mapping[str, str] | None = None
) -> Iterator[None]:
    """Runs a server during a block, which starts once `prepare` has succeeded.

    `prepare` imports its client only then, since the children of a benchmark start with its peak memory.
    """
    environment = {**os.environ, **(variables or {})}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            _until_it_succeeds(prepare)
            yield
        finally:
            server.kill()  # SeaweedFS would take half a minute over SIGTERM


def _until_it_succeeds(call: Callable[[], None]) -> None:
    deadline = time.monotonic() + 90
    while True:
        try:
            return call()
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
