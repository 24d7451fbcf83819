"""A job can see what a save or a load has cost, and for whom it has waited."""

import dataclasses
import gc
import logging
import os
import threading
from datetime import datetime
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckpt
from ckpt.engine.ranks import waiting
from samples.local_ranks import run_ranks

pytestmark = pytest.mark.slow
TABLE_BYTES = 4096 * 64 * 4


def table():
    return {"weight": torch.zeros(4096, 64)}


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []
        self.has_named_rank_2 = threading.Event()

    def emit(self, record):
        self.lines.append(record.getMessage())
        if self.lines[-1].endswith("s for rank 2"):
            self.has_named_rank_2.set()


def with_a_late_rank(root):
    """Rank 2 comes only once the others have named it, both to their first call together and to a later one."""
    store = dist.FileStore(str(root / "named"))
    logger = logging.getLogger("ckpt")
    level = logger.level
    handler = Lines()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)

    def late(name, call):
        def tell():
            handler.has_named_rank_2.wait(60)
            store.set(f"{name}{dist.get_rank()}", "")

        handler.has_named_rank_2.clear()
        if dist.get_rank() == 2:
            store.wait([f"{name}0", f"{name}1"])
        else:
            threading.Thread(target=tell).start()
        report = call()
        assert dist.get_rank() == 2 or handler.has_named_rank_2.is_set()
        return dataclasses.asdict(report)

    try:
        with mock.patch.object(waiting, "PATIENCE_SECONDS", 1.0), ckpt.Checkpointer() as checkpointer:
            saved = late("save", lambda: checkpointer.async_save(root / "a", table()).result())
            loaded = late("load", lambda: checkpointer.load(root / "a", table()))
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    return [saved, loaded], [line.split()[0] for line in handler.lines if not line.startswith("Rank")]


def test_all_ranks_get_the_same_costs_and_name_the_late_one(tmp_path):
    (reports, lines), *others = run_ranks(3, with_a_late_rank, tmp_path)
    assert lines == ["Saved", "Loaded"] and others == [(reports, [])] * 2
    for report in reports:
        assert report["slowest_rank"] == 2
        assert TABLE_BYTES <= report["bytes"] < 1.1 * TABLE_BYTES
        assert report["seconds"] == pytest.approx(sum(report["phases"].values()))
    assert reports[0]["pause_seconds"] < reports[0]["seconds"]


def test_a_manager_reports_and_logs_each_phase(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "ckpt")
    thresholds = gc.get_threshold()
    state = table()
    with ckpt.CheckpointManager(tmp_path, full_every=5) as manager:
        whole = manager.save(1, state)
        delta = manager.async_save(2, state).result()
        manager.load(state)
    assert whole.pause_seconds == whole.seconds > 0 and delta.bytes < TABLE_BYTES <= whole.bytes
    assert list(delta.phases) == ["wait", "prepare", "plan", "hash", "copy", "write", "commit", "prune"]
    assert list(manager.report.phases) == ["wait", "search", "open", "plan", "read", "restore"]
    assert manager.report.bytes == sum(manager.report.bytes_from.values()) >= TABLE_BYTES
    assert all(f"Phase {name} took" in caplog.text for name in [*delta.phases, *manager.report.phases])
    lines = [record.message for record in caplog.records if record.levelno == logging.INFO]
    assert [line.split()[0] for line in lines] == ["Saved", "Saved", "Loaded"]
    assert gc.get_threshold() == thresholds


def test_a_note_says_why_a_delta_was_stored_whole(tmp_path):
    same = table()["weight"]
    ckpt.save(tmp_path / "a", {"same": same, "changed": same, "grown": same})
    state = {"same": same, "changed": same + 1, "grown": torch.zeros(5000, 64), "new": same}
    notes = ckpt.save(tmp_path / "b", state, parent=tmp_path / "a").notes
    reasons = {note.key: note.message for note in notes if note.kind == "whole"}
    assert reasons.keys() == {"changed", "grown", "new"}
    assert "have changed" in reasons["changed"] and "[4096, 64]" in reasons["grown"] and "not have" in reasons["new"]

    with ckpt.CheckpointManager(tmp_path / "run", full_every=5) as manager:
        assert not manager.save(1, state).notes
        next((tmp_path / "run" / "step-1").glob("*.distcp")).unlink()
        assert "step-1 cannot be a parent" in str(manager.save(2, state))


def test_ls_shows_the_times_and_the_total(tmp_path, run):
    for step in (1, 2):
        ckpt.save(tmp_path / f"step-{step}", table())
        os.utime(tmp_path / f"step-{step}" / ".metadata", (0, datetime(2024, 5, step, 12, 30).timestamp()))
    first, second, total = run("ls", tmp_path).stdout.splitlines()
    assert "2024-05-01 12:30:00" in first and "2024-05-02 12:30:00" in second
    assert total == "total: 2.0 MiB in 2 steps"


def test_autograd_knows_of_a_load_in_place(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    ckpt.save(tmp_path / "a", {"model": model})
    loss = model[0].weight.square().sum()
    ckpt.load(tmp_path / "a", {"model": model})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
