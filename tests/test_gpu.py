"""What only a GPU can show. With enough GPUs the other rank tests run on NCCL too."""

import pytest
import torch
import torch.distributed as dist

import ckpt

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def resumes(spec, kernel, path):
    from tests import jobs

    def build(seed):
        torch.manual_seed(seed)
        model = jobs.Model(spec.module)
        plan, sharders = jobs.planned(spec, model)
        plan.plan["sparse"]["rw"].compute_kernel = kernel
        model = jobs.shard(spec, model, plan, sharders, seed)
        return {"model": model, "optim": jobs.optimizer_for(spec, model)}

    assert dist.get_backend() == "nccl"
    unbroken = build(0)
    jobs.train(*unbroken.values(), range(3))
    ckpt.save(path / "sync", unbroken)
    future = ckpt.async_save(path / "async", unbroken)
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"]  # the copy is pinned
    jobs.train(*unbroken.values(), range(3, 6))
    future.result()
    unbroken["model"].state_dict()  # flushes the cache
    for name in ("sync", "async"):
        ckpt.load(path / name, resumed := build(1))
        jobs.train(*resumed.values(), range(3, 6))
        resumed["model"].state_dict()
        torch.testing.assert_close(jobs.truth(*resumed.values()), jobs.truth(*unbroken.values()), rtol=0, atol=0)


@pytest.mark.parametrize("kernel", ["fused", "fused_uvm", "fused_uvm_caching"])
@pytest.mark.parametrize("fused", ["rowwise", "adam"])
def test_a_resumed_gpu_run_equals_an_unbroken_one(tmp_path, kernel, fused):
    from tests.jobs import Spec

    Spec(min(2, torch.cuda.device_count()), module="ebc", fused=fused).run(resumes, kernel, tmp_path)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_model_is_served_on_the_gpu(tmp_path, place):
    from torchrec.distributed import sharding_plan as sp
    from torchrec.distributed.types import ShardingEnv

    from samples import serve

    ckpt.save(tmp_path / "a", {"model": serve.Model("cpu")})
    plan = serve.plan_for(serve.Model(), "cuda", user=sp.table_wise(0, place), item=sp.table_wise(0, "cuda"))
    env = {kind: ShardingEnv.from_local(1, 0) for kind in ("cpu", "cuda")}
    served = ckpt.serving.load_model(serve.Model(), tmp_path / "a", plan=plan, env=env)
    reference = ckpt.serving.load_model(serve.Model(), tmp_path / "a", device="cpu")
    torch.testing.assert_close(served(serve.batch(0, "cuda")).cpu(), reference(serve.batch(0, "cpu")))
