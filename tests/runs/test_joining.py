"""A host's parts of steps: what the commands say of them, and how `sync` on each host joins them."""

import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckpt
from ckpt.commit.destination import Destination
from ckpt.core.errors import DamagedError, ExistsError
from ckpt.engine.ranks.hosts import HOST_TOKEN
from ckpt.formats.dcp.packer import DcpPacker
from ckpt.runs.steps.health import record_failure
from ckpt.storage.local import LocalStore
from ckpt.storage.location import locate
from tests import hosts as on_hosts
from tests.rank_pool import POOL
from tests.runs.test_converging import held, rot

HOSTS = 3


def state_at(step, job=0):
    state = {f"t{index}": torch.full((300, 8), float(index)) for index in range(6)}
    for table in state.values():
        table[step] = 100 * job + step + 0.5
    return state


@pytest.fixture(autouse=True)
def _small_files(monkeypatch):
    """One rank then writes several files, as several ranks do."""
    monkeypatch.setattr(DcpPacker, "_is_full", lambda *_: True)


def train(root, numbers, job=0, resume=None, **options):
    with ckpt.CheckpointManager(root, **options) as manager:
        manager.load(state_at(0), step=resume)
        for step in numbers:
            manager.save(step, state_at(step, job), metrics={"auc": 1 / step})


def spread(run, folder, copies=2):
    """Returns the roots of hosts that have each data file of a run `copies` times among them."""
    roots = [folder / f"host{host}" for host in range(HOSTS)]
    for host, root in enumerate(roots):
        shutil.copytree(run, root)
        (root / HOST_TOKEN).write_text(str(host))
        for step in root.glob("step-*"):
            files = sorted(step.glob("*.distcp"))
            assert len(files) >= HOSTS
            for index, file in enumerate(files):
                if (host - index) % HOSTS >= copies:
                    file.unlink()
    return roots


def dead_job(folder, numbers=(1, 2, 3), copies=2, **options):
    train(folder / "run", numbers, **options)
    return spread(folder / "run", folder, copies)


def contents(root):
    root = locate(root)
    return {name: (root / name).read_bytes(1 << 30) for name in root.walk() if name != HOST_TOKEN}


def assert_holds(step, number, job=0):
    state = {key: torch.zeros_like(value) for key, value in state_at(0).items()}
    ckpt.load(step, state)
    torch.testing.assert_close(state, state_at(number, job), rtol=0, atol=0)


def test_ls_shows_parts(tmp_path, run):
    host = dead_job(tmp_path, full_every=3)[0]
    steps = ckpt.ls(host).steps
    assert [(step.status, step.complete) for step in steps] == [("part", False)] * 3
    assert [step.step_bytes for step in steps] == [step.bytes for step in ckpt.ls(tmp_path / "run").steps]
    assert steps[1].metrics == {"auc": 0.5}
    output = run("ls", host).output
    assert "this host's part of" in output and "a delta of step-1" in output and "ckpt sync" in output
    assert "damaged" not in output and "incomplete" not in output


def test_readers_name_the_fix_and_nothing_is_lost(tmp_path, run):
    host = dead_job(tmp_path, full_every=2)[0]
    shutil.copytree(tmp_path / "run/step-2", host / "step-2", dirs_exist_ok=True)  # only its parent is a part
    before = contents(host)
    out = tmp_path / "out"
    for step in (host / "step-1", host / "step-2"):
        for command in (["verify"], ["stats"], ["diff", step], ["convert", out], ["reshard", out, "--world-size", 2]):
            assert "one host's part" in run(command[0], step, *command[1:], code=1).output
        inspected = run("inspect", step).output
        assert "one host's part" in inspected and "damaged" not in inspected
        with pytest.raises(ckpt.CheckpointError, match=r"one host's part.*ckpt sync"):
            ckpt.load(step, state_at(0))
        with pytest.raises(ckpt.CheckpointError, match="one host's part"):
            ckpt.open(step)
        with pytest.raises(ExistsError, match="one host's part"):
            ckpt.save(step, state_at(0))
    with pytest.raises(ckpt.CheckpointError, match="copies"), ckpt.CheckpointManager(host) as manager:
        manager.load(state_at(0))
    assert not ckpt.prune(host, keep=1).removed
    assert contents(host) == before


def test_rollback_on_one_host_reaches_the_joined_run(tmp_path):
    hosts = dead_job(tmp_path)
    ckpt.rollback(hosts[0], to=2)
    for host in hosts:
        ckpt.sync(host, tmp_path / "out")
    assert held(tmp_path / "out") == ["step-1", "step-2"]


@pytest.mark.long_except("2")
@pytest.mark.parametrize("copies", [1, 2, 3])
def test_hosts_join_a_run_in_any_order(tmp_path, copies):
    hosts = dead_job(tmp_path, copies=copies, full_every=3)
    whole = contents(tmp_path / "run")
    for index, order in enumerate([hosts, hosts[::-1], [hosts[1], hosts[0], hosts[2]]]):
        out = tmp_path / f"out{index}"
        sent = 0
        for count, host in enumerate(order, start=1):
            planned = ckpt.sync(host, out, dry_run=True)
            result = ckpt.sync(host, out)
            assert (planned.bytes, planned.waiting) == (result.bytes, result.waiting)
            sent += result.bytes
            is_whole = count + copies > HOSTS
            assert [step.complete for step in ckpt.ls(out).steps] == [is_whole] * 3
            assert all("on each host" in step.problem for step in ckpt.ls(out).steps if not step.complete)
            assert len(result.waiting) == (0 if is_whole else 3)
            assert ckpt.sync(host, out).files == 0
        assert contents(out) == whole
        assert sent == sum(len(data) for name, data in whole.items() if name.endswith(".distcp"))
    state = state_at(0)
    dcp.load(state, checkpoint_id=out / "step-1", no_dist=True)
    torch.testing.assert_close(state, state_at(1), rtol=0, atol=0)


def test_hosts_join_a_run_at_the_same_time(tmp_path, root):
    hosts = dead_job(tmp_path, full_every=3)
    with ThreadPoolExecutor(HOSTS) as pool:
        list(pool.map(lambda host: ckpt.sync(host, root), hosts))
    assert contents(root) == contents(tmp_path / "run")
    assert_holds(f"{root}/step-3", 3)


def test_a_killed_sync_commits_nothing_partial_and_can_be_repeated(tmp_path, monkeypatch):
    hosts = dead_job(tmp_path, numbers=(1, 2), full_every=2)

    class Killed(BaseException):
        pass

    def dying(original):
        def call(*args, **kwargs):
            if next(changes) >= last:
                raise Killed
            return original(*args, **kwargs)

        return call

    for last in itertools.count():
        out = tmp_path / f"out{last}"
        ckpt.sync(hosts[0], out)
        changes = itertools.count()
        with monkeypatch.context() as patch:
            for verb in ("create", "move", "remove"):
                patch.setattr(LocalStore, verb, dying(getattr(LocalStore, verb)))
            try:
                ckpt.sync(hosts[1], out, workers=1)
                break
            except Killed:
                pass
        assert all(ckpt.verify(marker.parent).ok for marker in out.glob("*/.metadata"))
        ckpt.sync(hosts[2], out)
        assert contents(out) == contents(tmp_path / "run")
    assert last > 8


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + b"damaged!!"])
def test_a_damaged_file_is_never_sent_and_another_copy_takes_its_place(tmp_path, root, damage):
    hosts = dead_job(tmp_path, numbers=(1,))
    file = min((hosts[0] / "step-1").glob("*.distcp"))
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(DamagedError, match=f"{file.name}.*other hosts"):
        ckpt.sync(hosts[0], root)
    assert (locate(root) / "step-1" / file.name).info() is None
    assert ckpt.sync(hosts[2], root).waiting
    ckpt.sync(hosts[1], root)
    assert contents(root) == contents(tmp_path / "run")
    assert ckpt.sync(hosts[0], root).unchanged


def test_hosts_finish_an_upload_that_was_killed(tmp_path, monkeypatch):
    hosts = dead_job(tmp_path, numbers=(1,))
    out = tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="killed"):
        patch.setattr(Destination, "commit", mock.Mock(side_effect=KeyboardInterrupt("killed")))
        ckpt.sync(tmp_path / "run", out)
    assert list(out.glob("step-1/.ckpt-*"))
    assert ckpt.sync(hosts[0], out).bytes == 0
    assert contents(out) == contents(tmp_path / "run")


def test_hosts_mend_the_joined_step(tmp_path):
    hosts = dead_job(tmp_path, numbers=(1,))
    step = tmp_path / "out/step-1"
    shutil.copytree(tmp_path / "run", step.parent)
    for damage in ("rot", "data", "metadata"):
        if damage == "rot":
            rot(step)
            record_failure(locate(step), "It has rotted.", {})
        else:
            (step / ".metadata" if damage == "metadata" else min(step.glob("*.distcp"))).write_bytes(b"x")
        for host in hosts:
            ckpt.sync(host, step.parent)
        assert ckpt.ls(step.parent).steps[0].complete
        assert_holds(step, 1)


def test_saves_under_one_name_never_mix_and_the_current_one_wins(tmp_path):
    train(tmp_path / "run", (1, 2, 3), full_every=3)
    stale = spread(tmp_path / "run", tmp_path / "stale")
    train(tmp_path / "run", (2,), job=1, resume=1, full_every=3)
    for abandoned in (tmp_path / "run").glob("step-2.*"):
        shutil.rmtree(abandoned)
    current = spread(tmp_path / "run", tmp_path / "current")
    for index, order in enumerate(sorted(set(itertools.permutations("sscc")))):
        out = tmp_path / f"out{index}"
        hosts = {"s": iter(stale), "c": iter(current)}
        for kind in order:
            ckpt.sync(next(hosts[kind]), out)
        assert contents(out / "step-2") == contents(tmp_path / "run/step-2")
        assert [step.step for step in ckpt.ls(out).steps if step.complete and not step.abandoned] == [1, 2]
        if order[:2] == ("s", "s"):
            assert_holds(out / "step-3", 3)  # through its abandoned parent


def test_another_run_at_the_destination_stays_without_overwrite(tmp_path):
    hosts = dead_job(tmp_path, numbers=(1,))
    out = tmp_path / "out"
    train(out, (1,), job=1)
    before = contents(out)
    with pytest.raises(ExistsError, match="--overwrite"):
        ckpt.sync(hosts[0], out)
    assert contents(out) == before
    ckpt.sync(hosts[0], out, overwrite=True)
    assert_holds(out / "step-1", 1, job=1)
    ckpt.sync(hosts[1], out, overwrite=True)
    assert contents(out) == contents(tmp_path / "run")


def test_only_whole_steps_count_towards_keep(tmp_path):
    hosts = dead_job(tmp_path, numbers=(1, 2, 3, 4))
    lost = min((tmp_path / "run/step-4").glob("*.distcp")).name
    for host in hosts:
        (host / "step-4" / lost).unlink(missing_ok=True)
    out = tmp_path / "out"
    for host in hosts:
        result = ckpt.sync(host, out, keep=1, keep_best="max:auc")
    assert result.waiting == [str(out / "step-4")]
    assert [step.step for step in ckpt.ls(out).steps if step.complete] == [1, 3]


def test_one_step_is_joined_with_its_ancestors_and_side_files(tmp_path):
    hosts = dead_job(tmp_path, full_every=3)
    (hosts[1] / "step-2/notes.txt").write_text("kept")
    for host in hosts[:2]:
        ckpt.sync(host / "step-2", tmp_path / "out/step-2")
    assert held(tmp_path / "out") == ["step-1", "step-2"]
    assert (tmp_path / "out/step-2/notes.txt").read_text() == "kept"
    assert_holds(tmp_path / "out/step-2", 2)


def test_a_delta_is_committed_by_a_host_that_has_only_its_parent(tmp_path):
    hosts = dead_job(tmp_path, numbers=(1, 2), full_every=2)
    shutil.copytree(tmp_path / "run/step-2", hosts[0] / "step-2", dirs_exist_ok=True)
    shutil.rmtree(hosts[1] / "step-2")
    assert len(ckpt.sync(hosts[0], tmp_path / "out").waiting) == 2
    assert len(ckpt.sync(hosts[1], tmp_path / "out").copied) == 2
    assert contents(tmp_path / "out") == contents(tmp_path / "run")


def _save_on_hosts(roots, steps, start=None):
    with on_hosts.manager_on(roots, full_every=3) as manager:
        manager.load(on_hosts.state_at(0), step=start)
        for step in steps:
            manager.async_save(step, on_hosts.state_at(step))


@pytest.mark.slow
@pytest.mark.long
def test_a_real_job_is_joined_without_one_host_and_beside_another_run(tmp_path):
    roots = [tmp_path / name for name in "abc"]
    POOL.run(3, _save_on_hosts, roots, [1], node_size=1)
    # A host that has served another job, which went back once, takes the place of the first.
    shutil.rmtree(roots[0])
    train(roots[0], (1, 2, 9))
    train(roots[0], (2,), resume=1)
    POOL.run(3, _save_on_hosts, roots, [2, 3], node_size=1)
    listing = ckpt.ls(roots[0])
    assert [(step.step, step.status, step.abandoned) for step in listing.steps] == [
        (n, "part", False) for n in (1, 2, 3)
    ]
    assert {"step-1", "step-9"} <= {note.key for note in listing.notes if "another run" in note.message}
    before = contents(roots[0])
    ckpt.prune(roots[0], keep=1, abandoned=True)
    assert contents(roots[0]) == before
    for index, survivors in enumerate(itertools.permutations(roots, 2)):
        out = tmp_path / f"out{index}"
        for root in survivors:
            ckpt.sync(root, out, keep=1)
        assert held(out) == ["step-1", "step-2", "step-3"]
        assert (ckpt.open(out / "step-3")["table"][:] == on_hosts.table_at(3).numpy()).all()
