"""The manager's mirror in one process: which saves it gets, and what a slow or absent one costs."""

import multiprocessing
import signal
import subprocess
import sys
import threading

import pytest
import torch

import ckpt
from ckpt.runs.lines import forking
from ckpt.runs.sync import copier, rounds
from ckpt.storage.local import LocalStore
from ckpt.training.managing.backlog import MAX_WAITING
from ckpt.training.managing.mirror import Mirror
from tests.runs.test_converging import state_at, train


def numbers(root):
    return [step.step for step in ckpt.ls(root).steps if not step.abandoned]


def assert_resumes(root, step):
    state = state_at(0)
    assert ckpt.CheckpointManager(root).load(state) == step
    assert torch.equal(state["t"], state_at(step)["t"])


class Gate:
    """Holds every upload until it is opened."""

    def __init__(self, monkeypatch):
        self.reached = threading.Event()
        self.opened = threading.Event()
        self.names = []
        copy = copier.Copier.copy

        def held(copier, source, target, name, **options):
            self.reached.set()
            assert self.opened.wait(60)
            self.names.append(name)
            return copy(copier, source, target, name, **options)

        monkeypatch.setattr(copier.Copier, "copy", held)


@pytest.fixture
def gate(monkeypatch):
    gate = Gate(monkeypatch)
    yield gate
    gate.opened.set()


def test_saves_are_counted_and_the_last_one_goes_too(tmp_path):
    train(tmp_path / "run", range(5, 45, 5), mirror=tmp_path / "mirror", mirror_every=3, max_to_keep=1, mirror_keep=9)
    assert numbers(tmp_path / "mirror") == [15, 30, 40]
    assert numbers(tmp_path / "run") == [40]


def test_a_delta_takes_its_ancestors_along(tmp_path):
    train(tmp_path / "run", range(1, 8), mirror=tmp_path / "mirror", mirror_every=5, full_every=3)
    assert numbers(tmp_path / "mirror") == [4, 5, 7]
    assert ckpt.verify(tmp_path / "mirror/step-5").ok


def test_the_best_step_and_the_milestones_go_out_of_turn(tmp_path):
    options = {"mirror": tmp_path / "mirror", "mirror_every": 9, "keep_best": "max:auc", "keep_every": 4}
    with ckpt.CheckpointManager(tmp_path / "run", max_to_keep=1, **options) as manager:
        for step in range(1, 7):
            manager.save(step, state_at(step), metrics={"auc": -abs(step - 2)})
    assert numbers(tmp_path / "mirror") == [2, 4, 6]


@pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")
def test_a_good_step_goes_along_with_one_that_holds_nan(tmp_path):
    with ckpt.CheckpointManager(tmp_path / "run", mirror=tmp_path / "mirror", mirror_every=9) as manager:
        for step in (1, 2, 3):
            table = torch.full((4, 4), torch.nan if step == 3 else step)
            manager.save(step, {"ebc.embedding_bags.t.weight": table})
    assert numbers(tmp_path / "mirror") == [2, 3]


def test_a_restart_uploads_only_the_step_that_it_resumes_from(tmp_path):
    train(tmp_path / "run", [1, 2, 3])
    assert train(tmp_path / "run", [], mirror=tmp_path / "mirror", mirror_every=2) == 3
    assert numbers(tmp_path / "mirror") == [3]


def test_the_save_for_a_signal_is_uploaded_at_once(tmp_path, gate):
    options = {"mirror": tmp_path / "mirror", "mirror_every": 9, "save_on": [signal.SIGUSR1]}
    with ckpt.CheckpointManager(tmp_path / "run", **options) as manager:
        manager.save(1, state_at(1))
        signal.raise_signal(signal.SIGUSR1)
        assert manager.should_save(2)
        manager.async_save(2, state_at(2))
        assert gate.reached.wait(60)
        gate.opened.set()
        for step in (3, 4):
            manager.save(step, state_at(step))
    assert numbers(tmp_path / "mirror") == [2, 4]


def _job_that_never_waits(folder, ending):
    manager = ckpt.CheckpointManager(folder / "run", mirror=folder / "mirror", mirror_every=9)
    manager.save(1, state_at(1))
    manager.async_save(2, state_at(2))
    if ending == "exit in the block":
        with manager:
            sys.exit(0)


@pytest.mark.parametrize("ending", ["return", "exit in the block"])
def test_the_last_save_goes_however_the_job_ends(tmp_path, ending):
    process = multiprocessing.get_context("fork").Process(target=_job_that_never_waits, args=(tmp_path, ending))
    process.start()
    process.join()
    assert (process.exitcode, numbers(tmp_path / "mirror")) == (0, [2])


@pytest.mark.long
@pytest.mark.slow
def test_the_last_save_of_a_crashed_program_reaches_a_bucket(tmp_path, s3):
    script = f"""
import ckpt
manager = ckpt.CheckpointManager({str(tmp_path)!r}, mirror={s3!r}, mirror_every=9)
manager.async_save(1, {{"a": 1}})
raise RuntimeError("out of memory")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, numbers(s3)) == (1, [1]), done.stderr


@pytest.mark.parametrize("full_every", [None, 2])
def test_a_slow_mirror_neither_holds_up_saves_nor_fills_the_disk(tmp_path, gate, full_every):
    root, mirror = tmp_path / "run", tmp_path / "mirror"
    with ckpt.CheckpointManager(root, mirror=mirror, max_to_keep=1, mirror_keep=99, full_every=full_every) as manager:
        manager.save(1, state_at(1))
        assert gate.reached.wait(60)
        threads = threading.active_count()
        for step in range(2, 14):
            manager.save(step, state_at(step))
            assert len(numbers(root)) <= 1 + MAX_WAITING + bool(full_every)  # the oldest that waits may have a parent
        assert threading.active_count() <= threads + 1
        gate.opened.set()
    assert gate.names[:2] == ["step-1", "step-13"]
    assert numbers(mirror) == [1, 11, 12, 13] and numbers(root) == [13]
    assert_resumes(mirror, 13)


def test_a_mirror_that_is_slow_to_list_still_gets_steps(tmp_path, monkeypatch):
    is_planning, may_plan = threading.Event(), threading.Event()
    choose, prune = rounds.choose_steps, Mirror._prune_mirror
    after_rounds = []

    def slow_choice(*args, **options):
        is_planning.set()
        assert may_plan.wait(60)
        return choose(*args, **options)

    def noting_prune(mirror, sent):
        after_rounds.append(numbers(tmp_path / "mirror"))
        return prune(mirror, sent)

    monkeypatch.setattr(rounds, "choose_steps", slow_choice)
    monkeypatch.setattr(Mirror, "_prune_mirror", noting_prune)
    with ckpt.CheckpointManager(tmp_path / "run", mirror=tmp_path / "mirror", max_to_keep=1) as manager:
        for step in range(1, 7):
            manager.save(step, state_at(step))
            assert is_planning.wait(60)
        may_plan.set()
    assert after_rounds == [[1], [1, 6]]


def test_a_new_save_overtakes_the_backlog(tmp_path, gate):
    train(tmp_path / "run", [1, 2, 3])
    with ckpt.CheckpointManager(tmp_path / "run", mirror=tmp_path / "mirror") as manager:
        manager.load(state_at(0))
        assert gate.reached.wait(60)
        manager.save(4, state_at(4))
        gate.opened.set()
    assert list(dict.fromkeys(gate.names)) == ["step-3", "step-4", "step-2", "step-1"]


def test_going_back_does_not_wait_for_an_upload(tmp_path, gate):
    with ckpt.CheckpointManager(tmp_path / "run", mirror=tmp_path / "mirror") as manager:
        manager.save(1, state_at(1))
        manager.save(2, state_at(2, -1))
        assert gate.reached.wait(60)
        manager.load(state_at(0), step=1)
        manager.save(2, state_at(2))
        gate.opened.set()
    assert_resumes(tmp_path / "mirror", 2)


@pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")
def test_an_absent_mirror_gets_the_newest_steps_when_it_is_back(tmp_path):
    root, mirror = tmp_path / "run", tmp_path / "mirror"
    mirror.write_text("a file in the way")
    with ckpt.CheckpointManager(root, mirror=mirror, mirror_every=2, max_to_keep=1, mirror_keep=99) as manager:
        for step in range(1, 13):
            manager.save(step, state_at(step))
        with pytest.raises(ckpt.CheckpointError, match="mirror"):
            manager.wait()
        assert numbers(root) == [8, 10, 12]
        mirror.unlink()
        manager.save(13, state_at(13))
    assert numbers(mirror)[-3:] == [10, 12, 13] and numbers(root) == [13]


def test_the_first_save_after_a_load_does_not_wait_for_a_silent_mirror(tmp_path, monkeypatch):
    root, mirror = tmp_path / "run", tmp_path / "mirror"
    may_answer, listing = threading.Event(), LocalStore.list

    def silent(store, path):
        assert not path.startswith(str(mirror)) or may_answer.wait(60)
        return listing(store, path)

    with ckpt.CheckpointManager(root, mirror=mirror, max_to_keep=1) as manager:
        manager.load(state_at(0))
        monkeypatch.setattr(forking, "_PATIENCE_SECONDS", 0.01)
        monkeypatch.setattr(LocalStore, "list", silent)
        for step in (1, 2):
            manager.save(step, state_at(step))
        may_answer.set()
    assert_resumes(mirror, 2)


def test_a_job_that_the_mirror_has_left_behind_is_told(tmp_path):
    root, mirror = tmp_path / "run", tmp_path / "mirror"
    manager = ckpt.CheckpointManager(root, mirror=mirror)
    for step in (1, 2):
        manager.save(step, state_at(step))
    manager.wait()
    ckpt.rollback(mirror, to=1)
    with (
        pytest.warns(ckpt.CheckpointWarning, match="step-3 is not uploaded"),
        pytest.raises(ckpt.CheckpointError, match="gone on from another step"),
        manager,
    ):
        manager.save(3, state_at(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mirror_every": 2}, "Give mirror="),
        *(({"mirror": "memory://m", "mirror_every": bad}, "number of saves") for bad in (0, True, 1.5)),
    ],
)
def test_a_wrong_interval_is_refused(tmp_path, options, message):
    with pytest.raises(ckpt.CheckpointError, match=message):
        ckpt.CheckpointManager(tmp_path, **options)
