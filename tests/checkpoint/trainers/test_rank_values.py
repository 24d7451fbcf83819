"""No job takes one rank's values for those of all, where the ranks' files differ."""

import pytest
import torch
from torch import nn

import ckpt
import converters

KEY = "model_state_dict.dense.weight"


def write_step(folder, values, widths=(2, 2)):
    (folder / "torch_module").mkdir(parents=True)
    for rank, (value, width) in enumerate(zip(values, widths)):
        model = {"dense.weight": torch.full((width, 3), value), "norm.weight": torch.ones(3)}
        state = {"model_state_dict": model, "optimizer_state_dict": {"seed": rank}}
        torch.save(state, folder / f"torch_module/model.{rank}.pth")
    return folder


@pytest.fixture
def step(tmp_path):
    return write_step(tmp_path / "step", [1.0, 2.0])


def test_each_rank_keeps_its_file(step, tmp_path):
    converters.reshard(step, tmp_path / "resharded", ckpt.Topology(2))
    converters.convert(step, tmp_path / "converted")
    for name in ("resharded", "converted"):
        for rank in range(2):
            state = torch.load(tmp_path / name / f"torch_module/model.{rank}.pth")
            assert state["model_state_dict"]["dense.weight"].unique().item() == rank + 1
            assert state["optimizer_state_dict"] == {"seed": rank}
        assert ckpt.diff(step, tmp_path / name).equal and ckpt.verify(tmp_path / name).ok


@pytest.mark.parametrize("to", ["dcp", "torch", "safetensors"])
def test_other_formats_keep_the_copies(step, tmp_path, to):
    converters.convert(step, tmp_path / "out", to=to)
    assert ckpt.diff(step, tmp_path / "out", include=[KEY]).equal
    assert not ckpt.diff(write_step(tmp_path / "other", [1.0, 3.0]), tmp_path / "out", include=[KEY]).equal


def test_diff_sees_every_rank(step, tmp_path):
    found = ckpt.diff(step, write_step(tmp_path / "other", [1.0, 3.0]))
    assert [difference.key for difference in found.differences] == [f"ckpt_ranks.rank_1.{KEY}"]
    assert not ckpt.diff(step, write_step(tmp_path / "alike", [1.0, 1.0])).equal


def test_another_world_size_is_refused(step, tmp_path):
    with pytest.raises(ckpt.CheckpointError, match=r"different values of .*dense\.weight"):
        converters.reshard(step, tmp_path / "out", ckpt.Topology(3))
    converters.convert(step, tmp_path / "dcp", to="dcp")
    for source in (step, tmp_path / "dcp"):
        state = {"model_state_dict": {"dense.weight": torch.zeros(2, 3), "norm.weight": torch.zeros(3)}}
        with pytest.raises(ckpt.CheckpointError, match=r"different values of .*dense\.weight"):
            ckpt.load(source, state)
        assert not state["model_state_dict"]["norm.weight"].any()


def test_different_shapes_are_refused(tmp_path):
    step = write_step(tmp_path / "step", [1.0, 2.0], widths=(2, 1))
    with pytest.raises(ckpt.CheckpointError, match="in different shapes"):
        converters.reshard(step, tmp_path / "out", ckpt.Topology(2))


def test_open_refuses_weights_and_warns_of_the_rest(step, caplog):
    opened = ckpt.open(step)
    with pytest.raises(ckpt.CheckpointError, match=r"different values of .*dense\.weight"):
        opened[KEY]
    assert opened["model_state_dict.norm.weight"][:].all() and not caplog.text
    assert opened["optimizer_state_dict.seed"] == 0 and "lowest rank's" in caplog.text


def test_stats_sees_every_rank(step, tmp_path):
    assert ckpt.stats(step).ok
    assert not ckpt.stats(write_step(tmp_path / "other", [1.0, float("nan")])).ok


def test_a_matrix_of_any_name_is_not_cut_down(tmp_path):
    (tmp_path / "torch_module").mkdir()
    for rank in range(2):
        state = {"model_state_dict": {"w1": torch.full((2, 2), float(rank))}, "optimizer_state_dict": None}
        torch.save(state, tmp_path / f"torch_module/model.{rank}.pth")
    with pytest.raises(ckpt.CheckpointError, match=r"different values of .*w1"):
        ckpt.load(tmp_path, {"model_state_dict": {"w1": torch.zeros(2, 2)}})


@pytest.mark.slow
def test_serving_refuses_the_weights_that_it_takes(step, tmp_path):
    converters.convert(step, tmp_path / "dcp", to="dcp")
    for source in (step, tmp_path / "dcp"):
        model = nn.ModuleDict({"norm": nn.LayerNorm(3, bias=False)})
        with pytest.warns(ckpt.CheckpointWarning, match="Nothing in the model takes"):
            ckpt.serving.load_model(model, source, prefix="model_state_dict", strict=False)
        model["dense"] = nn.Linear(3, 2, bias=False)
        with pytest.raises(ckpt.CheckpointError, match=r"different values of .*dense\.weight"):
            ckpt.serving.load_model(model, source, prefix="model_state_dict")
