"""The path of GPU tensors, on the pretend GPU: what is copied and pinned, and where tensors end up."""

import functools
import io
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec.optim.keyed import KeyedOptimizerWrapper

import ckpt
from ckpt.core.text import GiB, MiB
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.values import PickledValue
from ckpt.live import tensors
from ckpt.live.values import decode
from ckpt.transforms.cast import Cast
from tests import jobs, stock
from tests.jobs import Spec
from tests.pretend_gpu import PretendGpu, gpu_index

pytestmark = pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")


@pytest.fixture
def gpu():
    gpu = PretendGpu()
    yield gpu
    gpu.assert_left_in_order()


@pytest.fixture
def moved(monkeypatch):
    """Each array that is copied to or from the device."""
    arrays = []
    as_torch = tensors.as_torch
    monkeypatch.setattr(tensors, "as_torch", lambda array: arrays.append(array) or as_torch(array))
    return arrays


def table(rows, columns=128, dtype=torch.float32):
    return nn.Parameter(torch.randn(rows, columns).to(dtype))


@pytest.mark.parametrize("workers", [2, 16])
def test_large_blocks_go_between_gpu_and_file_through_pinned_buffers(tmp_path, gpu, moved, monkeypatch, workers):
    """Each call hands the GIL on, and with blocks of less than 8 MiB those calls set the pace."""
    written = []
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: written.append(data) or pwrite(file, data, at))
    saved = gpu.adopt({"a": table(200_000), "b": table(100_000)})
    with gpu:
        ckpt.save(tmp_path / "a", saved, workers=workers)
    large = [np.frombuffer(data, np.uint8) for data in written if len(data) > MiB]
    assert sum(map(len, large)) > 140 * MiB and all(map(gpu.pinned.has_held, large))
    assert gpu.calls["copy_"] <= 12
    assert gpu.pinned.peak_bytes <= workers * 16 * MiB

    loaded = gpu.adopt({"a": table(200_000), "b": table(100_000)})
    with gpu:
        ckpt.load(tmp_path / "a", loaded, workers=workers)
    stock.assert_same(loaded, saved)
    assert len(moved) <= 2 * 12 and all(map(gpu.pinned.has_held, moved))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.float8_e5m2])
@pytest.mark.parametrize("stored", ["rows", "columns", "transposed"])
def test_columns_and_casts_are_left_to_the_device(tmp_path, gpu, moved, monkeypatch, stored, dtype):
    values = torch.randn(3000, 600)
    values[5, 7] = -1e9  # as in a mask
    if stored == "transposed":
        torch.save({"t": values.t().contiguous().t()}, path := tmp_path / "a.pt")
    else:
        shards = stock.cut(values, 0, [1000, 2000]) if stored == "rows" else stock.cut(values, 1, [100, 500])
        path = stock.write_dcp(tmp_path / "a", {"t": shards})
    if dtype.itemsize > 1:
        monkeypatch.delattr(Cast, "_read_block")
    target = gpu.adopt(table(3000, 600, dtype))
    with gpu:
        report = ckpt.load(path, {"t": target}, memory="8MiB")
    assert stock.bits(target.detach()) == stock.bits(values.to(dtype))
    overflows = dtype in (torch.float16, torch.float8_e5m2)
    assert ("1 value overflows" in str(report)) == overflows
    assert all(gpu.pinned.has_held(array) and array.flags.c_contiguous for array in moved)
    if overflows:
        path = stock.write_dcp(tmp_path / "large", {"t": -values})
        with gpu, pytest.raises(ckpt.CheckpointError, match=r"would get the value 1e\+09"):
            ckpt.load(path, {"t": target})


def test_a_table_in_host_memory_is_not_staged_in_pinned_memory(tmp_path, gpu):
    state = gpu.adopt({"uvm": table(1000)}, managed=True)
    with gpu, ckpt.Checkpointer() as checkpointer:
        checkpointer.async_save(tmp_path / "a", state)
    assert gpu.pinned.peak_bytes == 0
    stock.assert_same(stock.read_dcp(tmp_path / "a"), {"uvm": state["uvm"].detach()})


@pytest.mark.parametrize("failure", [AttributeError, NotImplementedError])
def test_fbgemm_need_not_know_of_gpus(tmp_path, gpu, failure):
    state = gpu.adopt({"model": nn.Linear(4, 4)})
    with gpu, mock.patch.object(torch.ops.fbgemm, "is_uvm_tensor", side_effect=failure) as is_uvm_tensor:
        ckpt.async_save(tmp_path / "a", state).result()
    assert is_uvm_tensor.called
    assert torch.equal(stock.read_dcp(tmp_path / "a")["model.weight"], state["model"].weight)


@pytest.mark.parametrize(
    "shapes",
    [[(8193, 32)] * 3, [(1, 300_001)], [(3, 5, 33_333), (), (0, 4), (7,)], [(1025,)] * 100, [(4096, 64)]],
    ids=["tables", "one row", "odd", "many", "a power of two"],
)
def test_staging_pins_little_more_than_the_state_and_gives_it_back(tmp_path, gpu, shapes):
    state = gpu.adopt({f"t{number}": nn.Parameter(torch.randn(shape)) for number, shape in enumerate(shapes)})
    nbytes = sum(tensor.nbytes for tensor in state.values())
    with gpu, ckpt.Checkpointer() as checkpointer:
        checkpointer.async_save(tmp_path / "smaller", {"t": gpu.adopt(table(100))})
        checkpointer.async_save(tmp_path / "a", state)
        checkpointer.async_save(tmp_path / "b", state)
    assert nbytes <= gpu.pinned.peak_bytes <= 1.1 * nbytes
    assert gpu.pinned.nbytes == 0
    stock.assert_same(stock.read_dcp(tmp_path / "b"), {key: tensor.detach() for key, tensor in state.items()})


@pytest.mark.parametrize("is_on_gpu", [False, True])
def test_calls_from_a_new_thread_use_the_ranks_gpu(tmp_path, gpu, is_on_gpu):
    state = {"table": table(10), "pair": gpu.adopt((torch.ones(2), torch.ones(3)))}
    if is_on_gpu:
        gpu.adopt(state)

    def calls():
        with ckpt.Checkpointer() as checkpointer:
            checkpointer.async_save(tmp_path / "a", state)
            checkpointer.load(tmp_path / "a", state)

    gpu.launch(lambda: state["table"].data.fill_(3))
    with gpu, ThreadPoolExecutor() as threads:
        threads.submit(calls).result()
    assert torch.all(state["table"] == 3)
    assert [gpu_index(tensor) for tensor in state["pair"]] == [gpu.own] * 2


def save_and_load_tensors_in_values(spec, path):
    def state(fill):
        scale, offset = gpu.adopt([torch.full((2,), fill), torch.full((3,), fill)])
        return {"pair": (scale, torch.tensor(fill)), "object": SimpleNamespace(offset=offset)}

    gpu = PretendGpu()
    saved, loaded = state(3.0), state(0.0)
    with gpu:
        assert not ckpt.save(path, saved, allow=[SimpleNamespace]).notes
        ckpt.load(path, loaded, allow=[SimpleNamespace])
    gpu.assert_left_in_order()
    tensors = [*loaded["pair"], loaded["object"].offset]
    assert [gpu_index(tensor) for tensor in tensors] == [gpu.own, None, gpu.own]
    assert all(torch.all(tensor == 3) for tensor in tensors)


@pytest.mark.slow
def test_tensors_in_tuples_and_objects_return_to_the_ranks_own_gpu(tmp_path):
    Spec(2).run(save_and_load_tensors_in_values, tmp_path / "a")


def test_a_value_that_stock_torch_saved_on_another_gpu_comes_to_this_one(gpu):
    buffer = io.BytesIO()
    with PretendGpu(own=0) as other:
        torch.save((other.adopt(torch.ones(2)),), buffer)
    with gpu:
        (tensor,) = decode(PickledValue.of_bytes("pair", buffer.getvalue()), {})
    assert gpu_index(tensor) == gpu.own


@pytest.mark.parametrize("is_keyed", [False, True])
@pytest.mark.parametrize(("was_fused", "is_fused"), [(False, False), (True, False), (True, True)])
def test_a_fresh_adam_gets_its_state_where_its_kernel_needs_it(tmp_path, gpu, is_keyed, was_fused, is_fused):
    def job(fused):
        model = nn.Linear(2, 2)
        adam = functools.partial(torch.optim.Adam, fused=fused)
        parameters = dict(model.named_parameters())
        optimizer = KeyedOptimizerWrapper(parameters, adam) if is_keyed else adam(parameters.values())
        return {"model": model, "optim": optimizer}

    saved, loaded = job(was_fused), job(is_fused)
    saved["model"](torch.ones(2)).sum().backward()
    saved["optim"].step()
    ckpt.save(tmp_path / "a", saved)
    gpu.adopt(loaded["model"])
    with gpu:
        ckpt.load(tmp_path / "a", loaded)
    step_index = gpu.own if loaded["optim"].param_groups[0]["fused"] else None
    for old, new in zip(saved["optim"].state.values(), loaded["optim"].state.values(), strict=True):
        places = {name: gpu_index(tensor) for name, tensor in new.items()}
        assert places == {"step": step_index, "exp_avg": gpu.own, "exp_avg_sq": gpu.own}
        torch.testing.assert_close(new, old, rtol=0, atol=0)


def gpus_of_plans(spec, path):
    model, _ = jobs.build(spec)
    ckpt.save_plan(model, path / f"{dist.get_rank()}.json")
    found = {}
    for local_size in ("1", "2", "4", None):
        os.environ.pop("LOCAL_WORLD_SIZE", None)
        os.environ.update({"LOCAL_WORLD_SIZE": local_size} if local_size else {})
        plan = ckpt.load_plan(path / f"{dist.get_rank()}.json", device_type="cuda")
        found[local_size] = [shard.placement.device().index for shard in plan.plan["sparse"]["rw"].sharding_spec.shards]
    return found


@pytest.mark.slow
def test_a_plan_from_hosts_of_two_gives_each_rank_its_gpu_on_any_host(tmp_path):
    found = Spec(4).run(gpus_of_plans, tmp_path)[0]
    assert found == {"1": [0, 0, 0, 0], "2": [0, 1, 0, 1], "4": [0, 1, 2, 3], None: [0, 1, 2, 3]}


def save_without_an_interface(spec, path):
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with pytest.raises(ckpt.CheckpointError, match=r"Set GLOO_SOCKET_IFNAME .* 'absent0' here") as raised:
        ckpt.save(path, {"step": 1})
    assert "died" not in str(raised.value)


@pytest.mark.slow
def test_a_failure_to_connect_names_gloos_interface(tmp_path):
    Spec(2).run(save_without_an_interface, tmp_path / "a")


@pytest.mark.parametrize(
    ("cores", "ranks", "threads", "background"),
    [(2, 1, 4, 1), (16, 1, 16, 4), (16, 8, 4, 1), (4, 8, 2, 1), (96, 8, 16, 4)],
)
def test_the_ranks_of_a_host_share_its_cores(monkeypatch, cores, ranks, threads, background):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert Resources().threads == threads
    assert Resources().in_background().threads == background
    assert Resources(workers=7).in_background().threads == 7


@pytest.mark.long_except("2")
@pytest.mark.parametrize("workers", [2, 16])
def test_a_large_tensor_takes_few_reads_and_writes(tmp_path, workers):
    def calls():
        fields = Path("/proc/self/io").read_text().split()
        return int(fields[5]) + int(fields[7])

    state = {"t": nn.Parameter(torch.zeros(GiB // 2 // 512, 128))}
    ckpt.save(tmp_path / "imports", {"t": table(1)})
    ckpt.load(tmp_path / "imports", {"t": table(1)})
    for call in (ckpt.save, ckpt.load):
        before = calls()
        call(tmp_path / "a", state, workers=workers)
        assert calls() - before <= 130 // 2
