"""The checks that each training job goes through. Everything here runs on a rank, and needs only torch.

Nothing uses `assert`, since some jobs can be built on the CPU only under `python -O`.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
import torch.distributed as dist

import ckpt


def rank_device():
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")


@dataclass
class Part:
    """What a rank holds of one tensor, read from the live job without any code of ours."""

    key: str
    values: torch.Tensor
    offsets: tuple = ()

    def __post_init__(self):
        self.values = torch.atleast_1d(self.values.detach()).to("cpu", copy=True)
        self.offsets = tuple(self.offsets) or (0,) * self.values.dim()

    @property
    def box(self):
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.values.shape))


class Wrapper:
    """A user's own Stateful, which hides the model from us."""

    def __init__(self, state):
        self._state = state

    def state_dict(self):
        return {name: value.state_dict() for name, value in self._state.items()}

    def load_state_dict(self, loaded):
        for name, value in self._state.items():
            value.load_state_dict(loaded[name])


class Checks:
    """Trains a job, saves it on each route, and compares what a load gives with the run that was never broken.

    `build(seed, other_plan)` returns a job, which has a `state`, `train(steps, sync)` and `parts()`.
    """

    NAMES = ("save", "resume", "async_save", "other_plan", "rollback", "deltas", "unsynced_replicas")

    def __init__(self, build, folder):
        self._build = build
        self._folder = folder
        self._group = dist.new_group(backend="gloo")
        self._unbroken = build(seed=0, other_plan=False)
        self._second = build(seed=1, other_plan=False)
        self._other = build(seed=2, other_plan=True)
        self._truth_at = {}

    def save(self):
        job = self._unbroken
        job.train(range(3))
        ckpt.save(self._folder / "whole", job.state)
        self._truth_at[3] = self._whole(job)  # only now, since reading flushes a UVM cache
        future = ckpt.async_save(self._folder / "async", job.state)
        job.train(range(3, 6))
        future.result()
        self._truth_at[6] = self._whole(job)
        if all(torch.equal(value, self._truth_at[3][key]) for key, value in self._truth_at[6].items()):
            raise AssertionError("training has changed nothing")

    def resume(self):
        self._resume("whole")

    def async_save(self):
        self._resume("async")
        if rank_device().type == "cuda" and not torch.cuda.host_memory_stats()["allocated_bytes.current"]:
            raise AssertionError("the copy that async_save keeps is not pinned")

    def other_plan(self):
        self._other.train([20])
        ckpt.load(self._folder / "whole", self._other.state)
        self._expect(self._other, self._truth_at[3], "after the load")

    def rollback(self):
        job = self._second
        state = {"job": Wrapper(job.state)}
        job.train([30])
        ckpt.save(self._folder / "wrapped", state)
        before = self._whole(job)
        job.train([30, 31])  # the same rows again, so a cache holds them
        ckpt.load(self._folder / "wrapped", state)
        self._expect(job, before, "after the load")

    def deltas(self):
        job = self._second
        run = self._folder / "run"
        with ckpt.CheckpointManager(run, full_every=3) as manager:
            for step, save in enumerate([manager.save, manager.save, manager.async_save]):
                job.train([40 + step])
                save(step, job.state)
            saved = self._whole(job)
            job.train([43])
        whole, *deltas = (_bytes_in(run / f"step-{step}") for step in range(3))
        if max(deltas) > whole / 2:
            raise AssertionError(f"the deltas have {deltas} bytes, and the whole save {whole}")
        for loading in (job, self._other):
            ckpt.load(run / "step-2", loading.state)
            self._expect(loading, saved, "after the load")

    def unsynced_replicas(self):
        job = self._second
        job.train([50], sync=False)
        ckpt.save(self._folder / "mean", job.state)
        mean = self._whole(job)
        ckpt.load(self._folder / "mean", self._other.state)
        self._expect(self._other, mean, "after the load")

    def _resume(self, name):
        job = self._second
        job.train([10, 11])
        ckpt.load(self._folder / name, job.state)
        self._expect(job, self._truth_at[3], "after the load")
        job.train(range(3, 6))
        self._expect(job, self._truth_at[6], "three steps after the load")

    def _from_all_ranks(self, items):
        lists = [None] * dist.get_world_size()
        dist.all_gather_object(lists, items, group=self._group)
        return [item for of_rank in lists for item in of_rank]

    def _whole(self, job):
        """Returns each whole tensor. Where several ranks hold an element, it is their mean."""
        parts_of = defaultdict(list)
        for part in self._from_all_ranks(job.parts()):
            parts_of[part.key].append(part)
        return {key: _mean(parts) for key, parts in parts_of.items()}

    def _expect(self, job, truth, moment):
        """Each rank compares its own parts bit for bit, and all ranks fail together."""
        verdicts = [(part.key, _equals(part, truth)) for part in job.parts()]
        verdicts = self._from_all_ranks(verdicts)
        missing = truth.keys() - {key for key, _ in verdicts}
        wrong = missing | {key for key, is_equal in verdicts if not is_equal}
        if wrong:
            raise AssertionError(f"{moment}, these differ: {', '.join(sorted(wrong))}")


def _equals(part, truth):
    return part.key in truth and torch.equal(part.values, truth[part.key][part.box])


def _mean(parts):
    shape = [max(span.stop for span in spans) for spans in zip(*(part.box for part in parts))]
    total = torch.zeros(shape, dtype=torch.float64)
    holders = torch.zeros(shape)
    for part in parts:
        total[part.box] += part.values
        holders[part.box] += 1
    return (total / holders).to(parts[0].values.dtype)


def _bytes_in(folder):
    return sum(file.stat().st_size for file in folder.glob("*.distcp"))
