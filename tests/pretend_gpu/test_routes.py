"""Every live route on the pretend GPU, and planted faults that it must catch."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

import ckpt
import ckpt.serving
from tests import jobs, stock
from tests.jobs import Spec
from tests.pretend_gpu import PretendGpu, gpu_index

pytestmark = pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")


def round_trip(path):
    """Saves in each way, and loads. A kernel is still running at the start of every call."""
    gpu = PretendGpu()
    table = gpu.adopt(nn.Parameter(torch.zeros(600, 16), requires_grad=False))
    half = gpu.adopt(nn.Parameter(torch.zeros(600, 16, dtype=torch.float16), requires_grad=False))
    first = torch.randn(600, 16)
    values = {"full": first, "delta": first.index_fill(0, torch.tensor([3]), 0.5), "async": first + 2}
    with ckpt.Checkpointer() as checkpointer:
        for name, expected in values.items():
            gpu.launch(lambda expected=expected: table.copy_(expected))
            with gpu:
                if name == "full":
                    checkpointer.save(path / name, {"table": table})
                else:
                    parent = path / "full" if name == "delta" else None
                    checkpointer.async_save(path / name, {"table": table}, parent=parent)
            table.zero_()  # training goes on
            checkpointer.wait()
            gpu.assert_left_in_order()
    for name, expected in values.items():
        for target in (table, half):
            gpu.launch(lambda target=target: target.fill_(-1))
            with gpu:
                ckpt.load(path / name, {"table": target})
            gpu.assert_left_in_order()
            assert torch.equal(target, expected.to(target.dtype)), name


def test_saves_and_loads_wait_for_the_gpu_and_touch_no_other(tmp_path):
    round_trip(tmp_path)


def pin_on_the_current_gpu(self, nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)


def wait_for_gpu_0(self):
    torch.cuda.synchronize(0)


FAULTS = {
    "no wait before a save": ("ckpt.training.saving.plan.wait_for", lambda devices: None),
    "no wait after staging": ("ckpt.training.saving.staging.wait_for", lambda devices: None),
    "no wait before a load": ("ckpt.training.loading.filling.wait_for", lambda devices: None),
    "a wait for another GPU": ("ckpt.live.devices.Gpu.wait", wait_for_gpu_0),
    "pinning on GPU 0": ("ckpt.live.devices.Gpu.host_memory", pin_on_the_current_gpu),
    "numpy on a GPU's tensor": ("ckpt.live.tensors.as_torch", lambda array: torch.empty(1, device="cuda").numpy()),
    "values left on the host": ("ckpt.live.tensors._uploaded", lambda values, device: torch.from_numpy(values)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(tmp_path, fault):
    signs = "still queued|have a context|no numpy array|more than one device|^(full|delta|async)"
    with mock.patch(*FAULTS[fault]), pytest.raises(Exception, match=signs):
        round_trip(tmp_path)


def trained(spec, seed):
    model, optimizer = jobs.build(spec, seed)
    jobs.train(model, optimizer, range(seed, seed + 2))
    return {"model": model, "optim": optimizer}


def save_in_each_way(spec, path, managed):
    state = trained(spec, seed=0)
    gpu = PretendGpu()
    gpu.adopt(state, managed=managed)
    truths = {}
    with ckpt.Checkpointer() as checkpointer:
        calls = {"full": checkpointer.save, "delta": checkpointer.async_save, "async": checkpointer.async_save}
        for step, (name, save) in enumerate(calls.items()):
            truths[name] = jobs.truth(*state.values())
            with gpu:
                save(path / name, state, parent=path / "full" if name == "delta" else None)
            jobs.train(*state.values(), [10 + step])
            checkpointer.wait()
    gpu.assert_left_in_order()
    assert gpu.calls["copy_"]
    return truths


def load_each(spec, path, managed, truths):
    state = trained(spec, seed=5)
    gpu = PretendGpu()
    gpu.adopt(state, managed=managed)
    for name, truth in truths.items():
        with gpu:
            ckpt.load(path / name, state)
        gpu.assert_left_in_order()
        jobs.assert_follows(jobs.truth(*state.values()), truth)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saver", "loader", "managed"),
    [
        (Spec(2), Spec(2, module="ebc", sharding={"rw": [8, 8]}), False),
        pytest.param(Spec(2, group=1), Spec(2, dtensor=True), True, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_a_sharded_job_is_saved_and_resharded(tmp_path, saver, loader, managed):
    truths = saver.run(save_in_each_way, tmp_path, managed)[0]
    loader.run(load_each, tmp_path, managed, truths)


def average_replicas(spec, path):
    gpu = PretendGpu()
    model, _ = jobs.build(spec)
    shards = [shard for _, shard in jobs.pieces(model.state_dict()["sparse.embedding_bags.rw.weight"])]
    shards[0].detach().fill_(dist.get_rank())
    with gpu:
        gpu.adopt(model)
        ckpt.save(path, {"model": model})
        ckpt.load(path, {"model": model})
    gpu.assert_left_in_order()
    assert torch.all(shards[0] == 0.5)


@pytest.mark.slow
def test_diverged_replicas_are_averaged(tmp_path):
    Spec(2, group=1).run(average_replicas, tmp_path / "a")


@pytest.mark.parametrize("dtype", ["bool", "uint16", "int64", "bfloat16", "float8_e4m3fn", "complex64"])
def test_odd_tensors_take_every_route(tmp_path, dtype):
    def state(values):
        whole = values.to(getattr(torch, dtype))
        views = {"scalar": whole.clone()[1, 1], "empty": whole[:0], "columns": whole[:, 2:5], "t": whole.clone().t()}
        return gpu.adopt(views)

    gpu = PretendGpu()
    saved = state(torch.randint(5, (6, 10)))
    with gpu, ckpt.Checkpointer() as checkpointer:
        checkpointer.save(tmp_path / "full", saved)
        checkpointer.save(tmp_path / "delta", saved, parent=tmp_path / "full")
        checkpointer.async_save(tmp_path / "async", saved)
    for name in ("full", "delta", "async"):
        loaded = state(torch.zeros(6, 10))
        with gpu:
            ckpt.load(tmp_path / name, loaded)
        assert {gpu_index(tensor) for tensor in loaded.values()} == {gpu.own}
        stock.assert_same(loaded, saved)
    gpu.assert_left_in_order()


def test_overflows_and_nan_are_found_on_the_gpu(tmp_path):
    gpu = PretendGpu()
    wide, narrow = gpu.adopt([nn.Linear(30, 20), nn.Linear(30, 20).half()])
    wide.weight.data[0, 0] = 1e6
    with gpu:
        ckpt.save(tmp_path / "a", {"model": wide})
        with pytest.raises(ckpt.CheckpointError, match="float16 holds at most"):
            ckpt.load(tmp_path / "a", {"model": narrow})
    wide.weight.data[1, 1] = torch.nan
    with gpu:
        assert "model.weight" in str(ckpt.save(tmp_path / "b", {"model": wide}))
    gpu.assert_left_in_order()


def test_a_manager_saves_and_resumes(tmp_path):
    gpu = PretendGpu()
    saved, resumed = gpu.adopt([nn.Embedding(50, 8), nn.Embedding(50, 8)])
    with gpu:
        with ckpt.CheckpointManager(tmp_path) as manager:
            manager.save(1, {"model": saved})
        with ckpt.CheckpointManager(tmp_path) as manager:
            assert manager.load({"model": resumed}) == 1
    gpu.assert_left_in_order()
    assert torch.equal(resumed.weight, saved.weight)


@pytest.mark.parametrize("is_delta", [False, True])
def test_a_served_model_is_updated(tmp_path, is_delta):
    def new_model(device):
        table = EmbeddingBagConfig(500, 16, "user", feature_names=["user"])
        sparse = EmbeddingBagCollection([table], device=torch.device(device))
        return nn.ModuleDict({"sparse": sparse, "head": nn.Linear(16, 4)})

    model = new_model("cpu")
    ckpt.save(tmp_path / "0", {"model": model})
    model.head.weight.data += 1
    model.sparse.embedding_bags["user"].weight.data[7] += 1
    ckpt.save(tmp_path / "1", {"model": model}, parent=tmp_path / "0" if is_delta else None)
    served, fresh = (ckpt.serving.load_model(new_model("meta"), tmp_path / name, device="cpu") for name in "01")
    (kernel,) = served.sparse._emb_modules
    old = kernel.weights_host.clone()
    seen = torch.empty_like(old)
    gpu = PretendGpu()

    @contextmanager
    def lock():
        """The last request has left a kernel running, and the next must find nothing still queued."""
        assert not gpu.calls["index_put_"]
        gpu.launch(lambda: seen.copy_(kernel.weights_host))
        yield
        gpu.assert_left_in_order()

    with gpu:
        gpu.adopt([kernel.weights_host, seen, served.head.weight])
        ckpt.serving.update_model(served, tmp_path / "1", lock=lock())
    gpu.assert_left_in_order()
    assert gpu.calls["index_put_"]
    assert torch.equal(seen, old)
    assert torch.equal(served.head.weight, model.head.weight)
    ids = KeyedJaggedTensor(["user"], torch.arange(500), lengths=torch.ones(500, dtype=torch.int32))
    assert torch.equal(served.sparse(ids).values(), fresh.sparse(ids).values())
