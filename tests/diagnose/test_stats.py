"""`stats`, and the options that `diff` shares with it."""

import numpy as np
import pytest
import torch

import ckpt
import converters
from tests.dynamic import dumps
from tests.stock import FIXTURES, cut, flip, rand, read_dcp, write_dcp

USER = "model.ebc.embedding_bags.user.weight"
ITEM = "model.ebc.embedding_bags.item.weight"
MOMENTUM = "optim.state.ebc.embedding_bags.user.weight.user.momentum1"
ROWS = 30_000


def state(dtype=torch.float32):
    user = (rand(ROWS, 16) * torch.logspace(-2, 1, ROWS)[:, None]).to(dtype)
    user[[3, 20_000]] = 0
    momentum = torch.ones(2, ROWS)
    momentum[:, 100:350] = 0
    momentum[0, 400] = 0  # trained in its other block
    others = {
        "model.head.weight": rand(4, 4),
        "model.mask": torch.full((2, 2), -torch.inf),
        "loss": torch.tensor(torch.nan),
    }
    return {USER: user, MOMENTUM: momentum.flatten(), ITEM: rand(10, 4), **others}


def write(folder, tensors):
    return write_dcp(folder, {**tensors, USER: cut(tensors[USER], 1, [8, 8])})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_rows_are_counted(tmp_path, run, dtype):
    tensors = state(dtype)
    report = ckpt.stats(write(tmp_path / "a", tensors), memory="1MiB")
    user, item = sorted(report.tables, key=lambda table: -table.rows)
    assert report.ok
    assert (user.zero_rows, user.untrained_rows, user.non_finite_rows, item.untrained_rows) == (2, 250, 0, None)
    norms = tensors[USER].double().norm(dim=1)
    norms = norms[norms > 0]
    assert [user.min_norm, user.mean_norm, user.max_norm] == pytest.approx(
        [norms.min().item(), norms.mean().item(), norms.max().item()], 1e-5
    )
    edges = [0, *(one.low for one in user.histogram[1:]), np.inf]
    assert [one.rows for one in user.histogram] == pytest.approx(np.histogram(norms, edges)[0].tolist(), abs=1)
    assert {(one.key, one.is_weight) for one in report.non_finite} == {("model.mask", False), ("loss", False)}
    assert "250 never trained" in run("stats", tmp_path / "a").stdout


def test_rows_that_are_not_finite_are_named(tmp_path, run):
    tensors = state()
    bad = [5, *range(25_000, 25_020)]
    tensors[USER][bad, 15] = torch.tensor([torch.inf, *[torch.nan] * 20])
    tensors[USER][6] = 1e30  # its square is not finite, and that of the next is zero
    tensors[USER][7] = 1e-30
    source = write(tmp_path / "a", tensors)
    (user,) = run("stats", source, "--include", "user", "--memory", "1MiB", "--json", code=1)["tables"]
    assert (user["non_finite_rows"], user["non_finite_ids"], user["zero_rows"]) == (21, bad[:10], 2)
    assert [user["min_norm"], user["max_norm"]] == pytest.approx([4e-30, 4e30], rel=1e-5, abs=0)
    run("stats", source, "--include", "item")
    assert "Did you mean 'item'" in run("stats", source, "--include", "items", code=2).output


@pytest.mark.parametrize(
    ("key", "value", "is_weight"),
    [("model.head.weight", torch.inf, True), ("model.token", torch.nan, True), (MOMENTUM, torch.nan, False)],
)
def test_a_dense_weight_fails_it_and_is_refused_by_quantize(tmp_path, run, key, value, is_weight):
    tensors = {**state(), "model.token": rand(3)}
    tensors[key].view(-1)[1] = value
    source = write(tmp_path / "a", tensors)
    assert key in run("stats", source, code=int(is_weight)).stdout
    output = run("convert", source, tmp_path / "b.safetensors", "--quantize", "int8", code=int(is_weight)).output
    assert (f"NaN or infinity in {key}" in output) == is_weight
    assert (tmp_path / "b.safetensors").exists() != is_weight


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantized_table_has_the_norms_of_its_values(tmp_path, bits):
    source = write(tmp_path / "a", state())
    converters.convert(source, tmp_path / "b.safetensors", quantize=f"int{bits}")
    before, after = (ckpt.stats(path, include="user").tables[0] for path in (source, tmp_path / "b.safetensors"))
    assert after.zero_rows == 2
    assert after.mean_norm == pytest.approx(before.mean_norm, rel=0.01)


def test_a_table_whose_bits_are_unknown_is_named_and_the_others_are_read(tmp_path):
    halves = torch.ones(10, 1, dtype=torch.float16)
    quantized = {ITEM: torch.ones(10, 4, dtype=torch.uint8), f"{ITEM}_qscale": halves, f"{ITEM}_qbias": halves / 0}
    report = ckpt.stats(write(tmp_path / "a", {**state(), **quantized}))
    assert [table.key for table in report.tables] == [USER]
    assert [(note.kind, note.key) for note in report.notes] == [("unchecked", ITEM)]
    assert not report.ok


def test_a_managed_collision_table_names_raw_ids(tmp_path):
    saved = read_dcp(FIXTURES / "torcheasyrec-1.3" / "model.ckpt-16" / "model")
    own = {key.rpartition(".")[2]: tensor for key, tensor in saved.items() if "user_id_emb" in key}
    own["weight"][own["_mch_remapped_ids_mapping"][100]] = torch.nan
    by_rank = {key: cut(tensor, 0, [96, 96]) if tensor.shape[:1] == (192,) else tensor for key, tensor in saved.items()}
    (table,) = ckpt.stats(write_dcp(tmp_path / "a", by_rank), include="user_id_emb").tables
    assert table.non_finite_ids == [own["_mch_sorted_raw_ids"][100]]


def test_a_dynamic_table_names_its_keys(tmp_path):
    table = dumps.arrays()
    table["emb_values"][7] = np.nan
    table["emb_opt_values"][:5] = 0
    (found,) = ckpt.stats(dumps.write_dump(tmp_path / "dynamicemb" / "model.ec", table, 3).parent).tables
    assert (found.rows, found.untrained_rows, found.non_finite_ids) == (200, 5, [table["emb_keys"][7]])


def test_include_leaves_a_dynamic_table_out(tmp_path, run):
    plain = write(tmp_path / "a", state())
    step = write(tmp_path / "b", state())
    dumps.write_dump(step / "dynamicemb" / "model.ec", dumps.arrays(), 2)
    name = ckpt.inspect(step).dynamic_tables[0].table.rpartition(".")[2]
    assert ckpt.diff(plain, step, include="user").equal
    assert len(ckpt.diff(plain, step, include=name).only_in_b) == 1
    assert [len(ckpt.stats(step, include=one).tables) for one in ((), "user", name)] == [3, 1, 1]
    assert "is a dynamic table" in run("convert", step, tmp_path / "c", "--resize", f"{name}=5", code=2).stderr


def test_damage_is_no_statistic(tmp_path, run):
    tensors = state()
    source = write(tmp_path / "a", tensors)
    flip(next(source.glob("__0_*")), tensors[USER][9, :8].numpy().tobytes())
    assert "CRC" in run("stats", source, code=1).output


def test_diff_gives_the_relative_change_of_included_keys(tmp_path, run):
    tensors = state()
    a = write(tmp_path / "a", tensors)
    changed = tensors[USER].clone()
    changed[-50:] *= 1.5
    b = write(tmp_path / "b", {**tensors, USER: changed, "model.head.weight": rand(4, 4, seed=1), "new": rand(1)})
    report = ckpt.diff(a, b, include="user", memory="1MiB")
    (difference,) = report.differences
    assert (report.keys, report.only_in_b, difference.rows) == (2, [], 50)
    relative = (changed - tensors[USER]).norm() / tensors[USER].norm()
    assert difference.relative == pytest.approx(relative.item(), rel=1e-4)
    run("diff", a, b, "--include", "item", "--include", "optim")
    assert "new: only in B" in run("diff", a, b, "--include", "new", code=1).stdout
    run("diff", a, b, "--include", "nothing", code=2)
