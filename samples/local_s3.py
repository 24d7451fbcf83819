"""A real S3 server on loopback (SeaweedFS), for the tests, the benchmarks, and trying `ckpt` without a cloud."""

import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

BUCKET = "bucket"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "local-key", "AWS_SECRET_ACCESS_KEY": "local-secret"}
# Nothing but this server may be asked, and no real credentials may be found.
ISOLATED = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_DEFAULT_REGION": "us-east-1",
    "NO_PROXY": "127.0.0.1",
}


def tool(name: str) -> str | None:
    """`make setup` puts them into `.tools`."""
    return shutil.which(name, path=Path(__file__).parents[1] / ".tools" / "bin") or shutil.which(name)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


@contextmanager
def local_s3(folder: Path) -> Iterator[dict[str, str]]:
    """Yields the environment variables that lead a client to it."""
    keys = dict(zip(("accessKey", "secretKey"), CREDENTIALS.values()))
    identity = {"name": "local", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{service}.port{kind}" for service in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names))))
    flags = "-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none -s3 -s3.port.iceberg=0"
    flags += " -s3.config=s3.json -master.volumeSizeLimitMB=1024 -volume.max=200"
    command = [str(tool("weed")), "server", *flags.split(), *(f"-{name}={port}" for name, port in ports.items())]
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            endpoint = f"http://127.0.0.1:{ports['s3.port']}"
            _make_bucket(endpoint)
            yield {**CREDENTIALS, **ISOLATED, "AWS_ENDPOINT_URL": endpoint}
        finally:
            server.kill()  # it would take half a minute over SIGTERM


def _make_bucket(endpoint: str) -> None:
    import s3fs  # here, since a benchmark's children start with its peak memory

    key, secret = CREDENTIALS.values()
    fs = s3fs.S3FileSystem(key=key, secret=secret, endpoint_url=endpoint, client_kwargs={"region_name": "us-east-1"})
    deadline = time.monotonic() + 90
    while True:
        try:
            fs.makedirs(BUCKET, exist_ok=True)
            fs.pipe_file(f"{BUCKET}/ready", b"x" * 4096)
            return
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
