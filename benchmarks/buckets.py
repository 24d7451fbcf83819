"""2 GiB against SeaweedFS and Azurite on loopback, which share the machine's cores with whatever is measured."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from benchmarks.harness import Bench, Command, ckpt, on_disk, run, script
from benchmarks.offline import TO_COLUMNS, two_gib
from samples.local_stores import AZURE_ACCOUNTS, AZURE_KEY, free_ports, local_azure, local_s3, tool

_ROWS = "s3://bucket/rows"
_OUT = "s3://bucket/out"


@contextmanager
def server(start: Callable[[Path], AbstractContextManager[dict[str, str]]] = local_s3) -> Iterator[None]:
    """Starts a server with an empty bucket, and leads this process and its children there."""
    with on_disk() as folder, start(folder) as environment:  # it keeps deleted objects for a while
        before = dict(os.environ)
        os.environ.update(environment)
        os.environ.pop("AWS_CA_BUNDLE", None)  # rclone refuses it, and loopback has no TLS
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)


@contextmanager
def _server(bench: Bench) -> Iterator[str]:
    with server():
        run(ckpt("sync", two_gib(bench), _ROWS))
        yield os.environ["AWS_ENDPOINT_URL"]


def _rclone(*args: object) -> Command:
    flags = ["--s3-provider=SeaweedFS", "--s3-env-auth", f"--s3-endpoint={os.environ['AWS_ENDPOINT_URL']}"]
    return [tool("rclone"), "--config=", *flags, *args]


def _clear() -> None:
    run(_rclone("delete", ":s3:bucket/out"))


def s3(bench: Bench) -> None:
    with _server(bench):
        commands = {
            "bucket to bucket: dcp.load + dcp.save on 2 ranks": script("stock", "reshard", _ROWS, _OUT),
            "bucket to bucket: ckpt reshard": ckpt("reshard", _ROWS, _OUT, *TO_COLUMNS),
        }
        stock, ours = bench.race(commands, before=_clear)
        run(ckpt("diff", two_gib(bench), _OUT))
        bench.target("bucket reshard, times as fast as stock", stock.seconds / ours.seconds, at_least=2)
        bench.target("bucket reshard, peak MiB", ours.peak_mib, at_most=512)
        commands = {
            "upload: rclone sync": _rclone("sync", two_gib(bench), ":s3:bucket/out"),
            "upload: ckpt sync": ckpt("sync", two_gib(bench), _OUT),
        }
        peer, ours = bench.race(commands, before=_clear)
        bench.target("sync, times rclone's time", ours.seconds / peer.seconds, at_most=1)
        bench.target("sync, times rclone's memory", ours.peak_mib / peer.peak_mib, at_most=2)
        (again,) = bench.race({"upload again: ckpt sync": ckpt("sync", two_gib(bench), _OUT, "--json")})
        bench.target("repeated sync, bytes moved", json.loads(again.output)["bytes"], at_most=0)


def azure(bench: Bench) -> None:
    with server(local_azure):
        settings = dict(item.split("=", 1) for item in os.environ["AZURE_STORAGE_CONNECTION_STRING"].split(";")[:-1])
        flags = {"account": AZURE_ACCOUNTS[0], "key": AZURE_KEY, "endpoint": settings["BlobEndpoint"]}
        rclone = [tool("rclone"), "--config=", *(f"--azureblob-{name}={value}" for name, value in flags.items())]
        commands: dict[str, Command] = {
            "upload: rclone sync": [*rclone, "sync", two_gib(bench), ":azureblob:bucket/out"],
            "upload: ckpt sync": ckpt("sync", two_gib(bench), "az://bucket/out"),
        }
        peer, ours = bench.race(commands, before=lambda: run([*rclone, "delete", ":azureblob:bucket"]))
        run(ckpt("diff", two_gib(bench), "az://bucket/out"))
        bench.note("sync, times rclone's time", ours.seconds / peer.seconds)
        bench.note("sync, times rclone's memory", ours.peak_mib / peer.peak_mib)


@contextmanager
def _delayed(endpoint: str, milliseconds: int) -> Iterator[str]:
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "benchmarks.delay", str(port), endpoint.rpartition(":")[2], str(milliseconds)]
    with subprocess.Popen(command) as proxy:
        try:
            yield f"--storage-option=endpoint_url=http://127.0.0.1:{port}"
        finally:
            proxy.kill()


def latency(bench: Bench) -> None:
    """Both runs go through the same proxy, so that only the delay differs."""
    with _server(bench) as endpoint, _delayed(endpoint, 0) as near, _delayed(endpoint, 30) as far:
        run(script("stock", "many", bench.folder / "many", 500, 20, 400))
        run(ckpt("sync", bench.folder / "many", "s3://bucket/many"))
        for name, source in (("one table", _ROWS), ("10,000 chunks of 100 KiB", "s3://bucket/many")):
            reshard = ckpt("reshard", source, _OUT, *TO_COLUMNS)
            commands: dict[str, Command] = {f"{name}, no delay": [*reshard, near], f"{name}, 30 ms": [*reshard, far]}
            quick, slow = bench.race(commands, before=_clear)
            bench.target(f"{name}, share of the rate at 30 ms", quick.seconds / slow.seconds, at_least=0.7)
