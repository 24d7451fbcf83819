"""`save` and `load` on real ranks."""

import contextlib
import os
import signal
import warnings
from dataclasses import dataclass, replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.distributed.train_pipeline import SparseDataDistUtil, StagedTrainPipeline
from torchrec.distributed.train_pipeline.pipeline_stage import PipelineStage
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage
from torchrec.streamable import Pipelineable

import ckpt
from samples.local_ranks import RankError
from samples.sharding_2d import rank_device
from tests import jobs, stock, zoo
from tests.jobs import Spec
from tests.releases import has_torchrec, with_collisions_in_2d

pytestmark = [pytest.mark.slow, pytest.mark.each_release]


def equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@dataclass
class Batch(Pipelineable):
    features: object
    label: torch.Tensor

    def to(self, device, non_blocking=False):
        return self

    def record_stream(self, stream):
        pass


class WithLoss(jobs.Model):
    def forward(self, batch):
        loss = nn.functional.mse_loss(super().forward(batch.features), batch.label)
        return loss, loss.detach()


def mean_in_rank_order(_, bucket):
    """DDP regroups its buckets after a process's first step, which changes the order of a sum over 3 or more ranks."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, bucket.buffer())
    future = torch.futures.Future()
    future.set_result(sum(parts) / len(parts))
    return future


class Loop:
    """A job with dense Adam and a schedule, driven plainly or by one of the two pipelines."""

    def __init__(self, spec, driver, seed):
        torch.manual_seed(seed)
        self.model, self.optimizer = jobs.build(replace(spec, dense="adam"), seed, WithLoss(spec.module))
        self.model._dmp_wrapped_module.register_comm_hook(None, mean_in_rank_order)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        self.state = {"model": self.model, "optim": self.optimizer, "schedule": self.schedule}
        self.pulled, self.pipeline, self.driver = 0, None, driver
        self.batches = iter(self.pull, None)
        if driver == "sparse":
            self.pipeline = TrainPipelineSparseDist(self.model, self.optimizer, rank_device())
        if driver == "staged":
            stream = torch.Stream(device=rank_device())
            util = SparseDataDistUtil(self.model, stream)
            copy = PipelineStage("copy", lambda batch: batch, stream)
            start = PipelineStage("dist", util.start_sparse_data_dist, stream, util.wait_sdd_fill_callback)
            util.data_dist_stream = stream if stream.device.type == "cuda" else None
            self.pipeline = StagedTrainPipeline([copy, start], compute_stream=stream)

    def pull(self):
        self.pulled += 1
        return Batch(*jobs.batch(self.pulled))

    def train(self, steps):
        for _ in range(steps):
            if self.driver == "sparse":
                self.pipeline.progress(self.batches)
            else:
                batch = self.pipeline.progress(self.batches) if self.pipeline else next(self.batches)
                self.optimizer.zero_grad()
                self.model(batch)[0].backward()
                getattr(self.model, "sync", list)()
                self.optimizer.step()
            self.schedule.step()

    def evaluate(self):
        if self.pipeline:
            with pytest.raises(ZeroDivisionError, match="by the test"), ckpt.detached(self.pipeline), torch.no_grad():
                assert self.model(Batch(*jobs.batch(99)))[0] > 0
                raise ZeroDivisionError("by the test")


DRIVERS = {"ebc": ("plain", "sparse", "staged"), "pea": ("plain", "sparse"), "vle": ("plain", "staged")}


def first_half(spec, path):
    results = {}
    for driver in DRIVERS[spec.module]:
        loop = Loop(spec, driver, seed=0)
        loop.train(2)
        loop.evaluate()
        loop.train(1)
        position = loop.pulled - (ckpt.batches_in_flight(loop.pipeline) if loop.pipeline else 0)
        with warnings.catch_warnings():
            warnings.simplefilter("error", ckpt.CheckpointWarning)
            future = ckpt.async_save(path / driver, {**loop.state, "position": ckpt.PerRank(position)})
            loop.train(3)
            future.result()
        results[driver] = jobs.truth(loop.model, loop.optimizer)
        equal(results[driver], results["plain"])
    return results


def forget_batches(pipeline):
    if has_torchrec("1.4"):
        pipeline.reset()
    else:  # as docs/support.md says
        pipeline.batches.clear()
        pipeline.contexts.clear()


def second_half(spec, path):
    results = {}
    for driver in DRIVERS[spec.module]:
        loop, position = Loop(spec, driver, seed=1), ckpt.PerRank(None)
        if spec.module == "pea":  # a load under a running pipeline
            loop.train(1)
        ckpt.load(path / driver, {**loop.state, "position": position})
        if driver == "sparse":
            forget_batches(loop.pipeline)
        loop.pulled = position.value
        loop.train(3)
        results[driver] = jobs.truth(loop.model, loop.optimizer)
    return results


@pytest.mark.long_except("pea-2d2-w4", "vle-1d-w2")
@pytest.mark.parametrize(
    "spec", [replace(spec, module=kind) for spec in (Spec(2), Spec(4, group=2)) for kind in DRIVERS], ids=str
)
def test_a_resumed_run_equals_an_unbroken_one(spec, tmp_path):
    equal(spec.run(first_half, tmp_path), spec.run_afresh(second_half, tmp_path))


TOPOLOGIES = [Spec(1), Spec(2), Spec(3, dtensor=True), Spec(4), Spec(4, group=2), Spec(4, group=2, inter_host=True)]


def save(spec, path):
    model, optimizer = jobs.build(spec)
    jobs.train(model, optimizer, range(2))
    ckpt.save(path, {"model": model, "optim": optimizer})
    want = jobs.truth(model, optimizer)
    jobs.assert_follows(jobs.stock_load(spec, path), want)
    return want


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    ours = {root / str(spec): spec.run(save, root / str(spec))[0] for spec in TOPOLOGIES}
    return {**ours, root / "by-stock": Spec(4).run(jobs.stock_save, root / "by-stock")[0]}


def load_each(spec, saved):
    for path, want in saved.items():
        model, optimizer = jobs.build(spec, seed=5)
        report = ckpt.load(path, {"model": model, "optim": optimizer})
        jobs.assert_follows(got := jobs.truth(model, optimizer), want)
        assert bool(report.merged) != torch.equal(got["cw.block"], want["cw.block"])
        assert not report.missing and not report.unused


@pytest.mark.long_except("stock-1d-w1", "stock-2d2-w4")
@pytest.mark.parametrize("target", TOPOLOGIES, ids=str)
def test_every_topology_loads_every_other(saved, target):
    target.run(load_each, saved)


def test_the_plan_is_recorded_and_replicas_share_the_writing(saved, run):
    path = list(saved)[5]
    report = run("inspect", path, "--json")
    assert report["topology"] == {"world_size": 4, "sharding_group_size": 2, "node_size": None, "inter_host": True}
    assert report["layout"] == "dtensor" and not any(table["inferred"] for table in report["tables"])
    assert min(report["bytes_per_rank"]) > report["bytes"] / 8 and sum(report["bytes_per_rank"]) == report["bytes"]
    run("verify", path)


def test_an_unsharded_model_loads_it(saved):
    path, want = list(saved.items())[4]
    ckpt.load(path, {"model": (model := jobs.Model(device="cpu"))})
    assert torch.equal(model.sparse.embedding_bags["grid"].weight, want["grid.weight"])


def load_other_plans(spec, path, want):
    model, optimizer = jobs.build(replace(spec, sharding={"cw": (8, 24), "rw": "data_parallel", "dp": "row_wise"}))
    ckpt.load(path, {"optim": optimizer})  # the blocks are known without the model
    got = jobs.truth(model, optimizer)
    equal(got["sparse.embedding_bags.rw.weight.sum"], want["rw.momentum1"])
    assert got["sparse.embedding_bags.rw.weight.step"] == 2
    torch.testing.assert_close(got["dp.momentum1"][:, 0], want["sparse.embedding_bags.dp.weight.sum"].mean(1))
    jobs.assert_follows(*({key: side[key] for key in ("cw.block", "cw.momentum1")} for side in (got, want)))
    for fused, message in (
        ("sgd", "nothing here takes.*momentum1"),
        ("adagrad", "41 in the checkpoint and 41x16 here"),
    ):
        with pytest.raises(ckpt.CheckpointError, match=message):
            ckpt.load(path, {"optim": jobs.build(replace(spec, fused=fused))[1]})


def test_other_plans_and_optimizers(saved):
    Spec(2).run(load_other_plans, *list(saved.items())[1])


def diverged(spec, path):
    model, optimizer = jobs.build(spec)
    jobs.train(model, optimizer, range(2), sync=False)
    state, before = {"model": model, "optim": optimizer}, jobs.truth(model, optimizer)
    with pytest.raises(ckpt.CheckpointError, match=r"replicas differ.*sync\(\)"):
        ckpt.save(path / "raise", state, on_divergence="raise")
    with pytest.warns(ckpt.CheckpointWarning, match="replica 0 is stored"):
        ckpt.save(path / "first", state, on_divergence="first")
    with pytest.warns(ckpt.CheckpointWarning, match="their mean is stored"):
        ckpt.save(path / "mean", state)
    ckpt.async_save(path / "async", state).result()
    equal(jobs.truth(model, optimizer), before)
    model.sync()
    for name in ("mean", "async"):
        equal(jobs.stock_load(spec, path / name), jobs.truth(model, optimizer))
    first = jobs.stock_load(spec, path / "first")
    assert torch.equal(first["rw.weight"], before["rw.weight"]) == (
        0 in dist.get_process_group_ranks(jobs.sharding_group(model))
    )
    if dist.get_rank() == 0:
        equal(first, before)


@pytest.mark.long_except("stock-2d2-w4")
@pytest.mark.parametrize("spec", TOPOLOGIES[4:], ids=str)
def test_diverged_replicas(spec, tmp_path):
    spec.run(diverged, tmp_path)
    assert not (tmp_path / "raise" / ".metadata").exists()


def diverged_id_maps(spec, path):
    model, optimizer = zoo.build(spec)
    ckpt.save(path / "zoo-agrees", {"model": model}, on_divergence="raise")
    zoo.train(model, optimizer, range(2))
    with pytest.warns(ckpt.CheckpointWarning) as caught:
        ckpt.save(path / "zoo", {"model": model})
    assert any("d.weight" in str(w.message) and "whole from replica 0" in str(w.message) for w in caught)
    return jobs.gather(
        {f"model.{k}": v for k, v in model.state_dict().items() if k.startswith("mc.")}, jobs.sharding_group(model)
    )


@pytest.mark.long_except("stock-2d2-inter-w4")
@pytest.mark.parametrize("spec", [with_collisions_in_2d(spec) for spec in TOPOLOGIES[4:]], ids=str)
def test_diverged_id_maps(spec, tmp_path):
    replica_0 = spec.run(diverged_id_maps, tmp_path)[0]
    stock.assert_same({key: v for key, v in stock.read_dcp(tmp_path / "zoo").items() if key in replica_0}, replica_0)
    (ids,) = (key for key in replica_0 if key.endswith("raw_ids"))  # a ShardedTensor among DTensors
    assert len(stock.chunks_of(tmp_path / "zoo-agrees", ids)) == 2


def other_state(spec, path):
    """Dense-kernel tables, FSDP, a warm-up wrapper and per-rank values. The first call saves; later ones load."""
    rank, is_first = dist.get_rank(), not (path / "a").exists()
    model, inner = jobs.build(replace(spec, fused=None, dense="adam", sharding={"tiny": (8,)}), seed=spec.world)
    optimizer = WarmupOptimizer(inner, [WarmupStage(WarmupPolicy.LINEAR, 10, 0.1)], lr=jobs.LR)
    dense = fully_shard(nn.Linear(3, 7).to(rank_device()))
    state = {"model": model, "optim": optimizer, "fsdp": dense, "adam": torch.optim.Adam(dense.parameters())}
    state.update(position=ckpt.PerRank(rank if is_first else -1), noise=torch.tensor([rank]))
    if is_first:
        jobs.train(model, optimizer, range(2))
        dense(torch.ones(2, 3, device=rank_device())).sum().backward()
        state["adam"].step()
        with pytest.warns(ckpt.CheckpointWarning, match=r"diverged: noise: .*PerRank"):
            ckpt.save(path / "a", state)
    else:
        state["noise"].fill_(-1)
        report = ckpt.load(path / "a", state)
        assert state["noise"].item() == (rank if spec.world == 2 else 0)
        assert (state["position"].value, report.skipped) == ((rank, []) if spec.world == 2 else (-1, ["position"]))
        state["noise"].zero_()
        ckpt.save(path / f"again-{spec.world}", {**state, "position": ckpt.PerRank(rank)})
    moments = [v.sum() for s in inner.state.values() for name, v in s.items() if name == "exp_avg_sq"]
    return {"moments": moments, "lr": optimizer.param_groups[0]["lr"], "fsdp": dense.weight.full_tensor().detach()}


def test_state_that_stock_dcp_loses(tmp_path, run):
    want = Spec(2).run(other_state, tmp_path)
    equal(Spec(2).run_afresh(other_state, tmp_path), want)
    Spec(3).run(other_state, tmp_path)
    compared = run("diff", tmp_path / "a", tmp_path / "again-3", "--json", code=1)
    assert compared["differences"] == []
    assert (compared["only_in_a"], compared["only_in_b"]) == (["ckpt_ranks.rank_1.noise"], ["position.rank_2"])


def failures(spec, path):
    rank, (model, _) = dist.get_rank(), jobs.build(spec)
    with pytest.raises(ckpt.CheckpointError, match="'bad' cannot be saved"):
        ckpt.save(path / "a", {"model": model, "bad": (lambda: 0) if rank else 0})
    ckpt.save(path / "a", {"model": model, "t": torch.ones(3)})
    with pytest.raises(ckpt.CheckpointError, match="3 in the checkpoint and 4 here"):
        ckpt.load(path / "a", state := {"model": model, "t": torch.zeros(3 + rank)})
    assert not state["t"].any()
    with pytest.raises(ckpt.CheckpointError, match="Every rank must save it"):
        ckpt.save(path / "b", {"model": model} if rank else {})


def test_a_failure_on_one_rank_is_raised_on_all(tmp_path):
    Spec(2).run(failures, tmp_path)


def die_while_saving(spec, path):
    manager, (model, _) = ckpt.CheckpointManager(path, max_to_keep=1), jobs.build(spec)
    manager.save(1, {"model": model, "step": 1})
    if dist.get_rank() == 1:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    manager.save(2, {"model": model, "step": 2})


def test_a_killed_rank_leaves_the_previous_checkpoint(tmp_path, run):
    with pytest.raises(RankError, match="Another rank has died"):
        Spec(2).run(die_while_saving, tmp_path)
    is_left = (tmp_path / "step-2").exists()  # rank 0 removes it, unless the dead rank has left a temporary file
    with pytest.warns(ckpt.CheckpointWarning, match="Step 2") if is_left else contextlib.nullcontext():
        assert ckpt.CheckpointManager(tmp_path).load({"step": 0}) == 1
    run("verify", tmp_path / "step-1")


def resume_past_a_flipped_bit(spec, path):
    manager = ckpt.CheckpointManager(path)
    for step in (1, 2):
        manager.save(step, {"own": ckpt.PerRank(torch.full((64,), step + dist.get_rank() / 2)), "step": step})
    if dist.get_rank() == 0:  # only rank 1 reads these bytes
        row = torch.full((64,), 2.5).numpy().tobytes()
        file = next(file for file in (path / "step-2").glob("*.distcp") if row in file.read_bytes())
        file.write_bytes(file.read_bytes().replace(row, bytes(len(row))))
    dist.barrier()
    state = {"own": ckpt.PerRank(torch.zeros(64)), "step": 0}
    with pytest.warns(ckpt.CheckpointWarning, match="Step 2 is passed over"):
        assert manager.load(state) == state["step"] == 1
    equal(state["own"].value, torch.full((64,), 1 + dist.get_rank() / 2))
    manager.save(2, state)


def test_all_ranks_pass_over_a_step_that_fails_on_one(tmp_path):
    Spec(2).run(resume_past_a_flipped_bit, tmp_path)


def _zoo_round(spec, path, saves):
    model, optimizer = zoo.build(spec, seed=saves)
    if saves:
        zoo.train(model, optimizer, range(3))
    (ckpt.save if saves else ckpt.load)(path, {"model": model, "optim": optimizer})
    return model.eval()(zoo.batch(0)).detach()


def test_every_stock_module_loads_under_another_world_size(tmp_path):
    before = Spec(2).run(_zoo_round, tmp_path / "zoo", True)[0]
    torch.testing.assert_close(Spec(3).run(_zoo_round, tmp_path / "zoo", False)[0], before, rtol=0, atol=1e-6)
