"""No job takes one rank's values for those of all, where the ranks' files differ."""

import pytest
import torch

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
