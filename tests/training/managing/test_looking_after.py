"""NaN, metrics and the best step, in the manager, `prune`, `sync` and `ls`."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection

import ckpt
import converters
from ckpt.core.arrays import dtype_named, is_finite
from tests import jobs

TABLE = "model.ebc.embedding_bags.user.weight"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.ebc = EmbeddingBagCollection(jobs.configs({"user": (4000, 8)}))
        self.head = nn.Linear(8, 1)
        self.token = nn.Parameter(torch.zeros(3))
        self.register_buffer("attention_bias", torch.full((2, 2), -torch.inf))

    @property
    def table(self):
        return self.ebc.embedding_bags["user"].weight.data


def save(manager, step, model, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ckpt.CheckpointWarning)
        report = manager.save(step, {"model": model, "best_loss": torch.tensor(torch.inf)}, **options)
    assert bool(report.non_finite) == any("NaN" in str(warning.message) for warning in caught)
    return report.non_finite


def steps_in(root):
    return [step.step for step in ckpt.ls(root).steps]


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "float8_e5m2"])
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_every_dtype_and_sign_is_found(name, value):
    largest = torch.finfo(getattr(torch, name)).max
    values = np.resize(np.array([largest, -largest, -0.0], dtype_named(name)), (700, 1001))
    assert is_finite(values)
    values[-1, -1] = value
    assert not is_finite(values)
    assert not is_finite(values[:, ::2])


@pytest.mark.parametrize("is_bare", [False, True])
@pytest.mark.parametrize("in_background", [False, True])
def test_weights_are_checked_and_masks_are_not(tmp_path, is_bare, in_background):
    model = Model()
    model.table[3999, 7] = torch.nan
    model.head.bias.data[0] = -torch.inf
    model.token.data[1] = torch.nan
    state = {"model": model.state_dict() if is_bare else model, "optim": torch.optim.SGD(model.parameters())}
    with pytest.warns(ckpt.CheckpointWarning, match="NaN or infinity"):
        report = ckpt.async_save(tmp_path / "a", state).result() if in_background else ckpt.save(tmp_path / "a", state)
    assert sorted(report.non_finite) == [TABLE, "model.head.bias", "model.token"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_every_block_is_checked_and_large_weights_are_finite(tmp_path, dtype):
    numel = (5 << 19) // dtype.itemsize + 3  # two and a half blocks
    state = {"large": nn.Parameter(torch.full((numel,), torch.finfo(dtype).max, dtype=dtype))}  # their sum is infinite
    for position, value in [(0, torch.nan), (numel // 2, torch.inf), (numel - 1, -torch.inf)]:
        state[f"at {position}"] = nn.Parameter(torch.zeros(numel, dtype=dtype))
        state[f"at {position}"].data[position] = value
    with pytest.warns(ckpt.CheckpointWarning, match="NaN or infinity"):
        report = ckpt.save(tmp_path / "a", state)
    assert set(report.non_finite) == state.keys() - {"large"}
    assert not ckpt.verify(tmp_path / "a").problems


@pytest.mark.parametrize(
    ("full_every", "kept", "after_pruning", "at_the_end"),
    [
        (None, [2, 7, 8], [2, 8], [8, 9]),
        (3, [1, 2, 7, 8], [1, 2, 7, 8], [7, 8, 9]),  # steps 1, 4 and 7 are whole, and a delta keeps its ancestors
        (100, [*range(1, 9)], [*range(1, 9)], [*range(1, 10)]),
    ],
    ids=["whole", "chains of 3", "one chain"],
)
def test_nan_does_not_cost_the_last_good_step(tmp_path, run, full_every, kept, after_pruning, at_the_end):
    model = Model()
    root = tmp_path / "run"
    with ckpt.CheckpointManager(root, max_to_keep=2, full_every=full_every, mirror=tmp_path / "mirror") as manager:
        assert [save(manager, step, model) for step in (1, 2)] == [[], []]
        model.table[5] = torch.nan
        assert [save(manager, step, model) for step in range(3, 9)] == [[TABLE]] * 6  # a delta has no such row
        manager.wait()
        assert steps_in(root) == steps_in(tmp_path / "mirror") == kept
        assert [line.split()[0] for line in run("ls", root).stdout.splitlines() if "NaN" not in line][-2] == "step-2"
        assert "NaN" in run("verify", root / "step-8").output

        run("sync", root, tmp_path / "copy", "--keep", 1)
        run("prune", root, "--keep", 1)
        assert steps_in(root) == steps_in(tmp_path / "copy") == after_pruning

        with pytest.warns(ckpt.CheckpointWarning, match="Step 8 holds NaN"):
            assert manager.load({"model": model}, step=8) == 8
        model.table[5] = 0
        assert save(manager, 9, model) == []
    assert steps_in(root) == at_the_end


@pytest.mark.parametrize("full_every", [None, 3])
def test_a_job_goes_on_from_the_good_step(tmp_path, full_every):
    model = Model()
    options = {"max_to_keep": 2, "full_every": full_every, "mirror": tmp_path / "mirror"}
    with ckpt.CheckpointManager(tmp_path / "run", **options) as manager:
        save(manager, 10, model)
        model.table[5] = torch.nan
        for step in (20, 30):
            save(manager, step, model)
    with ckpt.CheckpointManager(tmp_path / "run", **options) as manager:
        with pytest.warns(ckpt.CheckpointWarning) as caught:
            assert manager.load({"model": model, "new": 1}, strict=False) == 10
        assert "Step 30 is passed over: it holds NaN" in str(caught[0].message)
        assert manager.steps() == [10, 20, 30]  # to load changes nothing
        manager.save(20, {"model": model})
    for root in (tmp_path / "run", tmp_path / "mirror"):
        assert [step.step for step in ckpt.ls(root).steps if step.abandoned] == [20, 30]
        restarted = Model()
        assert ckpt.CheckpointManager(root).load({"model": restarted}) == 20
        assert torch.equal(restarted.table, model.table)


def test_a_mirrored_job_may_end_before_its_first_evaluation(tmp_path):
    manager = ckpt.CheckpointManager(tmp_path / "run", mirror=tmp_path / "mirror", max_to_keep=1, keep_best="max:auc")
    with pytest.warns(ckpt.CheckpointWarning, match="has the metric 'auc'"), manager:
        for step in (1, 2):
            manager.save(step, {"step": step}, metrics={"loss": 1})
    assert steps_in(tmp_path / "mirror") == [1, 2]


def test_a_conversion_keeps_the_record(tmp_path):
    model = Model()
    model.table[0] = torch.inf
    save(ckpt.CheckpointManager(tmp_path / "a"), 1, model, metrics={"auc": 0.5})
    step = tmp_path / "a" / "step-1"
    converters.reshard(step, tmp_path / "b" / "step-1", ckpt.Topology(2))
    converters.convert(step, tmp_path / "b" / "step-2", rename={"user": "person"})
    converters.convert(step, tmp_path / "b" / "step-3", exclude=["user"])
    steps = ckpt.ls(tmp_path / "b").steps
    assert [step.non_finite for step in steps] == [[TABLE], [TABLE.replace("user", "person")], []]
    assert [step.metrics for step in steps] == [{"auc": 0.5}] * 3


def test_the_best_step_stays_across_restarts(tmp_path, run):
    model = Model()
    root = tmp_path / "run"
    for step, auc in enumerate([0.5, torch.tensor(0.9), np.float32(0.75), float("nan"), None, 0.6], 1):
        manager = ckpt.CheckpointManager(root, max_to_keep=2, keep_best="max:auc")
        save(manager, step, model, metrics=None if auc is None else {"auc": auc, "loss": step})
    assert manager.steps() == [2, 5, 6]
    assert "auc=0.9 loss=2" in run("ls", root).stdout
    assert run("ls", root, "--json")["steps"][2]["metrics"] == {"auc": 0.6, "loss": 6}

    run("sync", root, tmp_path / "copy", "--keep", 1, "--keep-best", "max:auc")
    assert steps_in(tmp_path / "copy") == [2, 6]
    assert "Did you mean 'auc'" in run("prune", root, "--keep", 1, "--keep-best", "max:acu", code=1).output
    assert "max:METRIC" in run("prune", root, "--keep", 1, "--keep-best", "auc", code=2).output
    run("prune", root, "--keep", 1, "--keep-best", "min:loss")
    assert manager.steps() == [2, 6]


def test_a_job_prunes_before_its_first_evaluation(tmp_path):
    manager = ckpt.CheckpointManager(tmp_path, max_to_keep=1, keep_best="min:loss")
    for step in (1, 2):
        save(manager, step, Model())
    assert manager.steps() == [2]
    with pytest.warns(ckpt.CheckpointWarning, match="no step .* has the metric 'loss'"):
        manager.save(3, {"model": Model(), "best_loss": 0}, metrics={"val_loss": 1})
    assert manager.steps() == [2, 3]


def test_steps_are_listed_freshly_and_only_if_complete(tmp_path):
    evaluator = ckpt.CheckpointManager(tmp_path / "run")
    assert evaluator.steps() == []
    for step in (9, 10):
        save(ckpt.CheckpointManager(tmp_path / "run"), step, Model())
    assert evaluator.steps() == [9, 10]
    (tmp_path / "run" / "step-10" / ".metadata").unlink()
    assert evaluator.steps() == [9]


@pytest.mark.parametrize("metrics", [{"auc": "0.8"}, {"auc": torch.ones(2)}, {"auc": {"a": 1}}, {1: 1.0}, 0.8])
def test_other_metrics_are_refused_before_anything_is_written(tmp_path, metrics):
    with pytest.raises(ckpt.CheckpointError, match="metric"):
        ckpt.save(tmp_path / "a", {"step": 1}, metrics=metrics)
    assert not (tmp_path / "a").exists()


def _save_with_nan_on_the_last_rank(spec, path):
    model, optimizer = jobs.build(spec)
    if torch.distributed.get_rank() == spec.world - 1:
        jobs.pieces(model.state_dict()["sparse.embedding_bags.rw.weight"])[0][1][0, 0] = torch.nan
    return ckpt.save(path, {"model": model, "optim": optimizer}).non_finite


@pytest.mark.slow
@pytest.mark.parametrize("spec", [jobs.Spec(2), jobs.Spec(4, group=2)], ids=str)
def test_every_rank_hears_of_nan_in_one_shard(tmp_path, spec):
    found = spec.run(_save_with_nan_on_the_last_rank, tmp_path / "a")
    assert found == [["model.sparse.embedding_bags.rw.weight"]] * spec.world
