"""The path of GPU tensors, on a pretend GPU. Only the class `Gpu` is left to tests/test_gpu.py."""

import os
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ckpt
from ckpt.core.text import GiB, MiB
from ckpt.engine.resources import Resources
from ckpt.live import devices, tensors
from ckpt.transforms.cast import Cast
from tests import stock

pytestmark = pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")


class PretendGpu(devices.Device):
    """The CPU, as a device that numpy may not touch. It records how it is used."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.is_host = False
        self.pinned = []
        self.events = []
        self.threads = set()

    def host_memory(self, nbytes):
        self.pinned.append(super().host_memory(nbytes))
        return self.pinned[-1]

    def wait(self):
        self.events.append("wait")

    @contextmanager
    def own_stream(self):
        self.events.append("copy")
        self.threads.add(threading.get_ident())
        yield

    def is_pinned(self, array):
        return any(np.shares_memory(array, memory.numpy()) for memory in self.pinned)


@pytest.fixture
def gpu(monkeypatch):
    gpu = PretendGpu()
    monkeypatch.setattr(devices, "device_for", lambda _: gpu)
    return gpu


@pytest.fixture
def moved(monkeypatch):
    """Each array that is copied to or from the device."""
    arrays = []
    as_torch = tensors.as_torch
    monkeypatch.setattr(tensors, "as_torch", lambda array: arrays.append(array) or as_torch(array))
    return arrays


def table(rows, columns=128, dtype=torch.float32):
    return nn.Parameter(torch.randn(rows, columns).to(dtype))


def test_blocks_go_between_the_device_and_the_file_through_one_pinned_buffer(tmp_path, gpu, moved, monkeypatch):
    written = []
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: written.append(data) or pwrite(file, data, at))
    saved = {"a": table(200_000), "b": table(100_000)}
    ckpt.save(tmp_path / "a", saved, workers=2)
    large = [np.frombuffer(data, np.uint8) for data in written if len(data) > MiB]
    assert sum(map(len, large)) > 140 * MiB and all(gpu.is_pinned(data) for data in large)
    assert gpu.events[0] == "wait" and len(gpu.threads) == 2
    assert sum(map(len, gpu.pinned)) <= 2 * 16 * MiB

    gpu.events.clear()
    loaded = {"a": table(200_000), "b": table(100_000)}
    ckpt.load(tmp_path / "a", loaded, workers=2)
    stock.assert_same(loaded, saved)
    assert gpu.events[0] == gpu.events[-1] == "wait"
    assert len(moved) <= 2 * 12 and all(gpu.is_pinned(array) for array in moved)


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
    target = table(3000, 600, dtype)
    report = ckpt.load(path, {"t": target}, memory="8MiB")
    assert stock.bits(target.detach()) == stock.bits(values.to(dtype))
    overflows = dtype in (torch.float16, torch.float8_e5m2)
    assert ("1 values overflow" in str(report)) == overflows
    assert all(gpu.is_pinned(array) and array.flags.c_contiguous for array in moved)
    if overflows:
        with pytest.raises(ckpt.CheckpointError, match=r"would get the value 1e\+09"):
            ckpt.load(stock.write_dcp(tmp_path / "large", {"t": -values}), {"t": target})


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.complex64], ids=str)
def test_odd_tensors_go_through_the_device(tmp_path, gpu, dtype):
    whole = torch.randint(5, (6, 8)).to(dtype)
    saved = {"scalar": whole[0, 0], "empty": whole[:0], "columns": whole[:, 2:5], "transposed": whole.t()}
    ckpt.async_save(tmp_path / "staged", saved).result()
    ckpt.save(tmp_path / "direct", saved)
    for name in ("staged", "direct"):
        loaded = {key: torch.zeros_like(value) for key, value in saved.items()}
        ckpt.load(tmp_path / name, loaded)
        stock.assert_same(loaded, saved)


def test_a_table_in_host_memory_is_not_staged_in_pinned_memory(tmp_path, monkeypatch):
    gpu = PretendGpu()
    uvm = table(1000)
    view = uvm.detach()
    gpu.on_host = lambda tensor: view
    monkeypatch.setattr("ckpt.training.saving.staging.device_of", lambda t: devices.device_of(t) if t is view else gpu)
    with ckpt.Checkpointer() as checkpointer:
        checkpointer.async_save(tmp_path / "a", {"uvm": uvm})
    assert not gpu.pinned
    stock.assert_same(stock.read_dcp(tmp_path / "a"), {"uvm": view})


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
