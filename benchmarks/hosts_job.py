"""The job that `hosts.hosts` runs. Each rank is a host, and a loss is a host that comes back with an empty disk."""

import json
import shutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

import ckpt
from benchmarks.live_job import build, timed
from benchmarks.stock import dcp, on_ranks
from ckpt.storage.location import locate

_PAUSES = 7  # each is short, so one alone is mostly noise
_LAST_STEP = f"step-{2 + _PAUSES}"


def _total(number: int) -> int:
    numbers = torch.tensor(number)
    dist.all_reduce(numbers)
    return int(numbers)


def _size(folder: object) -> int:
    return sum(info.size for info in locate(str(folder)).walk().values())


class Rounds:
    """Runs each way to save and restart, and checks that every restart brings the values back."""

    def __init__(self, folder: Path, mib: int) -> None:
        self.calls: dict[str, list[list[float]]] = defaultdict(list)
        self.bytes: dict[str, int] = {}
        self._folder = folder
        self._disk = folder / f"host-{dist.get_rank()}"
        model = build(rows=mib * 2048)  # a row has 512 bytes
        self._state = {"model": model, "optim": model.fused_optimizer}
        self._shard = model.state_dict()["ebc.embedding_bags.t.weight"].local_shards()[0].tensor
        self._sample = self._shard[::1000].clone()

    def _time(self, name: str, call: Callable[[], object]) -> None:
        self.calls[name].append(timed(call))

    def _restart(self, name: str, load: Callable[[], object]) -> None:
        self._shard.zero_()
        self._time(name, load)
        assert torch.equal(self._shard[::1000], self._sample), f"{name} has not restored the table"

    def _clear(self, folder: Path, is_own: bool = True) -> None:
        dist.barrier()
        if is_own:
            shutil.rmtree(folder)
        dist.barrier()

    def bucket(self) -> None:
        """Stock DCP. Every byte crosses the network, and a loss makes no difference."""
        url = "s3://bucket/dcp"
        self._time("dcp, bucket: save", lambda: dcp.save(self._state, storage_writer=FsspecWriter(url)))
        self._restart("dcp, bucket: restart", lambda: dcp.load(self._state, storage_reader=FsspecReader(url)))
        self.bytes["dcp, bucket: sent by a save, and fetched by any restart"] = _size(url)
        futures = []
        self._time(
            "dcp, bucket: async_save, the pause",
            lambda: futures.append(dcp.async_save(self._state, storage_writer=FsspecWriter(url))),
        )
        futures.pop().result()

    def rank_local(self) -> None:
        """Stock DCP. No byte crosses the network, and nothing can be loaded after a loss."""
        options = {"checkpoint_id": self._disk}
        self._time("dcp, rank-local: save", lambda: dcp.save(self._state, use_collectives=False, **options))
        self._restart("dcp, rank-local: restart", lambda: dcp.load(self._state, **options))
        self.bytes["dcp, rank-local: save, on the disks"] = _total(_size(self._disk))
        self._clear(self._disk)

    def _save(self, name: str, root: Path, **options: Any) -> None:
        """The first background save makes the staging memory, so the later ones are timed."""
        with ckpt.CheckpointManager(root, max_to_keep=1, **options) as manager:
            manager.load(self._state)
            self._time(f"{name}: save", lambda: self._save_and_wait(manager))
            manager.async_save(2, self._state)
            for step in range(3, 3 + _PAUSES):
                manager.wait()
                self._time(f"{name}: async_save, the pause", partial(manager.async_save, step, self._state))

    def _save_and_wait(self, manager: ckpt.CheckpointManager) -> None:
        manager.save(1, self._state)
        manager.wait()

    def shared_disk(self) -> None:
        root = self._folder / "shared"
        self._save("shared disk", root)
        self.bytes["a step"] = _size(root / _LAST_STEP)
        self._clear(root, is_own=dist.get_rank() == 0)

    def copies(self) -> None:
        self._save("copies=2", self._disk, copies=2)
        self.bytes["copies=2: save, on the disks"] = _total(_size(self._disk / _LAST_STEP))
        self._resume("copies=2: restart")
        self._clear(self._disk, is_own=dist.get_rank() == 1)
        self._resume("copies=2: restart after a loss")
        self._clear(self._disk)

    def _resume(self, name: str) -> None:
        with ckpt.CheckpointManager(self._disk, copies=2) as manager:
            self._restart(name, lambda: manager.load(self._state))
            assert manager.report
            for origin, nbytes in manager.report.bytes_from.items():
                self.bytes[f"{name}, from {origin}"] = nbytes


def job(folder: Path, repeats: int, mib: int) -> None:
    rounds = Rounds(folder, mib)
    for _ in range(1 + repeats):
        rounds.bucket()
        rounds.rank_local()
        rounds.shared_disk()
        rounds.copies()
    calls = {}
    for name, (_, *runs) in rounds.calls.items():  # the first round warms up
        calls[name] = [statistics.median(seconds for seconds, _ in runs), max(peak for _, peak in runs)]
    if dist.get_rank() == 0:
        print(json.dumps({"calls": calls, "bytes": rounds.bytes}))


if __name__ == "__main__":
    repeats, hosts, mib = map(int, sys.argv[2:])
    on_ranks(hosts, lambda: job(Path(sys.argv[1]), repeats, mib))
