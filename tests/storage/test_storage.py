"""One suite for every store."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import ckpt
import converters
from ckpt.core.errors import DamagedError, ExistsError, MissingFileError
from ckpt.core.reading.reader import Reader
from ckpt.storage.location import locate
from ckpt.storage.remote import base as remote
from ckpt.storage.store import part_bytes
from tests import stock
from tests.stock import FIXTURES, MOMENTUM, WEIGHT, assert_same, cut, rand, write_dcp

LARGE = os.urandom(1 << 20) * 17


@pytest.fixture
def root(any_root):
    return any_root


def contents(path):
    return {key: value[...] if hasattr(value, "shape") else value for key, value in ckpt.open(path).items()}


def open_uploads(location):
    return location.store.call("list", "list_multipart_uploads", location.path, Prefix=location.path[7:39]).get(
        "Uploads", []
    )


@pytest.mark.long_except("local-*", "memory-*", "*-parts")
@pytest.mark.parametrize("data", [b"", b"abc", LARGE], ids=["empty", "small", "parts"])
def test_files(root, data):
    folder = locate(root)
    assert folder.info() is None and folder.children() == {}
    (file := folder / "sub/f[1]*").write_bytes(data, exclusive=True)
    (folder / "sub/f1").write_bytes(b"other")
    if not root.startswith("gs"):  # its emulator ignores conditions
        with pytest.raises(ExistsError, match="exists"):
            file.write_bytes(data, exclusive=True)
    assert folder.info().is_folder and {n: i.size for n, i in folder.walk().items()} == {
        "sub/f[1]*": len(data),
        "sub/f1": 5,
    }
    assert file.read_bytes(len(data)) == data and Reader().read(file, 0, 0) == b"" and file.children() == {}
    for start in (len(data), max(len(data) - 1, 0)):
        with pytest.raises(DamagedError, match="cut short"):
            Reader().read(file, start, 2)
    file.move_to(folder / "g")
    assert (folder / "g").read_bytes(len(data)) == data and sorted(folder.walk()) == ["g", "sub/f1"]
    with pytest.raises(MissingFileError, match=r"sub/f\[1\]"):
        Reader().read(file, 0, 1)
    folder.remove_tree()
    assert folder.info() is None


@pytest.mark.parametrize("name", ["f?versionId=1", "f?versionid=1", "f#12", "f?generation=3", "f#a", "f:c@d"])
def test_a_name_is_never_taken_for_a_part_of_a_url(root, name):
    (locate(root) / "f").write_bytes(b"other")
    locate(f"{root}/{name}").write_bytes(b"own")
    assert locate(f"{root}/{name}").read_bytes(3) == b"own"
    assert sorted(locate(root).children()) == ["f", name]


def test_a_failed_write_publishes_nothing(root):
    file = locate(root) / "f"
    with pytest.raises(ZeroDivisionError, match="by the test"), file.create(2 * len(LARGE)).published() as upload:
        upload.write(0, LARGE)
        assert file.info() is None
        raise ZeroDivisionError("by the test")
    assert file.parent.walk() == {} and not (root.startswith("s3") and open_uploads(file))


def test_one_of_many_exclusive_writers_wins(root):
    if root.startswith("gs"):
        pytest.skip("Google's emulator ignores conditions. test_real_answers.py shows that we send them.")

    def claim(number):
        try:
            return (locate(root) / "claim").write_bytes(b"%d" % number, exclusive=True) is None
        except ExistsError:
            return False

    assert sum(ThreadPoolExecutor(8).map(claim, range(8))) == 1


@pytest.mark.long_except("local", "memory", "s3")
def test_every_command_takes_a_url(root, tmp_path, run):
    table, state = rand(80000, 64), rand(80000)
    source = write_dcp(
        tmp_path / "a", stock.one_table(cut(table, 0, [50000, 30000]), cut(state, 0, [50000, 30000]), step=1)
    )
    run("sync", source, f"{root}/step-1")
    run(
        "reshard",
        f"{root}/step-1/",
        f"{root}/step-2",
        "--world-size",
        2,
        "--sharding",
        "column_wise:4",
        "--memory",
        "64M",
    )
    run("convert", f"{root}/step-2/.metadata", f"{root}/a.pt")
    run("convert", f"{root}/a.pt", f"{root}/shards", "--max-shard-size", "1M")
    run("convert", f"{root}/shards", f"{root}/shards", "--overwrite", code=2)
    for name in ("step-1", "step-2", "a.pt", "shards"):
        run("verify", f"{root}/{name}")
    run("diff", source, f"{root}/a.pt")
    run("sync", f"{root}/step-2", tmp_path / "back")
    run("diff", source, tmp_path / "back")
    assert_same(contents(f"{root}/shards"), {WEIGHT: table, MOMENTUM: state.repeat(4)})
    assert [step["complete"] for step in run("ls", root, "--json")["steps"]] == [True, True]
    run("prune", root, "--keep", 1)
    assert sorted(locate(root).children()) == ["a.pt", "shards", "step-2"]
    ckpt.save(f"{root}/saved", {"t": table, "step": 5})
    ckpt.load(f"{root}/saved", loaded := {"t": torch.zeros_like(table), "step": 0})
    assert_same(loaded, {"t": table, "step": 5})


def test_the_latest_step_is_never_stale(root):
    manager, state = ckpt.CheckpointManager(root), {"step": 0}
    manager.save(1, {"step": 1})
    assert manager.load(state) == 1
    ckpt.save(f"{root}/step-2", {"step": 2}, storage_options={"skip_instance_cache": True})  # another client
    assert manager.load(state) == state["step"] == 2


def test_a_run_of_deltas_goes_back(root):
    manager, table = ckpt.CheckpointManager(root, full_every=9), torch.zeros(64, 16)
    for step in (1, 2, 3):
        table[step] = step
        manager.save(step, {"t": table})
    manager.load({"t": table}, step=1)
    manager.save(2, {"t": table})
    assert [(step.step, step.abandoned) for step in ckpt.ls(root).steps if step.complete][1:] == [
        (2, False),
        (2, True),
        (3, True),
    ]
    ckpt.rollback(root, to=3)
    assert manager.load({"t": table}) == 3
    assert table[:4, 0].tolist() == [0, 1, 2, 3]


def test_throttled_writes_are_retried_with_backoff(monkeypatch, tmp_path):
    class Throttled(MemoryFileSystem):
        protocol, refusals = "throttled", 2

        def _open(self, path, mode="rb", **options):
            if "w" in mode and Throttled.refusals:
                Throttled.refusals -= 1
                raise OSError("SlowDown")
            return super()._open(path, mode, **options)

        _strip_protocol = classmethod(
            lambda cls, path: MemoryFileSystem._strip_protocol(path.replace("throttled://", ""))
        )

    fsspec.register_implementation("throttled", Throttled, clobber=True)
    monkeypatch.setattr(remote.time, "sleep", (pauses := []).append)
    ckpt.save(f"throttled://{tmp_path.name}", {"t": rand(3)})
    assert_same(contents(f"throttled://{tmp_path.name}"), {"t": rand(3)})
    assert len(pauses) == 2 and 0 < pauses[0] <= pauses[1]


def test_parts_fit_the_limits():
    for size in (1, 1 << 30, 80 << 30, (5 << 40) + 1):
        assert 5 << 20 <= part_bytes(size) <= 5 << 30 and size <= 10000 * part_bytes(size)


def test_a_missing_extra_is_named(run):
    # In a process of its own, since fsspec remembers a file system that it has once imported.
    program = "import sys, cli; sys.modules['gcsfs'] = None; cli.main(['inspect', 'gs://bucket/a'])"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1 and "torchrec-ckpt[gcs]" in done.stderr
    assert "Check the URL" in run("inspect", "nonsense://a", code=2).stderr


@pytest.mark.slow
def test_credentials_and_buckets(s3, s3_server, run, monkeypatch):
    source, secret = FIXTURES / "dcp-torch2.13", s3_server["AWS_SECRET_ACCESS_KEY"]
    assert "no bucket 'absent'" in run("sync", source, "s3://absent/a", code=1).stderr
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "Check the credentials" in run("inspect", s3, code=1).stderr
    key = ["--storage-option", f"key={s3_server['AWS_ACCESS_KEY_ID']}"]
    refused = run("inspect", s3, *key, "--storage-option", "secret=wrong-secret", code=1).output
    assert "Check the credentials" in refused and "wrong-secret" not in refused
    options = [*key, "--storage-option", f"s3.secret={secret}"]
    assert secret not in run("reshard", source, s3, "--world-size", 2, *options).output
    folder = locate(s3, {"key": s3_server["AWS_ACCESS_KEY_ID"], "secret": secret})
    assert not any(secret.encode() in (folder / name).read_bytes(1 << 20) for name in folder.walk())


@pytest.mark.slow
def test_stock_dcp_reads_what_we_put_in_a_bucket(s3):
    converters.reshard(FIXTURES / "dcp_torchrec-torch2.13", s3, ckpt.Topology(3))
    want = stock.load_file(FIXTURES / "dcp_torchrec-torch2.13" / "expected.safetensors")
    stock.dcp.load(got := {key: torch.zeros_like(value) for key, value in want.items()}, checkpoint_id=s3, no_dist=True)
    assert_same(got, want)
