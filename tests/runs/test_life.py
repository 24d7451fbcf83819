"""A seeded model of a run's life. What a job should resume from is worked out from the bytes on the disks alone."""

import json
import random
import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

import ckpt
from ckpt.storage.local import LocalStore

ROWS = 256
TABLE = "ebc.embedding_bags.t.weight"


class KilledError(Exception):
    pass


@contextmanager
def killed_at(count):
    """Lets so many writes through, and then none: a killed job does not clean up either."""
    left = [count]

    def guarded(write):
        def call(*args, **options):
            left[0] -= 1
            if left[0] < 0:
                raise KilledError
            return write(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("create", "move", "remove", "exchange") if count is not None else ():
            patch.setattr(LocalStore, name, guarded(getattr(LocalStore, name)))
        try:
            yield
        except Exception:
            if count is None or left[0] >= 0:
                raise


@dataclass(eq=False)
class Save:
    step: int
    table: torch.Tensor
    row: int  # the one that this save has changed
    files: dict
    id: str
    parent: "Save | None"

    def folders(self, root):
        folders = [root / f"step-{self.step}", *root.glob(f"step-{self.step}.abandoned-*")]
        return [folder for folder in folders if _read(folder / ".metadata") == self.files[".metadata"]]

    def is_sound_in(self, root):
        folders = self.folders(root)
        is_whole = any(all(_read(folder / name) == data for name, data in self.files.items()) for folder in folders)
        return is_whole and (self.parent is None or self.parent.is_sound_in(root))


def _read(file):
    return file.read_bytes() if file.exists() else None


def _manifest(folder):
    """A kill may come before `ckpt.json` is written, so this takes the text out of the pickle."""
    text = (_read(folder / ".metadata") or b"").decode("latin-1")
    return json.JSONDecoder().raw_decode(text, text.index('{"format_version"'))[0] if text else {}


class Life:
    def __init__(self, folder, seed):
        self.random = random.Random(seed)
        self.disks = [folder / name for name in "abc"]
        self.disk = self.disks[0]
        self.mirror = folder / "mirror"
        self.backup = folder / "backup"
        self.options = {
            "mirror": self.mirror,
            "full_every": self.random.choice([None, 3]),
            "max_to_keep": self.random.choice([None, 2, 3]),
        }
        self.line = []
        self.saves = {}
        self.rows = iter(range(ROWS))
        self.is_fork_unsent = False  # another host could not know of it
        self.log = [self.options]

    def good(self, *roots):
        roots = roots or (self.disk, self.mirror)
        finite = [save for save in self.line if save.table.isfinite().all()]
        return [save for save in finite if any(save.is_sound_in(root) for root in roots)]

    def newest(self, *roots):
        return max((save.step for save in self.good(*roots)), default=0)

    def resume(self, manager, step=None):
        """Returns the save that the job goes on from, after checking it."""
        expected = step or self.newest()
        state = {TABLE: torch.full((ROWS, 16), -1.0)}
        loaded = manager.load(state, step=step)
        if loaded is None:
            assert not self.line
            return None
        (save,) = [save for save in self.line if save.step == loaded]
        assert torch.equal(state[TABLE], save.table)
        assert loaded >= expected  # a later one may have been pieced together from two damaged copies
        return save

    def job(self, *, back=False, nan=False, kill=False):
        wanted = self.random.choice(self.good()).step if back and self.good() else None
        manager = ckpt.CheckpointManager(self.disk, **self.options)
        count = self.random.randint(1, 3)
        with killed_at(self.random.randrange(16 * count) if kill else None), manager:
            last = self.resume(manager, wanted)
            manager.wait()
            for _ in range(count):
                last = self.save(manager, last, nan and last is not None)
                manager.wait()
        if self.line and self.line[-1].folders(self.mirror):
            self.is_fork_unsent = False
        elif not kill:
            assert not self.line[-1].is_sound_in(self.disk) or not self.line[-1].table.isfinite().all()

    def save(self, manager, last, nan):
        step = last.step + 1 if last else 1
        table = last.table.clone() if last else torch.zeros(ROWS, 16)
        row = next(self.rows)
        table[row] = torch.nan if nan else row + 0.5
        folder = self.disk / f"step-{step}"
        try:
            manager.save(step, {TABLE: table})
        finally:
            manifest = _manifest(folder)
            if manifest and manifest["save_id"] not in self.saves:
                files = {name: _read(folder / name) for name in [".metadata", *manifest["files"]]}
                parent = self.saves[manifest["delta"]["parent"]["id"]] if manifest["delta"] else None
                self.saves[manifest["save_id"]] = Save(step, table, row, files, manifest["save_id"], parent)
                self.is_fork_unsent |= bool(self.line) and self.line[-1] is not last
                self.line = [*(save for save in self.line if save.step < step), self.saves[manifest["save_id"]]]
        return self.line[-1]

    def train(self):
        self.job()

    def go_back(self):
        self.job(back=True, kill=self.random.random() < 0.5)

    def diverge(self):
        self.job(nan=True)

    def die(self):
        self.job(kill=True)

    def move(self):
        if not self.is_fork_unsent and self.good(self.mirror):
            self.disk = self.random.choice(self.disks)

    def roll_back(self):
        root = self.disk if self.is_fork_unsent else self.random.choice([self.disk, self.mirror])
        if root == self.disk:
            self.train()  # a disk that has been away does not know the run's latest forks
        if self.good(root):
            step = self.random.choice(self.good(root)).step
            ckpt.rollback(root, to=step)
            self.line = [save for save in self.line if save.step <= step]
            self.is_fork_unsent = root == self.disk

    def damage(self):
        """Flips a bit or loses a file, but never in the last good step."""
        root = self.random.choice([self.disk, self.mirror])
        good = self.good(root)
        if not good:
            return
        save = self.random.choice(good[-3:])
        row = save.table[save.row].numpy().tobytes()
        name, data = next((name, data) for name, data in save.files.items() if row in data)
        file = save.folders(root)[0] / name
        at = data.index(row)
        file.unlink()
        if self.random.random() < 0.7:
            file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        if not self.good():
            file.write_bytes(data)
        self.log.append(str(file))

    def prune(self):
        root = self.random.choice([self.disk, self.mirror])
        before = self.newest()
        if root.exists():
            with killed_at(self.random.choice([None, self.random.randrange(12)])):
                ckpt.prune(root, keep=1, abandoned=self.random.random() < 0.5)
        assert self.newest() == before

    def sync(self):
        if self.is_fork_unsent or not self.good(self.mirror):
            return
        try:
            ckpt.sync(self.mirror, self.backup, keep=2)
        except ckpt.CheckpointError:
            assert not all(save.is_sound_in(self.mirror) for save in self.saves.values() if save.folders(self.mirror))
            return
        assert self.newest(self.backup) >= self.newest(self.mirror)
        self.resume_from_backup()

    def resume_from_backup(self):
        state = {TABLE: torch.zeros(ROWS, 16)}
        step = ckpt.CheckpointManager(self.backup).load(state)
        assert step == self.newest(self.backup)
        assert torch.equal(state[TABLE], self.good(self.backup)[-1].table)


EVENTS = ["train", "go_back", "diverge", "die", "die", "move", "move", "roll_back", "damage", "damage", "prune", "sync"]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in (*range(1, 14), 25, 41))])
def test_a_job_resumes_from_its_newest_good_save(tmp_path, seed):
    life = Life(tmp_path, seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ckpt.CheckpointWarning)
        for event in ["train", *life.random.choices(EVENTS, k=24), "train"]:
            print(event, life.disk.name, [save.step for save in life.line], life.log[-1])
            getattr(life, event)()
    assert life.newest() == life.line[-1].step
    assert life.line[-1].folders(life.mirror)
