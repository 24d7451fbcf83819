"""The stock routes, on gloo ranks: `python -m benchmarks.stock JOB ARGUMENTS...`."""

import importlib
import json
import math
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as torch_dcp
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor, ShardMetadata
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from benchmarks.harness import bytes_read

dcp: Any = torch_dcp


def on_ranks(world_size: int, work: Callable[[], object]) -> None:
    """Forks after the imports, which flatters stock: under torchrun each rank would import torch itself."""
    with tempfile.TemporaryDirectory() as folder:
        children = []
        for rank in range(world_size):
            child = os.fork()
            if child == 0:
                _rank(rank, world_size, folder, work)
            children.append(child)
        statuses = [os.waitpid(child, 0)[1] for child in children]
        if any(statuses):
            sys.exit(1)


def _rank(rank: int, world_size: int, folder: str, work: Callable[[], object]) -> NoReturn:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["LOCAL_WORLD_SIZE"] = str(world_size)  # as torchrun sets it
    torch.set_num_threads(1)
    try:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world_size)
        work()
        dist.barrier()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)


def sharded(shape: tuple[int, ...], dim: int, count: int, dtype: torch.dtype, fill: bool = False) -> Any:
    """Cut into `count` shards along `dim`, dealt out to the ranks in turn."""
    block = math.ceil(shape[dim] / count)
    shards = []
    for index in range(dist.get_rank(), count, dist.get_world_size()):
        offsets = [0] * len(shape)
        sizes = list(shape)
        offsets[dim] = index * block
        sizes[dim] = min(block, shape[dim] - index * block)
        tensor = torch.empty(sizes, dtype=dtype)
        place = ShardMetadata(offsets, sizes, f"rank:{dist.get_rank()}/cpu")
        shards.append(Shard(tensor.uniform_(-1, 1) if fill else tensor, place))
    return ShardedTensor._init_from_local_shards(shards, *shape)


def make(path: str, rows: str, dim: str = "128", cut: str = "0", count: str = "4", dtype: str = "float32") -> None:
    def work() -> None:
        table = sharded((int(rows), int(dim)), int(cut), int(count), getattr(torch, dtype), fill=True)
        dcp.save({"model": {"ebc.embedding_bags.t.weight": table}}, checkpoint_id=path)

    on_ranks(min(4, int(count)), work)


def many(path: str, tables: str, shards: str, rows: str, dim: str = "64", with_state: str = "") -> None:
    """Row-wise tables, with `rows` in each shard."""

    def work() -> None:
        state = {}
        height = int(shards) * int(rows)
        for name in (f"t{number}" for number in range(int(tables))):
            weight = f"ebc.embedding_bags.{name}.weight"
            keys = [f"model.{weight}"]
            if with_state:
                keys.append(f"optim.state.{weight}.{name}.momentum1")
            for key in keys:
                state[key] = sharded((height, int(dim)), 0, int(shards), torch.float32, fill=True)
        dcp.save(state, checkpoint_id=path)

    on_ranks(2, work)


def collisions(path: str, slots: str, dim: str) -> None:
    """An LFU table on 4 ranks, 90% full of ids below 2**40, with its rows in random order as after long training."""

    def work() -> None:
        rank = dist.get_rank()
        height = int(slots) // 4
        names = ("sorted_raw_ids", "remapped_ids_mapping", "counts")
        buffers = {name: sharded((int(slots),), 0, 4, torch.int64) for name in names}
        ids, mapping, counts = (buffer.local_tensor() for buffer in buffers.values())
        known = torch.randint(rank << 38, (rank + 1) << 38, (height * 9 // 10,)).unique()
        ids.fill_(2**63 - 1)[: len(known)] = known
        mapping.copy_(torch.cat([torch.randperm(height - 1), torch.tensor([height - 1])]) + rank * height)
        counts.random_(1000)
        state = {
            f"mc._managed_collision_collection._managed_collision_modules.t._mch_{n}": b for n, b in buffers.items()
        }
        state["mc._embedding_module.embedding_bags.t.weight"] = sharded(
            (int(slots), int(dim)), 0, 4, torch.float32, True
        )
        dcp.save({"model": state}, checkpoint_id=path)

    on_ranks(4, work)


def _numbered(rows: int) -> torch.Tensor:
    """Each value shows its place, so a result can be checked without a copy of the source."""
    table = torch.arange(rows * 128, dtype=torch.int32).view(rows, 128)
    return table.view(torch.float32)


def four_items(path: str, rows: str) -> None:
    table = _numbered(int(rows))
    state = {f"ebc.embedding_bags.t{number}.weight": table for number in range(4)}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(path, single_file_per_rank=False), no_dist=True)


def check_four_items(path: str) -> None:
    described = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    want = _numbered(next(iter(described.values())).size[0]).view(torch.int32)
    got = torch.empty(want.shape)
    for key in described:
        dcp.load({key: got.zero_()}, checkpoint_id=path, no_dist=True)
        if not torch.equal(got.view(torch.int32), want):
            sys.exit(f"{key} differs")


def column_state(path: str) -> dict[str, Any]:
    """Every table of a checkpoint in two column shards, and whatever has one dimension in two halves."""
    described: Any = (FsspecReader if "://" in path else dcp.FileSystemReader)(path).read_metadata().state_dict_metadata
    return {key: sharded(tuple(e.size), len(e.size) - 1, 2, e.properties.dtype) for key, e in described.items()}


def reshard(source: str, target: str) -> None:
    def work() -> None:
        state = column_state(source)
        dcp.load(state, checkpoint_id=source)
        dcp.save(state, checkpoint_id=target)

    on_ranks(2, work)


def load(source: str) -> None:
    def work() -> None:
        state = column_state(source)
        dist.barrier()
        started = time.perf_counter()
        before = bytes_read()
        dcp.load(state, checkpoint_id=source)
        total = torch.tensor(bytes_read() - before)
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(json.dumps([time.perf_counter() - started, total.item()]))

    on_ranks(2, work)


def consolidate(source: str, target: str) -> None:
    dcp_to_torch_save(source, target)


def export(source: str, target: str) -> None:
    """Consolidate, load, quantize, save. It calls FBGEMM's quantizer directly, which spares it building a model."""
    importlib.import_module("fbgemm_gpu")
    dcp_to_torch_save(source, target)
    state = {}
    for key, weight in torch.load(target)["model"].items():
        fused = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(weight, 8)
        scale, bias = fused[:, -4:].contiguous().view(torch.float16).split(1, dim=1)
        state.update({key: fused[:, :-4].clone(), f"{key}_qscale": scale.clone(), f"{key}_qbias": bias.clone()})
    torch.save({"model": state}, target)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
