"""Only the checkpoint is copied, it stays private, replacing mixes nothing, and what cannot fit is refused."""

import os
import stat

import pytest

import ckpt
import converters
from ckpt.storage.local import LocalStore
from ckpt.storage.location import locate
from tests import stock
from tests.commit.test_overwrite import JOBS
from tests.stock import rand, write_dcp

TABLE = "ebc.embedding_bags.item.weight"
DUMP = "dynamicemb/model.ebc/query_emb_keys.rank_0.world_size_1"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def source(tmp_path):
    return write_dcp(tmp_path / "source", {TABLE: rand(64, 4)})


def put(folder, *names):
    for name in names:
        (locate(folder) / name).write_bytes(b"text")


def modes(path):
    return {stat.S_IMODE(file.stat().st_mode) for file in (path, *path.rglob("*")) if file.is_file()}


def chmod_files(path, mode):
    for file in (path, *path.rglob("*")):
        if file.is_file():
            file.chmod(mode)


@pytest.mark.parametrize("job", JOBS)
def test_hidden_files_and_linked_folders_stay_behind(job, source, tmp_path):
    put(source, ".env", ".git/config", "tokenizer/.netrc", "tokenizer/vocab.txt")
    put(tmp_path, "home/token", "blobs/0f")
    links = {"workdir": tmp_path / "home", "config.json": tmp_path / "blobs/0f", "git": ".git", "words": "tokenizer"}
    for name, target in links.items():
        (source / name).symlink_to(target)
    result = JOBS[job](source, tmp_path / "out")
    copied = {name for name in locate(tmp_path / "out").walk() if (tmp_path / "out" / name).read_bytes() == b"text"}
    assert copied == {"config.json", "tokenizer/vocab.txt", "words/vocab.txt"}
    assert {".env", ".git", "workdir", "git"} <= {note.key for note in result.notes if note.kind == "skipped"}
    assert ckpt.diff(source, tmp_path / "out").equal


@pytest.mark.parametrize("job", JOBS)
def test_a_linked_part_goes_along(job, source, tmp_path):
    write_dcp(tmp_path / "step/optimizer", {"sum": rand(4)})
    (tmp_path / "step/model").symlink_to(source)
    JOBS[job](tmp_path / "step", tmp_path / "out")
    assert len(ckpt.open(tmp_path / "out")) == 2


def test_convert_leaves_an_inner_step_behind(source, tmp_path):
    write_dcp(source / "checkpoint-500", {TABLE: rand(64, 4)})
    result = converters.convert(source, tmp_path / "out")
    assert not (tmp_path / "out/checkpoint-500").exists()
    assert any("another step" in note.message for note in result.notes)


WRITERS = {
    **{name: (job, "out") for name, job in JOBS.items()},
    "one file": (converters.convert, "out.safetensors"),
    "export": (lambda src, dst, **more: converters.export(src, "item", dst, **more), "out.npy"),
}


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_result_is_as_private_as_its_source_and_as_what_it_replaces(writer, mode, source, tmp_path):
    write, name = WRITERS[writer]
    chmod_files(source, mode)
    write(source, tmp_path / name)
    assert modes(tmp_path / name) == {mode}
    write(write_dcp(tmp_path / "public", {TABLE: rand(32, 4)}), tmp_path / name, overwrite=True)
    assert modes(tmp_path / name) == {mode}


@pytest.mark.parametrize("name", ["out", "out.pt"])
def test_a_private_result_is_closed_while_it_is_written(name, source, tmp_path):
    source.chmod(0o700)
    seen = set()

    def look(done, total):
        for path in (*tmp_path.glob("out"), *tmp_path.glob(".ckpt-*-file")):
            seen.add(path.stat().st_mode & 0o077)

    converters.convert(source, tmp_path / name, workers=1, progress=look)
    assert seen == {0}


def test_private_rows_make_a_private_result(source, tmp_path):
    converters.export(source, "item", tmp_path / "rows.npy")
    (tmp_path / "rows.npy").chmod(0o600)
    converters.convert(source, tmp_path / "out", set={"item": tmp_path / "rows.npy"})
    assert modes(tmp_path / "out") == {0o600}


def test_a_private_side_file_run_and_save_stay_private(tmp_path):
    step = tmp_path / "run/step-1"
    ckpt.save(step, {"w": rand(4)})
    put(step, "settings.json")
    (step / "settings.json").chmod(0o600)
    ckpt.sync(step, tmp_path / "one")
    assert modes(tmp_path / "one/settings.json") == {0o600} and modes(tmp_path / "one/.metadata") == {0o644}
    (tmp_path / "run").chmod(0o700)
    ckpt.sync(tmp_path / "run", tmp_path / "copy")
    assert modes(tmp_path / "copy/step-1") == {0o600}
    ckpt.save(tmp_path / "copy/step-1", {"w": rand(4)}, overwrite=True)
    assert modes(tmp_path / "copy/step-1") == {0o600}


@pytest.mark.parametrize("lost", ["__0_*", ".metadata", "*.index.json", "model-00001-*"])
def test_a_checkpoint_that_has_lost_a_file_is_replaced_only_when_asked(lost, source, tmp_path):
    old = write_dcp(tmp_path / "old", {TABLE: rand(8, 4), "w": rand(8)})
    target = tmp_path / "out"
    if lost in ("__0_*", ".metadata"):
        converters.reshard(old, target, ckpt.Topology(2), sharding=["row_wise"])
    else:
        converters.convert(old, target, max_shard_size=32)
    min(target.glob(lost)).unlink()
    before = stock.snapshot(target)
    for job in (*JOBS.values(), lambda _, dst: ckpt.save(dst, {"w": rand(2)})):
        with pytest.raises(ckpt.CheckpointError, match="already exists"):
            job(source, target)
        assert stock.snapshot(target) == before
    converters.convert(source, target, overwrite=True)
    assert ckpt.diff(source, target).equal


@pytest.mark.parametrize("is_whole", [True, False])
@pytest.mark.parametrize("job", JOBS)
def test_overwrite_takes_the_old_state_and_nothing_else(job, is_whole, source, tmp_path):
    target = write_dcp(tmp_path / "out", {TABLE: rand(8, 4)})
    if not is_whole:
        (target / "__0_0.distcp").unlink()
    write_dcp(target / "dataloader", {"position": 3})
    state = [DUMP, "dataloader_state.json", "extra.pt", "plan"]
    others = ["notes.txt", "rank0.log", ".git/state", "checkpoint-5/optimizer.pt", f"checkpoint-5/{DUMP}"]
    put(target, *state, *others)
    put(tmp_path, "elsewhere/query_emb_keys.rank_0.world_size_1")
    (target / "dynamicemb/model.other").symlink_to(tmp_path / "elsewhere")
    result = JOBS[job](source, target, overwrite=True)
    assert not any((target / name).exists() for name in (*state, "dataloader", "dynamicemb"))
    assert all((target / name).exists() for name in others) and os.listdir(tmp_path / "elsewhere")
    assert any("belonged to the old checkpoint" in note.message for note in result.notes)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_result_that_does_not_fit_is_refused_before_it_is_written(writer, source, tmp_path, monkeypatch):
    write, name = WRITERS[writer]
    monkeypatch.setattr(LocalStore, "free_bytes", lambda store, path: 1000)
    for dry_run in (True, False):
        with pytest.raises(ckpt.CheckpointError, match="its disk has 1000 B free"):
            write(source, tmp_path / name, dry_run=dry_run)
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize(("rows", "target", "cause"), [(4 * 10**12, "out", "free"), (10**14, "memory://out", "limit")])
def test_a_hopeless_resize_is_refused(rows, target, cause, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ckpt.CheckpointError, match=cause):
        converters.convert(source, target, resize={"item": rows})
