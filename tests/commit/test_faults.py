"""After any failure the destination holds the old checkpoint or the new one, whole, and another run finishes."""

import functools
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ckpt
import cli
import converters
from ckpt.checkpoint.status import Committed, probe
from ckpt.engine import resources
from ckpt.storage.location import locate
from samples.local_ranks import run_ranks
from samples.local_stores import free_ports
from tests import stock
from tests.commit.faults import each_fault
from tests.stock import WEIGHT, bits, cut, rand, write_dcp
from tests.storage.test_storage import contents, open_uploads

OLD, NEW = rand(12, 8), rand(12, 8, seed=1)


def table_at(path):
    return bits(contents(path)[WEIGHT]) if isinstance(probe(locate(path), {}), Committed) else None


JOBS = {  # name -> the destination's name, whether it holds a checkpoint at the start, the job
    "save": ("a", False, lambda _, dst, again: ckpt.save(dst, stock.one_table(NEW), overwrite=again)),
    "overwriting save": ("a", True, lambda _, dst, again: ckpt.save(dst, stock.one_table(NEW), overwrite=True)),
    "reshard": ("a", False, lambda src, dst, again: converters.reshard(src, dst, ckpt.Topology(2), resume=again)),
    "overwrite": (
        "a",
        True,
        lambda src, dst, again: converters.reshard(src, dst, ckpt.Topology(2), overwrite=True, resume=again),
    ),
    "one file": ("a.pt", True, lambda src, dst, again: converters.convert(src, dst, overwrite=True, resume=again)),
    "shards": ("a", False, lambda src, dst, again: converters.convert(src, dst, max_shard_size=9, resume=again)),
    "sync": ("a", False, lambda src, dst, again: ckpt.sync(src, dst, resume=again)),
    "overwriting sync": ("a", True, lambda src, dst, again: ckpt.sync(src, dst, overwrite=True, resume=again)),
}


@pytest.mark.slow
@pytest.mark.long_except("save-*", "overwrite-local", "one file-local", "sync-memory")
@pytest.mark.parametrize(
    ("name", "root"),
    [*itertools.product(JOBS, ["local", "memory"]), ("overwrite", "s3"), ("sync", "s3")],
    indirect=["root"],
)
def test_each_operation_fails_in_turn(name, root, tmp_path, monkeypatch):
    source, (target, has_old, job) = write_dcp(tmp_path / "in", stock.one_table(cut(NEW, 0, [6, 6]))), JOBS[name]
    old = write_dcp(tmp_path / "old", stock.one_table(OLD))

    def prepare(folder):
        if has_old:
            converters.convert(old, f"{folder}/{target}")

    for folder in each_fault(root, monkeypatch, prepare, lambda folder: job(source, f"{folder}/{target}", False)):
        path = f"{folder}/{target}"
        assert table_at(path) in (bits(NEW), bits(OLD) if has_old else None)
        job(source, path, True)
        assert table_at(path) == bits(NEW)
        assert not [name for name in locate(folder).walk() if "/.ckpt-" in name]


@pytest.mark.slow
@pytest.mark.long_except("local", "memory")
def test_each_operation_of_a_prune_fails_in_turn(root, monkeypatch):
    def prepare(folder):
        for step, table in ((1, OLD), (2, NEW)):
            ckpt.save(f"{folder}/step-{step}", stock.one_table(table))

    for folder in each_fault(root, monkeypatch, prepare, lambda folder: ckpt.prune(folder, keep=1)):
        assert table_at(f"{folder}/step-2") == bits(NEW) and table_at(f"{folder}/step-1") in (bits(OLD), None)
        ckpt.prune(folder, keep=1)
        assert {name.partition("/")[0] for name in locate(folder).walk()} == {"step-2"}


@pytest.fixture
def interrupted(tmp_path, monkeypatch):
    """Runs a job of many units, and stops it halfway."""
    monkeypatch.setattr(resources, "MiB", 1 << 10)
    source = write_dcp(tmp_path / "in", stock.one_table(cut(rand(8000, 32), 0, [4000, 4000])))

    def stop(done, total):
        if done > total // 2:
            raise KeyboardInterrupt("by the test")

    def start(target, **options):
        with pytest.raises(KeyboardInterrupt, match="by the test"):
            converters.convert(source, target, progress=stop, workers=1, **options)
        return source

    return start


@pytest.mark.parametrize("name", ["out", "out.pt"])
def test_resume_does_only_what_is_left(interrupted, tmp_path, name):
    source, totals = interrupted(tmp_path / name), []
    converters.convert(source, tmp_path / name, resume=True, workers=3, progress=lambda _, total: totals.append(total))
    assert 0 < totals[0] <= 0.75 * 8000 * 32 * 4 and table_at(tmp_path / name) == bits(rand(8000, 32))


def test_resume_refuses_another_job(interrupted, tmp_path):
    source = interrupted(tmp_path / "out")
    with pytest.raises(ckpt.CheckpointError, match="options have changed"):
        converters.convert(source, tmp_path / "out", resume=True, dtype="float16")
    os.utime(source / "__0_0.distcp", (1, 1))
    with pytest.raises(ckpt.CheckpointError, match="source has changed"):
        converters.convert(source, tmp_path / "out", resume=True)


def test_resume_checks_the_crcs_that_finished_units_began(interrupted, tmp_path):
    stock.flip(tmp_path / "in" / "__0_0.distcp", bits(rand(8000, 32)[0])[2])
    with pytest.raises(ckpt.CheckpointError, match="corrupt"):
        converters.convert(interrupted(tmp_path / "out"), tmp_path / "out", resume=True)


@pytest.mark.parametrize("job", [converters.convert, ckpt.sync])
def test_of_two_jobs_one_commits(job, root, tmp_path):
    tables, both_run = (OLD, NEW), threading.Barrier(2)

    def write(number):
        source = write_dcp(tmp_path / str(number), stock.one_table(cut(tables[number], 0, [4, 4, 4])))
        meet = functools.cache(lambda: both_run.wait(30))
        try:
            return bool(job(source, root, progress=lambda *_: meet()))
        except ckpt.CheckpointError as error:
            assert "Another job" in str(error)

    won = list(ThreadPoolExecutor(2).map(write, range(2)))
    assert won.count(True) == 1 and table_at(root) == bits(tables[won.index(True)])


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    table = rand(300_000, 128)
    source = tmp_path_factory.mktemp("large") / "in"
    return write_dcp(source, stock.one_table(cut(table, 0, [75_000] * 4))), bits(table)


def wait_for(condition, process):
    while not condition() and process.poll() is None:
        time.sleep(0.005)


@pytest.mark.slow
@pytest.mark.long_except("local-sync")
@pytest.mark.parametrize("command", ["reshard", "sync"])
@pytest.mark.parametrize("store", ["local", "s3"])
def test_kill_at_random_moments(command, store, large, tmp_path, request):
    (source, want), rng = large, random.Random(command + store)
    target = request.getfixturevalue("s3") if store == "s3" else str(tmp_path / "out")
    flags = ["--world-size", "2", "--sharding", "column_wise:2"] * (command == "reshard")
    line = [sys.executable, "-m", "ckpt", command, source, target, *flags, "--resume", "--workers", "2"]
    for _ in range(3):
        before = locate(target).walk()
        with subprocess.Popen(line) as process:
            wait_for(lambda: locate(target).walk() != before, process)  # noqa: B023
            time.sleep(rng.uniform(0, 0.6 if store == "s3" else 0.1))
            process.kill()
        assert table_at(target) in (None, want)
    subprocess.run(line, check=True)
    assert table_at(target) == want and not [name for name in locate(target).walk() if name.startswith(".ckpt-")]
    assert store == "local" or not open_uploads(locate(target))


def agents(*command):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3", "--monitor-interval=0.2"]
    launch += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_ports(1)[0]}", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    line = [*launch, "-m", "ckpt", *map(str, command), "--engine", "torchrun"]
    return [
        subprocess.Popen(line, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for _ in "ab"
    ]


def finish(launched):
    try:
        output = "".join(agent.communicate(timeout=240)[0] for agent in launched)
    finally:
        for agent in launched:
            agent.terminate()
    assert [agent.returncode for agent in launched] == [0, 0], output
    return output


@pytest.mark.slow
@pytest.mark.long
def test_torchrun_survives_a_killed_worker(large, tmp_path, run):
    plan = ["--world-size", 2, "--sharding", "column_wise:2"]
    launched = agents("reshard", large[0], tmp_path / "spread", *plan, "--workers", 1)
    wait_for(lambda: any((tmp_path / "spread").glob(".ckpt-*-unit-*")), launched[0])
    with open(f"/proc/{launched[1].pid}/task/{launched[1].pid}/children") as children:
        os.kill(int(children.read().split()[0]), signal.SIGKILL)
    output = finish(launched)
    assert "Resuming" in output and output.count("wrote ") == 1
    run("reshard", large[0], tmp_path / "threads", *plan)
    assert stock.chunks_of(tmp_path / "spread", WEIGHT) == stock.chunks_of(tmp_path / "threads", WEIGHT)
    assert bits(stock.read_dcp(tmp_path / "spread")[WEIGHT]) == table_at(tmp_path / "threads") == large[1]


def spread_jobs(source, folder):
    reports = [
        converters.convert(source, folder / "shards", max_shard_size=100, engine="torchrun"),
        ckpt.sync(source, folder / "copy", engine="torchrun"),
    ]
    with pytest.raises(ckpt.CheckpointError, match="cannot write one file"):
        converters.convert(source, folder / "a.pt", engine="torchrun")
    with pytest.raises(SystemExit, match="0"):
        cli.main(["verify", str(folder / "copy"), "--engine", "torchrun"])
    return reports[1].files


@pytest.mark.slow
def test_the_other_jobs_on_several_workers(tmp_path, run):
    from samples.local_ranks import run_ranks

    source, want = stock.fixture_copy(stock.FIXTURES / "dcp_torchrec-torch2.13", tmp_path / "in")
    assert run_ranks(2, spread_jobs, source, tmp_path) == [3, 3]
    for name in ("shards", "copy"):
        stock.assert_same(contents(tmp_path / name), want)
    assert "needs its launcher" in run("verify", source, "--engine", "torchrun", code=2).stderr


@pytest.mark.slow
@pytest.mark.long
def test_the_slurm_sample(tmp_path, run):
    """Slurm's two commands are stood in for; torchrun is real."""
    for name, body in (("srun", 'exec "$1" --local-addr 127.0.0.1 "${@:2}"'), ("scontrol", "echo 127.0.0.1")):
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "a", "SLURM_NNODES": "1", "SLURM_JOB_ID": "7", "WORKERS_PER_NODE": "1"}
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = {**os.environ, **slurm, "PATH": path, "RDZV_PORT": str(free_ports(1)[0]), "GLOO_SOCKET_IFNAME": "lo"}
    source = stock.FIXTURES / "dcp_torchrec-torch2.13"
    subprocess.run(
        ["bash", "samples/reshard.sbatch", source, tmp_path / "out", "--world-size", "3"], env=environment, check=True
    )
    run("diff", source, tmp_path / "out")


def threads_around_exit():
    import atexit

    from ckpt.engine.ranks.gloo_team import GlooTeam

    def count():
        return sum("gloo" in comm.read_text() for comm in Path("/proc/self/task").glob("*/comm"))

    before = count()
    (team := GlooTeam()).run_on_rank0(lambda: None)
    during = count()
    team.run_on_rank0(lambda: None)
    atexit._run_exitfuncs()
    return before, during, count()


@pytest.mark.slow
def test_a_team_leaves_no_thread_to_abort_the_exit():
    for before, during, after in run_ranks(2, threads_around_exit):
        assert before == after < during
