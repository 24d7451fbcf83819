import argparse
import collections
import dataclasses
import json
import os
import pty
import sys

import numpy as np
import pytest
import torch

import ckpt
import converters
from ckpt.command_line.report import terminal
from tests import stock
from tests.stock import WEIGHT, cut, one_table, rand, write_dcp


def test_inspect_reads_metadata_only(tmp_path, run):
    folder = write_dcp(tmp_path / "a", one_table(cut(rand(6, 4), 0, [4, 2]), cut(rand(6), 0, [4, 2])))
    for file in folder.glob("*.distcp"):
        file.write_bytes(bytes(file.stat().st_size))
    text = run("inspect", folder).stdout
    assert "row_wise on ranks 0,1 *" in text and "momentum1 (row-wise)" in text
    assert [line.count("█") for line in text.splitlines() if line.startswith("rank")] == [40, 20]


def test_diff_counts_rows_whatever_the_sharding(tmp_path, run):
    table = rand(10, 8)
    table[0, 0] = float("nan")
    changed = table.clone()
    changed[2, 1] += 0.5
    changed[7] += 0.25
    a = write_dcp(tmp_path / "a", one_table(cut(table, 0, [3, 7]), step=1, gone=rand(1), ids=torch.tensor([2**62])))
    b = write_dcp(tmp_path / "b", one_table(cut(changed, 1, [4, 4]), step=2, ids=torch.tensor([2**62 + 1])))
    text = run("diff", a, b, code=1).stdout
    assert f"{WEIGHT}: 2 of 10 rows differ, by at most 0.5" in text and "ids: 1 of 1 row differs, by at most 1" in text
    assert "step: the values differ" in text and "gone: only in A" in text
    assert run("diff", a, a, "--json")["equal"]


def test_diff_compares_row_wise_state_by_meaning(tmp_path, run):
    def table(name, widths):
        return write_dcp(tmp_path / name, one_table(cut(rand(5, 32), 1, widths), cut(rand(10), 0, [5, 5])))

    found = run("diff", table("a", [16, 16]), table("b", [8, 24]), "--json", code=1)["differences"]
    assert [(difference["key"], difference["rows"]) for difference in found] == [(stock.MOMENTUM, 5)]
    run("reshard", tmp_path / "a", tmp_path / "c", "--world-size", 2, "--sharding", "column_wise:4")
    run("diff", tmp_path / "a", tmp_path / "c")


def test_the_progress_bar_shows_rate_and_time_left(monkeypatch):
    screen, device = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(terminal, "_QUIET_SECONDS", 0)
    with open(device, "w") as stderr:
        monkeypatch.setattr(sys, "stderr", stderr)
        with terminal.progress_bar("resharding") as progress:
            for done in (1, 2, 3):
                progress(done << 20, 100 << 20)
                terminal.time.sleep(0.15)
        shown = os.read(screen, 1 << 16).decode(errors="replace")
    assert "resharding" in shown and "B/s" in shown and "0:00:" in shown


def test_the_commands_are_public_calls(tmp_path, run):
    for step in (1, 2):
        write_dcp(tmp_path / f"step-{step}", one_table(rand(4, 8, seed=step)))
    first, second = tmp_path / "step-1", tmp_path / "step-2"
    calls = [
        (ckpt.inspect(first), ["inspect", first], 0),
        (ckpt.verify(first), ["verify", first], 0),
        (ckpt.diff(first, second), ["diff", first, second], 1),
        (ckpt.ls(tmp_path), ["ls", tmp_path], 0),
        (ckpt.prune(tmp_path, keep=1, dry_run=True), ["prune", tmp_path, "--keep", 1, "--dry-run"], 0),
    ]
    for result, command, code in calls:
        assert json.loads(json.dumps(dataclasses.asdict(result), default=str)) == run(*command, "--json", code=code)
    assert calls[-1][0].removed == [str(first)]


def test_verify_names_side_files(tmp_path):
    (write_dcp(tmp_path / "a", {"w": rand(2)}) / "optimizer.pt").write_bytes(b"state")
    converters.reshard(tmp_path / "a", tmp_path / "b", ckpt.Topology(1))
    assert [note.kind for note in ckpt.verify(tmp_path / "a").notes if "optimizer.pt" in note.message] == ["unchecked"]
    assert not ckpt.verify(tmp_path / "b").notes  # the copy has a checksum
    (tmp_path / "b/optimizer.pt").unlink()
    assert [problem.file for problem in ckpt.verify(tmp_path / "b").problems] == [str(tmp_path / "b/optimizer.pt")]


def test_diff_compares_side_files(tmp_path, run):
    for name in "ab":
        folder = write_dcp(tmp_path / name, {"w": rand(2)})
        (folder / "same.txt").write_text("same")
        (folder / f"only-{name}.txt").touch()
    result = ckpt.diff(tmp_path / "a", tmp_path / "b")
    assert result.equal and [note.message[-10:] for note in result.notes] == ["only-a.txt", "only-b.txt"]
    (tmp_path / "b/same.txt").write_text("else")
    assert "same.txt: the side files differ" in run("diff", tmp_path / "a", tmp_path / "b", code=1).stdout


def test_diff_looks_into_containers_and_allowed_objects(tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        values = {"recent": collections.deque([rand(2, seed=seed)]), "args": argparse.Namespace(mean=np.ones(2) * seed)}
        torch.save(values, tmp_path / name)
    assert ckpt.diff(tmp_path / "a", tmp_path / "b", allow=[argparse.Namespace]).equal
    different = ckpt.diff(tmp_path / "a", tmp_path / "c", allow=[argparse.Namespace]).differences
    assert [difference.key for difference in different] == ["recent", "args"]


@pytest.mark.long
def test_diff_counts_each_row_once_in_a_transposed_tensor(tmp_path):
    table = rand(1500, 1500)
    changed = table.clone()
    changed[[3, 1400]] += 1
    torch.save({"w": table}, tmp_path / "a.pt")
    torch.save({"w": changed.T.contiguous().T}, tmp_path / "b.pt")
    for pair in (("a.pt", "b.pt"), ("b.pt", "a.pt")):
        (difference,) = ckpt.diff(*(tmp_path / name for name in pair), memory="1MiB").differences
        assert difference.rows == 2
