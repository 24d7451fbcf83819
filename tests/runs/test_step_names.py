"""Runs whose steps are not called `step-N`."""

import os
import shutil

import pytest
import torch

import ckpt
from ckpt.runs.sync import syncing
from ckpt.storage.location import locate
from tests.runs.test_sync import files
from tests.stock import FIXTURES, assert_same, fixture_copy, rand, write_dcp

FAMILIES = {  # oldest first, which is never the order of the text
    "torcheasyrec": ["model.ckpt-8", "model.ckpt-16", "model.ckpt-100"],
    "iter": ["iter9", "iter0010", "iter100"],
    "bare": ["500", "1000", "1337"],
    "checkpoint": ["checkpoint-9", "checkpoint-10", "checkpoint-100"],
    "torchtnt": ["epoch_9_step_90", "epoch_10_step_100_loss=-1e-05", "epoch_11_train_step_110_val_auc=0.8"],
    "torchtnt fit": [f"epoch_0_train_step_{train}_eval_step_{eval}" for train, eval in ((9, 0), (10, 5), (10, 10))],
    "lightning": ["epoch=9-step=90-v1.ckpt", "epoch=10-step=100-val_loss=0.31.ckpt", "epoch=11-step=110.ckpt"],
    "lightning without steps": [f"epoch={epoch}-step=0.ckpt" for epoch in (9, 10, 11)],
}


def folders(root, *names):
    for seed, name in enumerate(names):
        write_dcp(root / name, {"w": rand(3, seed=seed)})
    return root


def single_files(root, *names):
    root.mkdir(exist_ok=True)
    for seed, name in enumerate(names):
        torch.save({"state_dict": {"w": rand(3, seed=seed)}, "epoch": seed}, root / name)
    return root


def held(root):
    return set(locate(root).children())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_listed_synced_and_pruned(family, tmp_path, run):
    names = FAMILIES[family]
    source = folders(tmp_path / "run", *names, "best")
    listed = run("ls", source)
    assert [line.split()[0] for line in listed.stdout.splitlines()] == [*names, "total:"]
    assert "skipped: best" in listed.stderr
    pattern = "{step}" if family == "bare" else None
    ckpt.sync(source, tmp_path / "copy", keep=2, pattern=pattern)
    assert held(tmp_path / "copy") == set(names[1:])
    ckpt.sync(source, tmp_path / "copy", keep=1, pattern=pattern)
    assert held(tmp_path / "copy") == {names[2]}
    result = ckpt.prune(source, keep=1, pattern=pattern)
    assert held(source) == {names[2], "best"}
    assert [note.key for note in result.notes] == ["best"]


def test_steps_that_are_single_files(root, tmp_path):
    names = FAMILIES["lightning"]
    source = single_files(tmp_path / "run", *names, "last.ckpt")
    result = ckpt.sync(source, root)
    assert [note.key for note in result.notes if note.kind == "skipped"] == ["last.ckpt"]
    assert files(root) == {name: (source / name).read_bytes() for name in names}
    assert ckpt.sync(source, root).files == 0
    listed = [(step.name, step.step, step.complete, step.bytes) for step in ckpt.ls(root).steps]
    assert listed == [(name, n, True, (source / name).stat().st_size) for name, n in zip(names, (90, 100, 110))]
    assert ckpt.sync(source, root, keep=2, dry_run=True).removed == [str(locate(root) / names[0])]
    ckpt.prune(root, keep=1)
    assert held(root) == {names[2]}


def test_a_file_that_is_cut_short_displaces_none_and_a_linked_one_stays(tmp_path):
    names = [f"epoch={epoch}-step={epoch}0.ckpt" for epoch in range(1, 5)]
    single_files(tmp_path, *names)
    os.truncate(tmp_path / names[3], 100)
    (tmp_path / "last.ckpt").symlink_to(names[0])
    assert ckpt.prune(tmp_path, keep=1).removed == [str(tmp_path / names[1])]


def test_the_files_of_ranks_are_no_steps(tmp_path):
    source, _ = fixture_copy(FIXTURES / "ranks_torchrec-torch2.13", tmp_path / "in")
    assert [step.status for step in ckpt.ls(source, pattern="rank{step}.pt").steps] == ["foreign", "foreign"]
    assert ckpt.prune(source, keep=1, pattern="rank{step}.pt").removed == []


@pytest.mark.parametrize("twins", [("step-7", "step-007"), ("epoch=1-step=7.ckpt", "epoch=1-step=7-v1.ckpt")])
def test_two_names_with_one_number_count_once_and_stay_together(twins, tmp_path):
    older = twins[0].replace("7", "5")
    folders(tmp_path, older, *twins)
    assert [step.name for step in ckpt.ls(tmp_path).steps] == [older, *twins]
    assert ckpt.prune(tmp_path, keep=2).removed == []
    ckpt.prune(tmp_path, keep=1)
    assert held(tmp_path) == set(twins)


def test_step_folders_alone_are_the_run(tmp_path):
    folders(tmp_path, "step-1", "step-2", "iter1", "iter2", "100")
    result = ckpt.prune(tmp_path, keep=1)
    assert result.removed == [str(tmp_path / "step-1")]
    assert [note.key for note in result.notes] == ["100", "iter1", "iter2"]


def test_with_several_families_nothing_is_removed_without_the_pattern(tmp_path, run):
    names = ["iter1", "iter2", "epoch_0_step_1", "epoch_0_train_step_2"]
    source = folders(tmp_path / "run", *names)
    for command in (["prune", source], ["sync", source, tmp_path / "copy"]):
        assert "--pattern 'iter{step}' or --pattern 'torchtnt'" in run(*command, "--keep", 1, code=2).stderr
    assert [step["name"] for step in run("ls", source, "--json")["steps"]] == names
    run("sync", source, tmp_path / "copy")
    assert files(tmp_path / "copy") == files(source)
    run("prune", source, "--keep", 1, "--pattern", "torchtnt")
    assert held(source) == {"iter1", "iter2", "epoch_0_train_step_2"}


@pytest.mark.parametrize(
    "names",
    [
        ["2023", "2024"],
        ["20240110", "20240120", "20240130"],
        ["4812340", "4812370", "4813002"],
        ["1700000000", "1700003600"],
        ["0", "1", "2"],
    ],
    ids=["years", "dates", "job ids", "times", "ranks"],
)
def test_bare_numbers_that_may_not_be_steps_need_the_pattern(names, tmp_path):
    folders(tmp_path, *names)
    with pytest.raises(ckpt.CheckpointError, match=r"may be dates.*--pattern '\{step\}'"):
        ckpt.prune(tmp_path, keep=1)
    assert [step.name for step in ckpt.ls(tmp_path).steps] == names
    ckpt.prune(tmp_path, keep=1, pattern="{step}")
    assert held(tmp_path) == {names[-1]}


def test_numbered_runs_are_not_pruned_as_steps(tmp_path):
    for seed in ("7", "42"):
        single_files(folders(tmp_path / seed, "iter5/model"), "final.pt")
    with pytest.raises(ckpt.CheckpointError, match="--pattern"):
        ckpt.prune(tmp_path, keep=1)


def test_a_year_at_the_destination_is_not_pruned_as_a_step(tmp_path):
    with pytest.raises(ckpt.CheckpointError, match="--pattern"):
        ckpt.sync(folders(tmp_path / "run", "5001", "10002"), folders(tmp_path / "copy", "2024"), keep=2)
    assert "2024" in held(tmp_path / "copy")


def test_a_snapshots_own_folders_are_no_steps(tmp_path):
    source, _ = fixture_copy(FIXTURES / "snapshot-torch2.13", tmp_path / "in")
    assert ckpt.ls(source).steps == []
    assert ckpt.prune(source, keep=1).removed == []
    with pytest.raises(ckpt.CheckpointError, match="is one checkpoint"):
        ckpt.prune(source, keep=1, pattern="{step}")


@pytest.mark.parametrize("inner", [("10", "20"), ("checkpoint-1", "checkpoint-2")])
@pytest.mark.parametrize("own", ["", "model"])
def test_a_checkpoint_with_numbered_folders_is_synced_as_one(inner, own, tmp_path):
    source = tmp_path / "in"
    write_dcp(source / own, {"w": rand(3)})
    for name in inner:
        single_files(source / name, "state.pt")
    ckpt.sync(source, tmp_path / "copy")
    assert files(tmp_path / "copy") == files(source)
    if not own or inner[0].isdigit():
        with pytest.raises(ckpt.CheckpointError, match="is a checkpoint itself"):
            ckpt.prune(source, keep=1)


def test_the_destination_is_pruned_in_the_sources_family_alone(tmp_path):
    folders(tmp_path / "copy", "step-1", "step-900", "iter1", "checkpoint-1")
    ckpt.sync(folders(tmp_path / "run", "iter2"), tmp_path / "copy", keep=1)
    assert held(tmp_path / "copy") == {"step-1", "step-900", "iter2", "checkpoint-1"}


def test_a_torcheasyrec_run_is_synced_with_its_configuration(root, tmp_path):
    source = tmp_path / "run"
    for step in (8, 16):
        shutil.copytree(FIXTURES / "torcheasyrec-1.3/model.ckpt-16", source / f"model.ckpt-{step}")
    (source / "pipeline.config").write_text("first")
    (source / "version").write_text("1.3")
    assert ckpt.sync(source, root, dry_run=True).files == len(files(source)) and locate(root).info() is None
    assert ckpt.sync(source, root).files == len(files(source))
    assert files(root) == files(source)
    (source / "pipeline.config").write_text("again")
    (source / "events.out.tfevents.1").touch()
    result = ckpt.sync(source, root, keep=1)
    assert {note.key for note in result.notes} == {"pipeline.config", "events.out.tfevents.1"}
    assert held(root) == {"model.ckpt-16", "pipeline.config", "version"} and files(root)["pipeline.config"] == b"first"
    assert ckpt.sync(source, root, keep=1, overwrite=True).files == 1
    assert files(root)["pipeline.config"] == b"again"


@pytest.mark.parametrize(
    ("pattern", "steps", "others"),
    [
        ("a.b[1]*({step})+", ["a.b[1]*(9)+", "a.b[1]*(10)+"], ["axb[1]*(1)+", "a.b1(2)"]),
        ("{step:04d}/", ["0009", "9999", "10000"], ["9", "00009", "\u0661\u0662\u0663\u0664"]),
        ("{{x}}{step}", ["{x}9", "{x}010"], ["x1", "{x}1\n"]),
        ("e{epoch}_{step}_{auc:.2f}", ["e1_50_0.90", "e2_10_0.70"], ["e1_5_best"]),
        ("run2_{step}", ["run2_9", "run2_10"], ["step-1", "run1_1"]),
    ],
)
def test_a_pattern_matches_its_own_text_only(pattern, steps, others, tmp_path):
    folders(tmp_path, *steps, *others)
    assert [step.name for step in ckpt.ls(tmp_path, pattern=pattern).steps] == steps
    ckpt.prune(tmp_path, keep=1, pattern=pattern)
    assert held(tmp_path) == {steps[-1], *others}


@pytest.mark.parametrize(
    "pattern", ["", "iter*", "{steps}", "{step}-{step}", "{step", "run/{step}", "{step:x}", "{step}{epoch}", "{step!r}"]
)
def test_a_bad_pattern_is_wrong_usage(pattern, tmp_path, run):
    assert "model.ckpt-{step}" in run("prune", tmp_path, "--keep", 1, "--pattern", pattern, code=2).stderr


def test_a_pattern_that_matches_nothing_says_what_is_there(tmp_path, run):
    source = folders(tmp_path / "run", "snap_1")
    for command in (["ls", source], ["prune", source, "--keep", 1], ["sync", source, tmp_path / "copy"]):
        assert "It holds snap_1" in run(*command, "--pattern", "snap-{step}", code=1).stderr
    assert "--pattern" in run("prune", source, "--keep", 1).stderr


@pytest.mark.parametrize("pattern", [None, "epoch=0-step={step}.ckpt"])
def test_watch_follows_a_trainer_that_keeps_one_file(pattern, tmp_path, monkeypatch):
    turns = [1, 2, 3]

    def sleep(_):
        if not turns:
            raise KeyboardInterrupt("by the test")
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        single_files(tmp_path / "run", f"epoch=0-step={turns.pop(0)}.ckpt")

    monkeypatch.setattr(syncing, "time", type("Time", (), {"sleep": sleep}))
    with pytest.raises(KeyboardInterrupt, match="by the test"):
        ckpt.sync(tmp_path / "run", tmp_path / "copy", watch=True, keep=2, pattern=pattern)
    assert held(tmp_path / "copy") == {"epoch=0-step=2.ckpt", "epoch=0-step=3.ckpt"}


def test_a_manager_with_a_pattern_a_mirror_and_deltas(tmp_path):
    folders(tmp_path / "run", "step-1", "step-900")
    options = {"pattern": "iter{step:04d}", "mirror": tmp_path / "mirror"}
    table = rand(100, 8)
    with ckpt.CheckpointManager(tmp_path / "run", max_to_keep=1, full_every=2, **options) as manager:
        for step in range(1, 5):
            table[step] += 1
            manager.save(step, {"t": table})
    assert held(tmp_path / "run") == {"step-1", "step-900", "iter0003", "iter0004"}
    assert [step.parent for step in ckpt.ls(tmp_path / "mirror").steps] == [None, str(tmp_path / "mirror/iter0003")]
    assert len(ckpt.sync(tmp_path / "mirror", tmp_path / "copy", keep=1).copied) == 2
    state = {"t": torch.zeros(100, 8)}
    assert ckpt.CheckpointManager(tmp_path / "new", **options).load(state) == 4
    assert_same(state, {"t": table})


def test_a_manager_without_a_pattern_leaves_other_names_alone(tmp_path):
    state = {"w": rand(3)}
    for name in ("model.ckpt-1", "model.ckpt-2"):
        ckpt.save(tmp_path / name, state)
    manager = ckpt.CheckpointManager(tmp_path, max_to_keep=1)
    with pytest.raises(ckpt.CheckpointError, match=r"it has model\.ckpt-1, model\.ckpt-2"):
        manager.load(state)
    manager.save(3, state)
    assert held(tmp_path) == {"model.ckpt-1", "model.ckpt-2", "step-3"}


def test_a_manager_resumes_from_the_name_that_it_would_write(tmp_path):
    for name in ("step-007", "step-7"):
        ckpt.save(tmp_path / name, {"name": name})
    state = {"name": ""}
    ckpt.CheckpointManager(tmp_path).load(state)
    assert state == {"name": "step-7"}


@pytest.mark.parametrize("pattern", ["lightning", "e{epoch}-{step}", ".ckpt-{step}", None])
def test_a_manager_needs_a_pattern_that_it_can_write(pattern, tmp_path):
    with pytest.raises(ckpt.CheckpointError, match="The pattern"):
        ckpt.CheckpointManager(tmp_path, pattern=pattern)
