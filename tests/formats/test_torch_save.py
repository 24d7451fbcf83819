"""Reading and writing `torch.save` files."""

import collections
import datetime
import os
import pathlib
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ckpt
import converters
from ckpt.core.errors import LimitError, NotACheckpointError, UnsupportedError
from tests import stock
from tests.formats.test_dcp import Settings, Trap
from tests.stock import FIXTURES, assert_same, bits, fixture_copy, rand, write_dcp

RANK_FIXTURES = sorted(folder.name for folder in FIXTURES.glob("ranks*"))


@pytest.mark.parametrize("name", ["dcp-torch2.13", "torchsave-torch2.13", "snapshot-torch2.13"])
def test_plain_values_reach_a_torch_file(name, tmp_path):
    converters.convert(fixture_copy(FIXTURES / name, tmp_path / "in")[0], tmp_path / "a.pt")
    loaded = torch.load(tmp_path / "a.pt", weights_only=True)
    assert loaded["optim"]["param_groups"] == [{"lr": 0.1, "betas": (0.9, 0.99), "params": [0]}]
    assert loaded.get("progress", loaded)["step"] == 42


def test_what_weights_only_refuses_is_named(tmp_path):
    state = {"day": datetime.date(2020, 1, 2), "own": Settings(1), "loss": np.float64(0.5), "w": rand(2)}
    result = converters.convert(write_dcp(tmp_path / "a", state), tmp_path / "a.pt")
    assert [(n.kind, n.key) for n in result.notes] == [("dropped", "day"), ("dropped", "own"), ("changed", "loss")]
    assert_same(torch.load(tmp_path / "a.pt", weights_only=True), {"loss": 0.5, "w": rand(2)})
    torch.save(state, tmp_path / "b.pt")
    converters.convert(tmp_path / "b.pt", tmp_path / "b", allow=[Settings])
    assert stock.read_dcp(tmp_path / "b")["own"].value == 1


@pytest.mark.parametrize("zipped", [True, False])
def test_a_torch_file_is_never_executed(tmp_path, run, zipped):
    torch.save({"x": Trap(tmp_path / "ran")}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    assert "posix.mkdir" in run("inspect", tmp_path / "a.pt", code=1).stderr and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", RANK_FIXTURES)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_missing_rank_file_is_named(name, rank, tmp_path, run):
    source, _ = fixture_copy(FIXTURES / name, tmp_path / "in")
    (source / f"rank{rank}.pt").unlink()
    assert f"lacks rank{rank}.pt" in run("convert", source, tmp_path / "a.pt", code=1).stderr


def test_rank_files_by_any_name_and_beside_others(tmp_path, run):
    source, want = fixture_copy(FIXTURES / "ranks_torchrec-torch2.13", tmp_path / "in")
    for rank in (0, 1):
        os.rename(source / f"rank{rank}.pt", source / f"step5-part{rank + 9}")
    torch.save({"lr": 1}, source / "schedule.pt")
    assert "schedule.pt" in run("convert", source, tmp_path / "a.safetensors").stderr
    assert_same(load_file(tmp_path / "a.safetensors"), want)
    for rank in (0, 1):
        shutil.copy(source / f"step5-part{rank + 9}", source / f"step6-part{rank + 9}")
    assert "several checkpoints" in run("inspect", source, code=1).stderr
    run("diff", source / "step6-part10", tmp_path / "a.safetensors")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_pickle_protocol(tmp_path, run, protocol, zipped):
    values = {
        "größe 漢": (range(3), collections.defaultdict(list, a=[1]), pathlib.PureWindowsPath("C:/runs"), {1}, b"\xff"),
        "numbers": (np.float32(1.5), np.int64(3), np.str_(""), bytearray(b"x"), datetime.time(1), 2j),
        "version": torch.__version__,
    }
    arrays = (np.arange(6).reshape(2, 3), np.arange(6.0).reshape(2, 3).T, np.arange(24).reshape(2, 3, 4).swapaxes(0, 1))
    tensors = {"w": rand(3, 2).t(), "p": torch.nn.Parameter(rand(2)), "small": rand(4).to(torch.float8_e5m2)}
    state = {**values, **tensors, "arrays": arrays}
    torch.save(state, tmp_path / "a.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    run("verify", tmp_path / "a.pt")
    opened = dict(ckpt.open(tmp_path / "a.pt"))
    assert [bits(array) for array in opened.pop("arrays")] == [bits(array) for array in arrays]
    assert_same(opened, {**values, **tensors})


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("comment", [b"", b"run 7", b"x" * 60000], ids=len)
def test_a_file_that_was_zipped_again(tmp_path, run, compression, comment):
    state = {"table": rand(9000, 40), "wide": rand(40, 900).t(), "zeros": torch.zeros(1 << 20), "pair": (rand(2), 1)}
    torch.save(state, tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as old, zipfile.ZipFile(tmp_path / "b.pt", "w", compression) as new:
        new.comment = comment
        new.writestr("a/", b"")
        for name in old.namelist():
            new.writestr(name, old.read(name))
        new.writestr("__MACOSX/data.pkl", b"not the pickle")
    run("verify", tmp_path / "b.pt")
    run("reshard", tmp_path / "b.pt", tmp_path / "out", "--world-size", 2, "--memory", "1MiB")
    run("diff", tmp_path / "a.pt", tmp_path / "out")
    run("sync", tmp_path / "b.pt", tmp_path / "c.pt")
    assert (tmp_path / "c.pt").read_bytes() == (tmp_path / "b.pt").read_bytes()
    assert bits(ckpt.open(tmp_path / "b.pt")["table"][8000:]) == bits(state["table"][8000:])


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        (["a.npy", "b.npy"], "numpy .npz"),
        (["metadata.json", "config.json", "model.weights.h5"], "Keras"),
        (["project/data.pkl", "project/notes.txt"], "holds project/data.pkl, project/notes.txt"),
        (["m/data.pkl", "m/constants.pkl", "m/version"], "TorchScript"),
    ],
)
def test_another_zip_is_named_for_what_it_is(tmp_path, names, kind):
    with zipfile.ZipFile(tmp_path / "a.bin", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, b"content")
    with pytest.raises(NotACheckpointError, match=kind):
        ckpt.open(tmp_path / "a.bin")


UNSUPPORTED = {
    "quantized": lambda: torch.quantize_per_tensor(torch.eye(2), 0.1, 0, torch.qint32),
    "nested": lambda: torch.nested.nested_tensor([rand(2), rand(3)]),
    "nested tensor": lambda: torch.nested.nested_tensor([rand(2), rand(3)], layout=torch.jagged),
    "complex32": lambda: torch.zeros(2, dtype=torch.complex32),
    "objects": lambda: np.array([{}, None]),
    "storage": lambda: rand(2).untyped_storage(),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("kind", UNSUPPORTED)
def test_an_unsupported_entry_is_named_and_can_be_left_out(tmp_path, run, kind, zipped):
    torch.save({"odd": UNSUPPORTED[kind](), "w": rand(3)}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    run("inspect", tmp_path / "a.pt")
    assert kind in run("verify", tmp_path / "a.pt").output
    for name in ("dcp", "b.pt"):
        with pytest.raises(UnsupportedError, match=f"'odd'.*{kind}.*--exclude"):
            converters.convert(tmp_path / "a.pt", tmp_path / name)
    converters.convert(tmp_path / "a.pt", tmp_path / "b.pt", exclude=["odd"])
    assert_same(torch.load(tmp_path / "b.pt"), {"w": rand(3)})


@pytest.mark.parametrize("allow", [[], ["torch._utils._rebuild_sparse_tensor", "torch.serialization._get_layout"]])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_sparse_tensor_is_carried_as_a_value(tmp_path, zipped, allow):
    torch.save({"odd": torch.eye(2).to_sparse()}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    converters.convert(tmp_path / "a.pt", tmp_path / "dcp", allow=allow)
    assert converters.convert(tmp_path / "dcp", tmp_path / "b.pt", allow=allow).exact
    loaded = torch.load(tmp_path / "b.pt", weights_only=True)["odd"]
    assert loaded.is_sparse and torch.equal(loaded.to_dense(), torch.eye(2))
    with pytest.raises(UnsupportedError, match=r"'odd'.*sparse.*ckpt\.load"):
        ckpt.open(tmp_path / "a.pt")["odd"]


def nested(depth):
    return {"w": rand(2)} if depth == 0 else {"in": nested(depth - 1)}


def doubled(times):
    return [0] if times == 0 else [doubled(times - 1)] * 2


def circular():
    state = {"w": rand(2)}
    state["self"] = state
    return state


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: {"w": torch.ones((1,) * 33)}, LimitError, "'w' in .*a.pt has 33 dimensions"),
        (lambda: {"w": torch.ones(1).expand(1 << 51)}, LimitError, "'w' in .*a.pt has .* elements"),
        (lambda: nested(120), LimitError, "100 levels"),
        (lambda: {"w": doubled(40)}, LimitError, "repeated references"),
        (circular, UnsupportedError, "contains itself"),
        (lambda: {"w": torch.ones(2, device="meta")}, UnsupportedError, "'w'.*meta device"),
    ],
)
def test_a_sound_file_is_refused_by_its_true_cause(tmp_path, make, error, cause):
    torch.save(make(), tmp_path / "a.pt")
    with pytest.raises(error, match=cause) as caught:
        ckpt.open(tmp_path / "a.pt")
    assert "damaged" not in str(caught.value) and "Restore" not in str(caught.value)


def test_a_long_list_and_shared_references_open(tmp_path):
    shared = {"lr": [0.1, 0.2]}
    torch.save({"seen": [None] * 5_000_001, "a": shared, "b": shared}, tmp_path / "a.pt", pickle_protocol=4)
    opened = ckpt.open(tmp_path / "a.pt")
    assert list(opened) == ["seen", "a.lr", "b.lr"]
    assert opened["a.lr"] == opened["b.lr"] == [0.1, 0.2]


def test_several_saves_in_one_stream_are_not_damage(tmp_path):
    with open(tmp_path / "a.pt", "wb") as file:
        for seed in range(2):
            torch.save({"w": rand(2, seed=seed)}, file, _use_new_zipfile_serialization=False)
    with pytest.raises(UnsupportedError, match="several saves"):
        ckpt.open(tmp_path / "a.pt")
