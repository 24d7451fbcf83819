"""Several ranks share the uploads to the mirror."""

import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import ckpt
from ckpt.commit.destination import Destination
from ckpt.runs.sync import copy_unit
from ckpt.runs.sync.uploaders import Uploaders
from samples.local_ranks import RankError, run_ranks
from tests.hosts import data_files, flip_a_bit, manager_on
from tests.training.managing.test_mirror import numbers

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is")]
ROWS = 6000


def table_at(step):
    """From step to step a tenth of the rows change, all over the table."""
    table = torch.arange(ROWS * 16.0).reshape(ROWS, 16)
    table[::10] += step
    return table


def sharded(table):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {"t": DTensor.from_local(table.chunk(mesh.size())[dist.get_rank()].clone(), mesh, [Shard(0)])}


@contextmanager
def counting_uploads():
    """Yields the bytes of data that this rank has sent, by step."""
    sent = Counter()
    run = copy_unit.FileCopy.run

    def counted(unit, context, advance):
        receipt = run(unit, context, advance)
        sent[unit._target.folder.name] += unit.nbytes
        return receipt

    with mock.patch.object(copy_unit.FileCopy, "run", counted):
        yield sent


def job(root, mirror, steps, options):
    """Returns the step that it has resumed from, and its uploads. `{}` in a path stands for the rank."""
    root, mirror = (str(path).format(dist.get_rank()) for path in (root, mirror))
    state = sharded(torch.zeros(ROWS, 16))
    with counting_uploads() as sent, ckpt.CheckpointManager(root, mirror=mirror, **options) as manager:
        resumed = manager.load(state)
        if resumed:
            assert torch.equal(state["t"].full_tensor(), table_at(resumed))
        for step in steps:
            manager.async_save(step, sharded(table_at(step)))
    return resumed, sent


def assert_even(sent_by_host, steps):
    for name in (f"step-{step}" for step in steps):
        shares = [sent[name] for sent in sent_by_host]
        assert 0 < max(shares) < 1.1 * sum(shares) / len(shares), (name, shares)


def assert_stock_reads(step_folder, step):
    state = {"t": torch.zeros(ROWS, 16)}
    dcp.load(state, checkpoint_id=step_folder)
    assert torch.equal(state["t"], table_at(step))


def test_hosts_that_share_a_disk_share_the_upload(tmp_path):
    options = {"mirror_every": 2, "full_every": 2}
    results = run_ranks(3, job, tmp_path / "run", tmp_path / "mirror", [1, 2, 3], options, node_size=1)
    assert numbers(tmp_path / "mirror") == [1, 2, 3]
    assert_even([sent for _, sent in results], [1, 2, 3])
    assert_stock_reads(tmp_path / "mirror/step-3", 3)
    assert ckpt.verify(tmp_path / "mirror/step-2").ok
    assert not list((tmp_path / "mirror").rglob(".ckpt-*"))


def _with_environment(environment, work, *args):
    os.environ.update(environment)
    return work(*args)


def run_with_bucket(ranks, work, *args, node_size):
    """Gives the ranks this test's address and credentials, which the fork server may not have."""
    environment = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "FSSPEC_"))}
    return run_ranks(ranks, _with_environment, environment, work, *args, node_size=node_size)


@pytest.mark.long
def test_hosts_share_the_upload_to_a_bucket(tmp_path, s3):
    results = run_with_bucket(4, job, tmp_path / "run", s3, [1], {}, node_size=2)
    sent = [sent for _, sent in results]
    assert_even([sent[0] + sent[1], sent[2] + sent[3]], [1])
    ckpt.sync(f"{s3}/step-1", tmp_path / "back")
    assert_stock_reads(tmp_path / "back", 1)


@pytest.mark.long
def test_rank_0_fills_a_mirror_that_only_it_sees(tmp_path):
    run_ranks(2, job, tmp_path / "run", tmp_path / "mirror-{}", [1], {})
    assert_stock_reads(tmp_path / "mirror-0/step-1", 1)
    assert not (tmp_path / "mirror-1").exists()


def _job_that_leaves(root, mirror, options):
    manager = ckpt.CheckpointManager(str(root).format(dist.get_rank()), mirror=mirror, mirror_every=9, **options)
    with counting_uploads() as sent, suppress(SystemExit), manager:
        manager.async_save(1, sharded(table_at(1)))
        sys.exit(0)
    return sent


@pytest.mark.long
def test_ranks_that_exit_stay_for_the_last_upload(tmp_path):
    assert_even(run_ranks(2, _job_that_leaves, tmp_path / "run", tmp_path / "mirror", {}), [1])
    assert_stock_reads(tmp_path / "mirror/step-1", 1)


# The rank that is killed, and the call in whose place it dies.
PHASES = {
    "offer": (1, Uploaders, "_offer"),
    "in a file": (1, os, "fsync"),
    "before its answer": (1, Uploaders, "_outcome"),
    "rank 0 in a file": (0, copy_unit.FileCopy, "run"),
    "before the commit": (0, Destination, "commit"),
    "in the commit": (0, os, "unlink"),
}


def _killed_job(root, mirror, phase, options):
    rank, owner, name = PHASES[phase]
    call = getattr(owner, name)
    is_armed = []

    def dying(*args, **more):
        if is_armed and dist.get_rank() == rank:
            os.kill(os.getpid(), signal.SIGKILL)
        return call(*args, **more)

    setattr(owner, name, dying)
    root = str(root).format(dist.get_rank())
    with ckpt.CheckpointManager(root, mirror=mirror, mirror_every=9, mirror_keep=1, **options) as manager:
        manager.save(1, sharded(table_at(1)))
        manager.wait()
        manager.save(2, sharded(table_at(2)))
        is_armed.append(True)
        dist.barrier()


@pytest.mark.filterwarnings("ignore:Step 2 is passed over")
@pytest.mark.long_except("shared-in a file")
@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("disks", ["shared", "own"])
def test_a_kill_during_an_upload_loses_nothing(tmp_path, disks, phase):
    root, options = (tmp_path / "run", {}) if disks == "shared" else (tmp_path / "host-{}", {"copies": 2})
    mirror = tmp_path / "mirror"
    with pytest.raises(RankError, match=r"died|exit|barrier"):
        run_ranks(2, _killed_job, root, mirror, phase, options)
    state = {"t": torch.zeros(ROWS, 16)}
    in_mirror = ckpt.CheckpointManager(mirror).load(state)
    assert torch.equal(state["t"], table_at(in_mirror))

    assert run_ranks(2, job, root, mirror, [], {"mirror_every": 9, **options})[0][0] == 2
    assert_stock_reads(mirror / "step-2", 2)
    assert not list(Path(mirror, "step-2").glob(".ckpt-*"))


def roots_in(folder, names):
    return [folder / name / f"job-{name}" for name in names]


def _on_own_disks(roots, mirror, steps, options):
    """Returns the step that it has resumed from, where that came from, and this rank's uploads."""
    state = sharded(torch.zeros(ROWS, 16))
    with counting_uploads() as sent, manager_on(roots, mirror=mirror, **options) as manager:
        resumed = manager.load(state)
        if resumed:
            assert torch.equal(state["t"].full_tensor(), table_at(resumed))
        for step in steps:
            manager.async_save(step, sharded(table_at(step)))
    return resumed, manager.report and manager.report.bytes_from, sent


def on_own_disks(roots, mirror, steps, ranks_each=1, **options):
    results = run_ranks(len(roots) * ranks_each, _on_own_disks, roots, mirror, steps, options, node_size=ranks_each)
    sent = [sent for _, _, sent in results]
    by_host = [sum(sent[first : first + ranks_each], Counter()) for first in range(0, len(sent), ranks_each)]
    return results[0][0], results[0][1], by_host


@pytest.mark.parametrize(("names", "ranks_each"), [("abc", 1), pytest.param("ab", 2, marks=pytest.mark.long)])
def test_hosts_upload_from_their_own_disks_and_the_mirror_outlives_them(tmp_path, names, ranks_each):
    roots, mirror = roots_in(tmp_path, names), tmp_path / "mirror"
    options = {"mirror_every": 3, "full_every": 2, "max_to_keep": 1, "mirror_keep": 9}
    _, _, sent = on_own_disks(roots, mirror, [1, 2, 3, 4], ranks_each, **options)
    assert numbers(mirror) == [3, 4]
    assert_even(sent, [3, 4])
    assert_stock_reads(mirror / "step-3", 3)

    # Two hosts are lost, which is one too many.
    roots = [*roots[2:], *roots_in(tmp_path, "xy"[: 4 - len(names)])]
    resumed, bytes_from, sent = on_own_disks(roots, mirror, [5, 6], **options)
    assert resumed == 4 and bytes_from["mirror"]
    assert numbers(mirror) == [3, 4, 5, 6]
    assert_even(sent, [5, 6])
    assert not any(of_host["step-3"] or of_host["step-4"] for of_host in sent)
    assert ckpt.verify(mirror / "step-6").ok


@pytest.mark.long
def test_a_bucket_gives_the_hosts_only_the_files_that_they_have_all_lost(tmp_path, s3):
    roots = roots_in(tmp_path, "abc")
    results = run_with_bucket(3, _on_own_disks, roots, s3, [1], {}, node_size=1)
    assert_even([sent for _, _, sent in results], [1])
    resumed, bytes_from, _ = run_with_bucket(1, _on_own_disks, roots[1:2], s3, [], {}, node_size=1)[0]
    assert resumed == 1 and bytes_from["mirror"] == pytest.approx(bytes_from["disk"] / 2, rel=0.1)


@pytest.mark.long
def test_a_damaged_copy_is_uploaded_by_another_host(tmp_path):
    roots, mirror = roots_in(tmp_path, "abc"), tmp_path / "mirror"
    on_own_disks(roots, None, [1, 2])
    for file in data_files(roots[0], 1):
        flip_a_bit(file)
    _, _, sent = on_own_disks(roots, mirror, [])
    assert not sent[0]["step-1"]
    assert_stock_reads(mirror / "step-1", 1)


@pytest.mark.long
def test_hosts_that_exit_serve_their_disks_until_the_last_upload(tmp_path):
    sent = run_ranks(3, _job_that_leaves, tmp_path / "host-{}", tmp_path / "mirror", {"copies": 1}, node_size=1)
    assert_even(sent, [1])
    assert_stock_reads(tmp_path / "mirror/step-1", 1)


def _job_without_a_block(root, mirror):
    manager = ckpt.CheckpointManager(str(root).format(dist.get_rank()), copies=1, mirror=mirror, mirror_every=9)
    manager.async_save(1, sharded(table_at(1)))


@pytest.mark.long
def test_hosts_stay_for_the_last_upload_of_a_program_that_never_waits(tmp_path):
    script = f"""
import torch.distributed as dist
from tests.training.managing.test_uploading import _job_without_a_block
dist.init_process_group("gloo", "file://{tmp_path}/store", world_size=2, rank=int(input()))
_job_without_a_block("{tmp_path}/host-{{}}", "{tmp_path}/mirror")
dist.destroy_process_group()
"""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", script]
    ranks = [subprocess.Popen(command, stdin=subprocess.PIPE, text=True, env=environment) for _ in range(2)]
    try:
        for rank, process in enumerate(ranks):
            print(rank, file=process.stdin)
            process.stdin.close()
        assert [process.wait(200) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    assert_stock_reads(tmp_path / "mirror/step-1", 1)
