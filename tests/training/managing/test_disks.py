"""A manager whose hosts each have the root for themselves."""

import os
import shutil
import signal
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt.core.errors import DamagedError, DeniedError, StorageError, UsageError
from ckpt.engine.ranks.gloo_channel import GlooChannel
from ckpt.runs.hosts.disk import ReadRange
from ckpt.storage.local import LocalStore
from tests import jobs
from tests.hosts import (
    TABLE_BYTES,
    copy_counts,
    data_files,
    flip_a_bit,
    holds,
    manager_on,
    own_root,
    state_at,
)
from tests.rank_pool import POOL

FRAMES = 1.1  # a load reads the headers too


def roots_in(folder, names="abc"):
    return [folder / name / f"job-{name}" for name in names]


def run(work, roots, *args, ranks=None):
    return POOL.run(ranks or len(roots), work, roots, *args, node_size=1)


def names_in(root):
    return sorted(path.name for path in root.iterdir() if not path.name.startswith(".ckpt-h"))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _save(roots, steps, options, offset=0, start=None):
    """Resumes, and saves the steps with the values of `step + offset`."""
    with manager_on(roots, **options) as manager:
        manager.load(state_at(0), step=start)
        for step in steps:
            save = manager.async_save if step % 2 else manager.save
            save(step, state_at(step + offset), metrics={"loss": abs(step - 2)})
    return manager.steps()


def save(roots, steps, offset=0, start=None, **options):
    listed = run(_save, roots, steps, options, offset, start)
    assert listed == [listed[0]] * len(roots)
    return listed[0]


def _load(roots, options, offset, dim, step):
    state = state_at(-1, dim)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ckpt.CheckpointWarning)
        with manager_on(roots, **options) as manager:
            try:
                step = manager.load(state, step=step)
            except ckpt.CheckpointError as error:
                return error, None, None
    assert holds(state, step + offset, dim)
    return step, manager.report.bytes_from, " ".join(str(warning.message) for warning in caught)


def load(roots, offset=0, dim=0, ranks=None, step=None, **options):
    """Checks the values, and returns the step, where its bytes came from, and the warnings. Or it raises."""
    results = run(_load, roots, options, offset, dim, step, ranks=ranks)
    if isinstance(results[0][0], Exception):
        assert {type(error) for error, _, _ in results} == {type(results[0][0])}
        raise results[0][0]
    assert all(result[:2] == results[0][:2] for result in results)
    return results[0]


def test_a_restart_reads_its_own_disks_and_a_new_host_only_its_share_from_peers(tmp_path):
    roots = roots_in(tmp_path)
    assert save(roots, [1, 2, 3], max_to_keep=2) == [2, 3]
    assert [names_in(root) for root in roots] == [["step-2", "step-3"]] * 3
    assert copy_counts(roots, "step-3") == {2}

    step, bytes_from, said = load(roots)
    assert (step, bytes_from["peer"], bytes_from["mirror"], said) == (3, 0, 0, "")
    assert TABLE_BYTES <= bytes_from["disk"] <= FRAMES * TABLE_BYTES

    for lost in roots[:2]:  # the second loss needs the copies that the first has made again
        shutil.rmtree(lost)
        step, bytes_from, said = load(roots)
        assert (step, bytes_from["mirror"], said) == (3, 0, "")
        assert TABLE_BYTES / 3 <= bytes_from["peer"] <= FRAMES * TABLE_BYTES / 3
        assert copy_counts(roots, "step-3") == copy_counts(roots, "step-2") == {2}
    assert load(roots)[1]["peer"] == 0


@pytest.mark.parametrize(
    ("copies", "after", "ranks", "dim"),
    [
        (2, "ca", 4, 1),
        pytest.param(2, "dcxb", 4, 0, marks=pytest.mark.long),
        pytest.param(3, "b", 2, 1, marks=pytest.mark.long),
        pytest.param(5, "c", 1, 0, marks=pytest.mark.long),
    ],
)
def test_a_chain_of_deltas_loads_on_other_hosts_under_another_plan(tmp_path, copies, after, ranks, dim):
    save(roots_in(tmp_path), [1, 2, 3], copies=copies, full_every=3)
    assert copy_counts(roots_in(tmp_path), "step-2") == {min(copies, 3)}
    roots = roots_in(tmp_path, after)
    assert load(roots, dim=dim, ranks=ranks, copies=copies)[0] == 3
    assert copy_counts(roots, "step-1") == copy_counts(roots, "step-3") == {min(copies, len(roots))}
    assert save(roots, [4], copies=copies, full_every=4, max_to_keep=1) == [1, 2, 3, 4]
    assert load(roots)[0] == 4


def _count_sent(roots, step, options):
    sent = Counter()
    ask = GlooChannel.ask

    def counting(self, rank, request, **options):
        answer = ask(self, rank, request, **options)
        if isinstance(request, ReadRange):
            sent[request.path.endswith(".distcp")] += len(answer)
            sent["largest"] = max(sent["largest"], len(answer))
        return answer

    with mock.patch.object(GlooChannel, "ask", counting), manager_on(roots, memory="1MiB", **options) as manager:
        manager.load(state_at(0))
        manager.save(step, state_at(step))
    return sent


@pytest.mark.parametrize("copies", [1, 3])
def test_a_save_sends_each_byte_once_for_each_further_copy(tmp_path, copies):
    roots = roots_in(tmp_path)
    sent = run(_count_sent, roots, 1, {"copies": copies})
    stored = {file.name: file.stat().st_size for root in roots for file in data_files(root)}
    assert sum(one[True] for one in sent) == (copies - 1) * sum(stored.values())
    assert max(one["largest"] for one in sent) <= 64 << 10
    assert copy_counts(roots, "step-1") == {copies}


def test_pruning_has_each_host_check_its_own_copies(tmp_path):
    roots = roots_in(tmp_path)
    save(roots, [1, 2, 3], full_every=2)
    flip_a_bit(data_files(roots[1], 3)[0])  # a second copy, which no load reads
    sent = run(_count_sent, roots, 4, {"full_every": 2, "max_to_keep": 1})
    stored = {file.name: file.stat().st_size for root in roots for file in data_files(root, 4)}
    assert sum(one[True] for one in sent) == sum(stored.values()) + data_files(roots[1], 3)[0].stat().st_size
    assert (names_in(roots[0]), copy_counts(roots, "step-3")) == (["step-3", "step-4"], {2})


def cut_short(file):
    os.truncate(file, 100)


@pytest.mark.parametrize("damage", [flip_a_bit, pytest.param(cut_short, marks=pytest.mark.long)])
def test_damaged_copies_are_read_around_and_replaced(tmp_path, damage):
    roots = roots_in(tmp_path)
    save(roots, [1, 2], full_every=2)
    damage(next(file for file in data_files(roots[1], 1) if file.name.startswith("__1_")))
    damage(roots[0] / "step-2" / ".metadata")
    step, bytes_from, _ = load(roots)
    assert step == 2 and 0 < bytes_from["peer"] <= FRAMES * TABLE_BYTES / 3
    assert damage is cut_short or bytes_from["disk"] > TABLE_BYTES  # the attempt that has found the bit counts too
    assert copy_counts(roots, "step-1") == copy_counts(roots, "step-2") == {2}
    assert not list(tmp_path.rglob(".ckpt-failed"))


def _damage_after_the_load(roots):
    with manager_on(roots, full_every=2) as manager:
        manager.load(state_at(0))
        if dist.get_rank() == 1:
            flip_a_bit(next(file for file in data_files(roots[1]) if file.name.startswith("__1_")))
        manager.async_save(2, state_at(2))


def test_a_delta_is_saved_although_a_copy_of_its_parent_is_damaged(tmp_path):
    roots = roots_in(tmp_path, "ab")
    save(roots, [1])
    run(_damage_after_the_load, roots)
    assert sum(file.stat().st_size for file in data_files(roots[0], 2)) < TABLE_BYTES / 2
    assert (copy_counts(roots, "step-1"), load(roots)[0]) == ({2}, 2)


def _give_own_number(roots):
    with pytest.raises(UsageError, match="copies=1 and copies=2"):
        ckpt.CheckpointManager(own_root(roots), copies=1 + dist.get_rank())


def test_ranks_must_agree_on_the_number_of_copies(tmp_path):
    run(_give_own_number, roots_in(tmp_path, "ab"))


def remove(file):
    file.unlink()


@pytest.mark.parametrize("harm", [remove, pytest.param(flip_a_bit, marks=pytest.mark.long)])
def test_if_too_much_is_lost_the_mirror_or_an_older_step_is_taken(tmp_path, harm):
    roots = roots_in(tmp_path)
    mirror = tmp_path / "mirror"
    save(roots, [1, 2], mirror=mirror)
    assert ckpt.verify(mirror / "step-2").problems == []

    def lose(step):
        for file in tmp_path.glob(f"*/job-*/step-{step}/__2_*"):
            harm(file)

    lose(2)
    step, bytes_from, _ = load(roots, mirror=mirror)
    assert (step, bytes_from["peer"]) == (2, 0)
    assert TABLE_BYTES / 3 <= bytes_from["mirror"] <= FRAMES * TABLE_BYTES / 3
    assert copy_counts(roots, "step-2") == {2}

    lose(2)
    step, _, said = load(roots)
    assert step == 1 and "Step 2 is passed over" in said
    lose(1)
    with pytest.raises(DamagedError, match=r"No step of the run.* start the job with that one too"):
        load(roots)
    step, bytes_from, _ = load(roots_in(tmp_path, "xy"), mirror=mirror)
    assert (step, bytes_from["disk"], bytes_from["peer"]) == (2, 0, 0) and bytes_from["mirror"] >= TABLE_BYTES


def _resume_without_mirror(roots, mirror):
    """Returns the step, or the error."""

    def absent(call):
        def fail_for_mirror(store, path):
            if path.startswith(str(mirror)):
                raise StorageError("The mirror is down.")
            return call(store, path)

        return fail_for_mirror

    state = state_at(-1)
    with manager_on(roots, mirror=mirror) as manager, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ckpt.CheckpointWarning)
        with mock.patch.multiple(LocalStore, list=absent(LocalStore.list), info=absent(LocalStore.info)):
            try:
                step = manager.load(state)
            except StorageError as error:
                return str(error)
            manager.save(step + 1, state_at(step + 1))
        manager.save(step + 2, state_at(step + 2))
    assert holds(state, step) and "goes on without the mirror" in " ".join(str(one.message) for one in caught)
    return step


def test_an_absent_mirror_holds_up_a_restart_only_if_the_hosts_lack_their_newest_step(tmp_path):
    roots = roots_in(tmp_path)
    mirror = tmp_path / "mirror"
    save(roots, [1], mirror=mirror)
    shutil.rmtree(roots[0])
    (roots[1] / "step-2").mkdir()  # a killed save
    assert run(_resume_without_mirror, roots, mirror) == [1] * 3
    assert ckpt.ls(mirror).steps[-1].step == 3

    for file in tmp_path.glob("*/job-*/step-3/__2_*"):
        file.unlink()
    for hosts in (roots, roots_in(tmp_path, "xy")):
        assert set(run(_resume_without_mirror, hosts, mirror)) == {"The mirror is down."}
    assert load(roots, mirror=mirror)[0] == 3


def test_a_host_that_comes_back_brings_no_old_save_to_life(tmp_path):
    a, b, c = roots_in(tmp_path)
    save([a, b, c], [1, 2, 3, 4, 5])
    assert save([a, b], [4], offset=100, start=3, max_to_keep=1, keep_best="min:loss") == [2, 4]
    assert load([c, a, b], offset=100)[0] == 4
    assert copy_counts([a, b, c], "step-4") == {2}

    assert save([c, a, b], [6], max_to_keep=1, keep_best="min:loss") == [2, 6]
    (abandoned,) = [path.name for path in a.glob("step-4.abandoned-*")]
    assert [names_in(root) for root in (a, b, c)] == [["step-2", abandoned, "step-5", "step-6"]] * 3
    assert load([a, b, c], step=4)[0] == 4


def test_another_jobs_steps_are_left_alone(tmp_path):
    roots = roots_in(tmp_path)
    save(roots, [1])
    save([tmp_path / "other"], [1, 2, 9], offset=100)
    shutil.rmtree(roots[0])
    shutil.move(tmp_path / "other", roots[0])
    theirs = contents(roots[0])

    with pytest.raises(UsageError, match="different runs"):
        load(roots[:2])
    assert load(roots)[0] == 1
    assert save(roots, [2], max_to_keep=1) == [2]
    assert load([roots[0], roots[2]])[0] == 2
    assert save(roots, [3], max_to_keep=1) == [3]
    assert {path: data for path, data in contents(roots[0]).items() if path.parts[0] != "step-3"} == theirs


def _train_and_save(spec, roots):
    model, optimizer = jobs.build(spec)
    with manager_on(roots, full_every=2, save_on=[signal.SIGUSR1]) as manager:
        for step in range(1, 1000):
            jobs.train(model, optimizer, [step])
            if step == 2 and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGUSR1)
            if manager.should_save(step) or step == 1:
                state = {"model": model, "optim": optimizer, "rank": ckpt.PerRank(dist.get_rank())}
                manager.async_save(step, state)
            if manager.preempted:
                break
    return step, jobs.truth(model, optimizer)


def _resume(spec, roots):
    model, optimizer = jobs.build(spec, seed=7)
    rank = ckpt.PerRank(-1, on_resize=sum)
    with manager_on(roots) as manager:
        step = manager.load({"model": model, "optim": optimizer, "rank": rank})
    return step, jobs.truth(model, optimizer), rank.value, manager.report.bytes_from


@pytest.mark.long
@pytest.mark.parametrize("saved_by", [jobs.Spec(4), jobs.Spec(4, group=2)], ids=str)
def test_a_torchrec_job_that_is_preempted_goes_on_without_one_host(tmp_path, saved_by):
    roots = roots_in(tmp_path, "abcd")
    step, truth = saved_by.run(_train_and_save, roots)[0]
    for spec, hosts, rank in [(saved_by, roots, 0), (jobs.Spec(2), [roots[3], roots[1]], 6)]:
        found, values, own, bytes_from = spec.run(_resume, hosts)[0]
        assert (found, own) == (step, rank)
        assert spec != saved_by or bytes_from["peer"] == 0, bytes_from
        jobs.assert_follows(values, truth)


def _refuse_unshared(roots, loads):
    with pytest.raises(UsageError, match="copies=2"), ckpt.CheckpointManager(own_root(roots)) as manager:
        manager.load(state_at(0)) if loads else manager.save(1, state_at(1))


@pytest.mark.parametrize("loads", [True, False])
def test_without_copies_a_root_that_is_not_shared_is_refused_and_nothing_is_left(tmp_path, loads):
    run(_refuse_unshared, roots_in(tmp_path, "ab"), loads)
    assert not list(tmp_path.iterdir())


def _save_without_room(roots, copies):
    free = 100 << 10 if dist.get_rank() == 2 or not copies else 1 << 30
    with manager_on(roots, copies=copies) as manager:
        with (
            mock.patch.object(LocalStore, "free_bytes", return_value=free),
            pytest.raises(StorageError, match="needs") as refusal,
        ):
            manager.save(1, state_at(1))
        assert not list(own_root(roots).glob("step-*"))
        manager.save(1, state_at(1))
    return str(refusal.value)


def test_a_disk_without_room_is_refused_with_the_bytes_that_it_needs(tmp_path):
    for message in run(_save_without_room, roots_in(tmp_path), 2):
        assert "job-c/step-1 on the host of rank 2 needs at least 128" in message
    for message in run(_save_without_room, [tmp_path / "shared"] * 3, None):
        assert "shared/step-1 needs at least 192" in message


def _fail_to_copy(roots):
    create = LocalStore.create

    def full(self, path, *args):
        if dist.get_rank() == 1 and "/__0_" in path:
            raise StorageError("The disk is full.")
        return create(self, path, *args)

    with manager_on(roots) as manager:
        manager.save(1, state_at(1))
        with mock.patch.object(LocalStore, "create", full), pytest.raises(StorageError, match="is full"):
            manager.save(2, state_at(2))
        return manager.steps()


def test_a_save_whose_copy_fails_leaves_nothing(tmp_path):
    roots = roots_in(tmp_path)
    assert run(_fail_to_copy, roots) == [[1]] * 3
    assert [names_in(root) for root in roots] == [["step-1"]] * 3


def _ask_for(roots, paths):
    with manager_on(roots) as manager:
        assert manager.steps() == []
        for path in paths:
            with pytest.raises((DeniedError, DamagedError)):
                manager._runner.channel().ask(1 - dist.get_rank(), ReadRange(path, 0, 6))


def test_a_host_serves_only_the_files_of_the_run(tmp_path):
    roots = roots_in(tmp_path, "ab")
    for root in roots:
        (root / "step-1").mkdir(parents=True)
        (root / "notes").write_text("private")
        (root / "step-1" / "link").symlink_to(root / "notes")
    run(_ask_for, roots, ["notes", "step-1/../notes", "step-1/link"])


def test_one_process_is_one_host(tmp_path):
    with ckpt.CheckpointManager(tmp_path, copies=2, overwrite=True, max_to_keep=1) as manager:
        assert manager.steps() == []
        for step, value in [(1, 1.0), (2, 2.0), (2, 3.0)]:
            manager.save(step, {"x": torch.tensor(value)})
    state = {"x": torch.tensor(0.0)}
    assert (manager.load(state), state["x"], names_in(tmp_path)) == (2, 3.0, ["step-2"])


@pytest.mark.parametrize(("root", "copies"), [("run", 0), ("run", True), ("memory://run", 2)])
def test_bad_arguments_are_refused(root, copies):
    with pytest.raises(UsageError, match="copies is"):
        ckpt.CheckpointManager(root, copies=copies)
