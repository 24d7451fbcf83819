"""The 2D strategy FULLY_SHARDED, with TorchRec's own kernels, which free and gather their weights in each step."""

import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec import EmbeddingCollection, EmbeddingConfig
from torchrec.distributed import sharding_plan as sp
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.types import ShardingPlan

import ckpt
import converters
from ckpt import Topology
from tests import jobs
from tests.fully_sharded import fully_sharded
from tests.jobs import Spec
from tests.releases import needs_torchrec

pytestmark = [pytest.mark.slow, needs_torchrec("1.5", "the 2D strategy FULLY_SHARDED")]


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


class Wrapper:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return {"model": self.model.state_dict(), "optim": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optim"])


def as_objects(model, optimizer):
    return {"job": {"model": model, "optim": optimizer}}


def as_wrapper(model, optimizer):
    return {"job": Wrapper(model, optimizer)}


def as_state_dicts(model, optimizer):
    return {"job": Wrapper(model, optimizer).state_dict()}


ROUTES = (as_objects, as_wrapper, as_state_dicts)


def load(path, route, model, optimizer):
    state = route(model, optimizer)
    ckpt.load(path, state)
    if route is as_state_dicts:
        Wrapper(model, optimizer).load_state_dict(state["job"])


def assert_holds(job, want):
    torch.testing.assert_close(jobs.truth(*job), want, rtol=0, atol=0)


def kernels_of(model):
    return [kernel for lookup in model.module.sparse._lookups for kernel in getattr(lookup, "_emb_modules", [])]


def resume(spec, path):
    with fully_sharded() as strategy:
        job = jobs.build(spec, **strategy)
        ckpt.save(path / "untrained", as_objects(*job))
        jobs.train(*job, [0, 1])
        saved = jobs.truth(*job)
        for route in ROUTES:
            ckpt.save(path / route.__name__, route(*job))
        jobs.train(*job, [2, 3], sync=False)
        unbroken = jobs.truth(*job)

        # The first load comes before any step, and the others go into memory that has been freed and gathered.
        # Both jobs train equally long before those, since DDP sums in another order in its first step.
        resumed = jobs.build(spec, seed=7, **strategy)
        ckpt.load(path / "untrained", as_objects(*resumed))
        jobs.train(*resumed, [0, 1])
        assert_holds(resumed, saved)
        jobs.train(*resumed, [5])
        for route in ROUTES:
            load(path / route.__name__, route, *resumed)
            assert_holds(resumed, saved)
            jobs.train(*resumed, [2, 3], sync=False)
            assert_holds(resumed, unbroken)


@pytest.mark.parametrize(
    "spec",
    [
        Spec(2, 1),
        long(Spec(2, 1, module="pea")),
        long(Spec(3, 1, module="ebc")),  # the weights do not divide by three, so TorchRec pads them
        long(Spec(4, 2, inter_host=True, module="vle")),
    ],
    ids=str,
)
def test_a_resumed_job_equals_an_unbroken_one(tmp_path, spec):
    spec.run(resume, tmp_path)


def save_while_training(spec, path):
    with fully_sharded() as strategy, warnings.catch_warnings():
        warnings.simplefilter("ignore", ckpt.CheckpointWarning)
        model, optimizer = job = jobs.build(spec, **strategy)
        means = []
        for step in range(3):
            jobs.train(*job, [step], sync=False)
            parent = path / str(step - 1) if step else None
            saving = ckpt.async_save(path / str(step), as_objects(*job), parent=parent)
            model.sync()
            means.append(jobs.truth(*job))
            output = model(jobs.batch(9)[0])  # frees the tables under the running save
            assert "diverged" in {note.kind for note in saving.result().notes}
            output.sum().backward()
        for step, mean in enumerate(means):
            ckpt.load(path / str(step), as_objects(model, optimizer))
            assert_holds(job, mean)


@pytest.mark.parametrize("spec", [Spec(2, 1), long(Spec(4, 2, module="ebc"))], ids=str)
def test_background_saves_and_deltas_hold_the_mean_of_their_step(tmp_path, spec):
    spec.run(save_while_training, tmp_path)


def there_and_back(_, spec, path):
    flat = jobs.build(replace(spec, group=None))
    jobs.train(*flat, [0, 1])
    ckpt.save(path / "1d", as_objects(*flat))
    if dist.get_rank() == 0:
        converters.reshard(path / "1d", path / "for-2d", Topology(spec.world, sharding_group_size=spec.group))
    dist.barrier()
    with fully_sharded() as strategy:
        job = jobs.build(spec, seed=7, **strategy)
        for source in ("1d", "for-2d"):
            ckpt.load(path / source, as_objects(*job))
            jobs.assert_follows(jobs.truth(*job), jobs.truth(*flat))
            jobs.train(*job, [2])
        ckpt.save(path / "2d", as_objects(*job))
    ckpt.load(path / "2d", as_objects(*flat))
    jobs.assert_follows(jobs.truth(*flat), jobs.truth(*job))


@pytest.mark.parametrize("spec", [Spec(2, 1, module="ebc"), long(Spec(4, 2, sharding={"cw": [16, 16]}))], ids=str)
def test_from_1d_and_back(tmp_path, spec):
    Spec(spec.world).run(there_and_back, spec, tmp_path)


def assert_refused(path, state):
    for call, name in [(ckpt.save, "refused"), (ckpt.async_save, "refused"), (ckpt.load, "step-1")]:
        with pytest.raises(ckpt.CheckpointError, match=r"memory is freed"):
            call(path / name, state)


def middle_of_a_step(spec, path):
    with fully_sharded() as strategy:
        model, _ = job = jobs.build(spec, **strategy)
        ckpt.save(path / "step-1", as_objects(*job))
        taken_before = as_state_dicts(*job)
        features, _ = jobs.batch(0)

        output = model(features)
        for state in (as_objects(*job), as_wrapper(*job), taken_before):
            assert_refused(path, state)
        with ckpt.CheckpointManager(path) as manager, pytest.raises(ckpt.CheckpointError, match="middle of a step"):
            manager.load(as_objects(*job))
        output.sum().backward()

        pending = model.module.sparse(features)  # nothing is freed yet, but the backward pass would undo a load
        assert_refused(path, as_objects(*job))
        with pytest.raises(ckpt.CheckpointError, match="middle of a step"):
            ckpt.load(path / "step-1", taken_before)
        sum(pending[f"f_{name}"].sum() for name in jobs.TABLES).backward()

        model.sync()
        model.eval()
        model(features)
        ckpt.save(path / "step-2", {"job": {"model": model}}, on_divergence="first")
        with ckpt.CheckpointManager(path) as manager:
            assert manager.steps() == [1, 2]


@pytest.mark.parametrize("spec", [Spec(2, 1), long(Spec(2, 1, module="vle")), long(Spec(4, 2, module="ebc"))], ids=str)
def test_the_middle_of_a_step_is_refused_and_training_goes_on(tmp_path, spec):
    spec.run(middle_of_a_step, tmp_path)


def sequences(spec, path):
    def build(seed):
        table = EmbeddingConfig(103, 4, "rw", feature_names=["f_rw"])
        model = torch.nn.ModuleDict({"sparse": EmbeddingCollection([table], device=torch.device("meta"))})
        sharder = EmbeddingCollectionSharder()
        plan = jobs.plan_for(spec, model.sparse, sharder, {"rw": sp.row_wise()})
        return jobs.shard(spec, model, ShardingPlan({"sparse": plan}), [sharder], seed, **strategy)

    def look_up(model):
        return model.module.sparse(jobs.batch(0)[0])["f_rw"].values()

    with fully_sharded() as strategy:
        saved, loaded = build(0), build(7)
        look_up(saved).sum().backward()
        saved.sync()
        ckpt.save(path / "step-1", as_objects(saved, saved.fused_optimizer))
        ckpt.load(path / "step-1", as_objects(loaded, loaded.fused_optimizer))
        assert torch.equal(look_up(loaded), look_up(saved))
        assert_refused(path, as_objects(loaded, loaded.fused_optimizer))


def test_an_embedding_collection(tmp_path):
    Spec(2, 1).run(sequences, tmp_path)


def stashed(spec, path):
    model, _ = job = jobs.build(spec)
    ckpt.save(path / "step-1", as_objects(*job))
    kernel = kernels_of(model)[0].emb_module
    kernel.lxu_cache_weights = torch.ones(4, 4)
    for tensor in (kernel.lxu_cache_weights, kernel.weights_host):
        nbytes = tensor.untyped_storage().nbytes()
        if dist.get_rank() == 1:
            tensor.untyped_storage().resize_(0)
        with mock.patch.object(kernel, "flush") as flush:
            assert_refused(path, as_objects(*job))
        assert dist.get_rank() == 0 or not flush.called
        tensor.untyped_storage().resize_(nbytes)


def test_a_kernel_that_one_rank_has_stashed_is_refused_on_all_before_any_flush(tmp_path):
    Spec(2).run(stashed, tmp_path)
