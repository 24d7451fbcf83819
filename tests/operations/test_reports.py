import os
import pty
import sys

import torch

from ckpt.report import terminal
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
    assert f"{WEIGHT}: 2 of 10 rows differ, by at most 0.5" in text and "ids: 1 of 1 rows differ, by at most 1" in text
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
