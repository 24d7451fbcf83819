"""`--overwrite` leaves the old checkpoint or the new one, whole, whatever each is made of."""

import itertools
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import ckpt
import converters
from ckpt.checkpoint.undo_log import SET_ASIDE, UNDO_LOG, UndoLog
from ckpt.storage.local import LocalStore
from ckpt.storage.location import locate
from tests import stock
from tests.commit.faults import each_fault
from tests.stock import FIXTURES, bits, rand, write_dcp


def one_folder(folder, seed):
    write_dcp(folder, {"w": rand(4, seed=seed)})


def with_side_files(folder, seed):
    one_folder(folder / "plain", seed)
    (folder / "plain" / "config.json").write_text(str(seed))
    (folder / "plain" / f"only-{seed}.txt").touch()
    converters.convert(folder / "plain", folder.with_name(f"{folder.name}-ours"))
    shutil.rmtree(folder)
    folder.with_name(f"{folder.name}-ours").rename(folder)


def parts(*names):
    def write(folder, seed):
        for name in names:
            write_dcp(folder / name, {f"{name}_w": rand(4, seed=seed)})

    return write


def our_two_parts(folder, seed):
    plain = folder.with_name(f"{folder.name}-plain")
    parts("model", "optimizer")(plain, seed)
    converters.reshard(plain, folder, ckpt.Topology(1))


def shards(folder, seed):
    plain = write_dcp(folder.with_name(f"{folder.name}-plain"), {"w": rand(4, seed=seed), "v": rand(4)})
    converters.convert(plain, folder, max_shard_size=16)


def one_file(folder, seed):
    folder.mkdir()
    save_file({"w": rand(4, seed=seed)}, folder / "model.safetensors")


def fixture(name):
    return lambda folder, seed: stock.fixture_copy(FIXTURES / f"{name}-torch2.13", folder)


KINDS = {
    "dcp": one_folder,
    "side files": with_side_files,
    "one part": parts("model"),
    "two parts": parts("model", "optimizer"),
    "our two parts": our_two_parts,
    "shards": shards,
    "one file": one_file,
    "snapshot": fixture("snapshot"),
    "rank files": fixture("ranks_torchrec"),
}
JOBS = {
    "reshard": lambda src, dst, **more: converters.reshard(src, dst, ckpt.Topology(1), **more),
    "shards": lambda src, dst, **more: converters.convert(src, dst, max_shard_size="1MB", **more),
    "sync": ckpt.sync,
}


def seen(path):
    """The tensors that it opens with, and its side files as they lie there."""
    tensors = {key: bits(value) for key, value in ckpt.open(path).items() if hasattr(value, "shape")}
    return tensors, {name: (locate(path) / name).read_bytes(1 << 20) for name in ckpt.inspect(path).side_files}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    for (name, write), seed in itertools.product(KINDS.items(), (1, 2)):
        write(folder / f"{name}-{seed}", seed)
    return lambda name, seed: folder / f"{name}-{seed}"


@pytest.mark.long_except("dcp-*", "two parts-reshard", "one file-shards", "rank files-sync")
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("old", KINDS)
def test_any_kind_replaces_any_other_only_when_asked(job, old, made, tmp_path):
    for new in KINDS:
        if made(old, 1).name[:-2] == new and new in ("snapshot", "rank files"):
            continue  # the fixtures have one set of values
        target = shutil.copytree(made(old, 1), tmp_path / new)
        before = stock.snapshot(target)
        with pytest.raises(ckpt.CheckpointError, match="already exists"):
            JOBS[job](made(new, 2), target)
        assert stock.snapshot(target) == before
        JOBS[job](made(new, 2), target, overwrite=True)
        assert seen(target) == seen(made(new, 2)), new
        assert ckpt.verify(target).ok
    assert not list(tmp_path.rglob(".ckpt-*"))


def take_back_by_hand(folder):
    """What the error says to do for the old checkpoint."""
    for name in UndoLog.read(folder).added:
        (folder / name).remove()
    for name in (folder / SET_ASIDE).walk():
        (folder / SET_ASIDE / name).move_to(folder / name)
    (folder / UNDO_LOG).remove()


@pytest.mark.slow
@pytest.mark.long_except("local-reshard-one part-two parts", "local without swap-sync-*", "memory-shards-*")
@pytest.mark.parametrize(
    ("store", "job", "old", "new"),
    [
        *(
            (store, *change)
            for store in ("local", "local without swap", "memory")
            for change in [
                ("reshard", "one part", "two parts"),
                ("reshard", "side files", "side files"),
                ("sync", "two parts", "dcp"),
            ]
        ),
        ("local", "shards", "one file", "side files"),
        ("local", "shards", "shards", "side files"),
        ("local", "sync", "side files", "one file"),
        ("memory", "shards", "one file", "dcp"),
        ("memory", "sync", "side files", "one part"),
        ("memory", "sync", "two parts", "one file"),
        ("memory", "reshard", "our two parts", "one part"),
    ],
)
def test_a_kill_at_any_point_leaves_no_mix(store, job, old, new, made, tmp_path, monkeypatch):
    if store == "local without swap":
        monkeypatch.setattr(LocalStore, "exchange", lambda *_: False)
    root = f"memory://{tmp_path.name}" if store == "memory" else str(tmp_path)
    before, after, interrupted = seen(made(old, 1)), seen(made(new, 2)), 0

    def prepare(folder):
        for name, data in stock.snapshot(made(old, 1)).items():
            (locate(folder) / "out" / name).write_bytes(data)

    def work(folder, **more):
        JOBS[job](made(new, 2), f"{folder}/out", overwrite=True, workers=1, **more)

    for folder in each_fault(root, monkeypatch, prepare, work, modes=["for good"]):
        target = locate(folder) / "out"
        if UndoLog.read(target):
            assert store != "local"
            with pytest.raises(ckpt.CheckpointError, match=r"Nothing is lost.*--resume.*move everything"):
                ckpt.open(target)
            interrupted += 1
            if interrupted % 2:
                take_back_by_hand(target)
                assert seen(target) == before
        else:
            assert seen(target) in (before, after)
        work(folder, resume=True)
        assert seen(target) == after and not [name for name in locate(folder).walk() if ".ckpt-" in name]
    assert interrupted or store == "local"


def test_a_swap_keeps_what_is_nobodys(made, tmp_path):
    target = shutil.copytree(made("two parts", 1), tmp_path / "out")
    (target / "logs").mkdir()
    (target / "notes.txt").write_text("mine")
    (target / "link").symlink_to("notes.txt")
    target.chmod(0o750)
    result = converters.reshard(made("two parts", 2), target, ckpt.Topology(1), overwrite=True)
    assert (target / "logs").is_dir() and os.readlink(target / "link") == "notes.txt"
    assert (target / "notes.txt").read_text() == "mine" and target.stat().st_mode & 0o777 == 0o750
    assert [note.key for note in result.notes if note.kind == "skipped"] == ["link", "notes.txt"]


def test_a_swap_keeps_what_others_write_meanwhile(made, tmp_path, monkeypatch):
    target = shutil.copytree(made("two parts", 1), tmp_path / "out")
    (target / "status.txt").write_text("running")
    exchange = LocalStore.exchange

    def write_and_exchange(*args):
        for name in ("status.txt", "score.txt"):
            (locate(target) / name).write_bytes(b"done")
        return exchange(*args)

    monkeypatch.setattr(LocalStore, "exchange", write_and_exchange)
    JOBS["reshard"](made("two parts", 2), target, overwrite=True)
    assert (target / "status.txt").read_text() == (target / "score.txt").read_text() == "done"


def test_a_folder_opens_while_one_more_file_is_written_into_it(made, tmp_path):
    folder = shutil.copytree(made("rank files", 1), tmp_path / "ranks")
    opened = []
    converters.convert(made("dcp", 1), folder / "export.pt", progress=lambda *_: opened.append(seen(folder)))
    assert opened and all(state == seen(made("rank files", 1)) for state in opened)


def test_a_linked_part_loses_only_its_link(made, tmp_path):
    elsewhere = shutil.copytree(made("two parts", 1), tmp_path / "elsewhere")
    target = shutil.copytree(made("one part", 1), tmp_path / "out")
    (target / "optimizer").symlink_to(elsewhere / "optimizer")
    converters.reshard(made("one part", 2), target, ckpt.Topology(1), overwrite=True)
    assert seen(target) == seen(made("one part", 2)) and seen(elsewhere) == seen(made("two parts", 1))


@pytest.mark.parametrize("job", ["reshard", "sync"])
def test_nothing_is_replaced_behind_a_linked_part(job, made, tmp_path):
    elsewhere = shutil.copytree(made("two parts", 1), tmp_path / "elsewhere")
    target = shutil.copytree(made("one part", 1), tmp_path / "out")
    (target / "optimizer").symlink_to(elsewhere / "optimizer")
    with pytest.raises(ckpt.CheckpointError, match="Remove the link"):
        JOBS[job](made("two parts", 2), target, overwrite=True)
    assert seen(elsewhere) == seen(target) == seen(made("two parts", 1))


def test_a_finished_part_beside_a_killed_one_is_not_replaced_unasked(made, tmp_path):
    for name in ("model", "optimizer"):
        ckpt.save(tmp_path / name, {name: rand(3)})
    for name in (".metadata", "ckpt.json"):
        (tmp_path / "optimizer" / name).unlink()
    before = stock.snapshot(tmp_path)
    for job in JOBS.values():
        with pytest.raises(ckpt.CheckpointError, match="already exists"):
            job(made("dcp", 2), tmp_path)
    assert stock.snapshot(tmp_path) == before


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(["dcp", "two parts"])))
def test_a_job_loses_to_one_that_commits_in_other_folders(first, second, made, tmp_path):
    waiting = [made(first, 1)]

    def overtake(done, total):
        while waiting:
            JOBS["reshard"](waiting.pop(), tmp_path, overwrite=True)

    with pytest.raises(ckpt.CheckpointError, match="Another job"):
        JOBS["reshard"](made(second, 2), tmp_path, workers=1, progress=overtake)
    assert seen(tmp_path) == seen(made(first, 1))


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(["config", "config/model.json"])))
def test_a_file_and_a_folder_of_one_name_are_refused_at_the_start(old, new, made, tmp_path):
    for name, side_file in (("out", old), ("in", new)):
        shutil.copytree(made("dcp", 1), tmp_path / name)
        (locate(tmp_path) / name / side_file).write_bytes(b"{}")
    before = stock.snapshot(tmp_path)
    for job in JOBS.values():
        with pytest.raises(ckpt.CheckpointError, match="holds config: a file where"):
            job(tmp_path / "in", tmp_path / "out", overwrite=True)
    assert stock.snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["out", "out.pt"])
def test_a_link_that_leads_nowhere_is_named(name, made, tmp_path):
    (tmp_path / name).symlink_to("unmounted")
    with pytest.raises(ckpt.CheckpointError, match="a link that leads nowhere"):
        converters.convert(made("dcp", 1), tmp_path / name, overwrite=True)


@pytest.mark.parametrize("job", JOBS)
def test_the_side_files_of_ranks_that_are_gone_go_too(job, made, tmp_path):
    for name, seed, ranks in (("out", 1, 3), ("in", 2, 2)):
        folder = shutil.copytree(made("dcp", seed), tmp_path / name)
        for rank in range(ranks):
            (folder / f"position.rank_{rank}.world_size_{ranks}").write_text(name)
    JOBS[job](tmp_path / "in", tmp_path / "out", overwrite=True)
    assert seen(tmp_path / "out") == seen(tmp_path / "in")


def test_an_overwrite_reads_the_old_metadata_once(made, tmp_path, monkeypatch):
    target = shutil.copytree(made("dcp", 1), tmp_path / "out")
    opened = []
    open_file = LocalStore.open
    monkeypatch.setattr(LocalStore, "open", lambda store, path: opened.append(path) or open_file(store, path))
    JOBS["reshard"](made("dcp", 2), target, overwrite=True)
    assert opened.count(str(target / ".metadata")) == 1


def test_a_save_goes_beside_what_the_job_has_put_there(tmp_path):
    write_dcp(tmp_path / "dataloader", {"position": 3})
    torch.save(torch.get_rng_state(), tmp_path / "rng.pt")
    before = stock.snapshot(tmp_path)
    for overwrite in (False, True):
        ckpt.save(tmp_path, {"w": rand(2)}, overwrite=overwrite)
        assert list(ckpt.open(tmp_path)) == ["w"] and before.items() <= stock.snapshot(tmp_path).items()


def test_parts_are_not_written_beside_a_checkpoint_that_would_join_them(made, tmp_path):
    write_dcp(tmp_path / "out/best", {"w": rand(2)})
    with pytest.raises(ckpt.CheckpointError, match="holds best, beside which"):
        converters.reshard(made("two parts", 2), tmp_path / "out", ckpt.Topology(1), overwrite=True)


@pytest.mark.parametrize("target", ["out", "out.pt", "memory://changing/out.pt"])
@pytest.mark.parametrize("source", ["latest", "latest.safetensors", "latest.out"])
def test_a_source_that_is_saved_again_meanwhile_is_refused(source, target, tmp_path):
    def save(value):
        state = {f"w{n}": torch.full((512, 1024), value) for n in range(4)}
        if source == "latest":
            stock.dcp.save(state, checkpoint_id=tmp_path / source, no_dist=True)
        else:
            save_file(state, tmp_path / source)

    save(1.0)
    saves = iter([2.0])
    target = target if "://" in target else tmp_path / target
    with pytest.raises(ckpt.CheckpointError, match="changed while it was read"):
        converters.convert(
            tmp_path / source, target, workers=1, progress=lambda done, _: done and [save(value) for value in saves]
        )
    assert not locate(target).walk() and not (locate(target).info() or locate(tmp_path).info()).size


def test_a_side_file_that_is_not_read_may_change(made, tmp_path):
    source = shutil.copytree(made("dcp", 1), tmp_path / "in")

    def add_a_line(done=0, total=0):
        with open(source / "metrics.csv", "a") as file:
            file.write("0.5\n")

    add_a_line()
    assert ckpt.verify(source, progress=add_a_line).ok
    converters.convert(source, tmp_path / "out.pt", progress=add_a_line)
    assert ckpt.diff(source, tmp_path / "out.pt").equal
    with pytest.raises(ckpt.CheckpointError, match=r"metrics\.csv changed"):
        converters.convert(source, tmp_path / "out", progress=add_a_line)


@pytest.mark.parametrize("job", [*JOBS, "save", "one file"])
@pytest.mark.parametrize("kind", ["side files", "two parts"])
def test_data_is_synced_before_its_marker_is_published(job, kind, made, tmp_path, monkeypatch):
    target, synced, published = tmp_path / ("out.pt" if job == "one file" else "out"), set(), []
    fsync, move = os.fsync, LocalStore.move

    def checked_move(store, source, name, exclusive):
        is_marker = name.endswith((".metadata", ".index.json", "out.pt"))
        if is_marker:
            files = [file for file in tmp_path.rglob("*") if file.is_file() and not file.name.startswith(".ckpt-")]
            for file in files:
                assert file.stat().st_ino in synced and (
                    file.name == ".metadata" or file.parent.stat().st_ino in synced
                )
            assert os.stat(source).st_ino in synced
            published.append(name)
        move(store, source, name, exclusive)
        if not is_marker and not name.endswith(UNDO_LOG):
            synced.discard(os.stat(os.path.dirname(name)).st_ino)

    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino) or fsync(descriptor))
    monkeypatch.setattr(LocalStore, "move", checked_move)
    jobs = {**JOBS, "save": lambda _, dst: ckpt.save(dst, {"w": rand(3)}), "one file": converters.convert}
    jobs[job](made(kind, 1), target)
    assert published
