"""Plays rank 0 of a large job: `python -m benchmarks.planning_job ours|stock ROOT RANKS TABLES`.

The other ranks' messages are made up, and their files are holes. All else is the real planner, the real commit and
the manager's look and pruning. Pickling and unpickling count as rank 0's work, as they do in a job.
"""

import json
import pickle
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter, SavePlan, filesystem, metadata, planner
from torch.distributed.checkpoint.storage import WriteResult

from ckpt.checkpoint.outlines import Outlines, using
from ckpt.commit.destination import Destination
from ckpt.core.boxes import Box, Shape
from ckpt.core.tensors.catalog import KeyPath, key_of
from ckpt.core.tensors.file_layout import FileRecord
from ckpt.engine.ranks.packed import Packed
from ckpt.formats.dcp.format import DCP
from ckpt.formats.dcp.metadata import METADATA, Item
from ckpt.formats.dcp.output import dcp_publication
from ckpt.formats.output import Footprint
from ckpt.runs.keeping.pruning import prune_run
from ckpt.runs.keeping.retention import Retention
from ckpt.runs.lines.forking import JobHistory
from ckpt.runs.steps.patterns import STEP_N
from ckpt.storage.location import locate
from ckpt.training.capture.job_layout import Held
from ckpt.training.saving.beginning import begin_as_planned, begin_with_new_plan
from ckpt.training.saving.cache import KeptPlan, PlanCache
from ckpt.training.saving.committing import CommitReport, remember_step, written_part
from ckpt.training.saving.report_of_rank import SaveReport, WhenDifferent
from ckpt.training.saving.writing import WrittenShards

SAVES = 3
KEEP = 2
HEADER_BYTES = 1500


class Shard(NamedTuple):
    """One rank's part of a weight or of its state."""

    path: KeyPath
    shape: Shape
    box: Box


class Job(NamedTuple):
    """The simulated job. No two of its tables have the same height."""

    root: Path
    ranks: int
    tables: int

    def names(self) -> list[str]:
        return [f"sparse.embedding_bags.table_{table}.weight" for table in range(self.tables)]

    def shards(self, rank: int) -> Iterator[Shard]:
        for table, name in enumerate(self.names()):
            rows = 1000 + table
            height = rows * self.ranks
            yield Shard(("model", name), (height, 64), Box((rows * rank, 0), (rows, 64)))
            state = ("optimizer", "state", name, f"table_{table}.momentum1")
            yield Shard(state, (height,), Box((rows * rank,), (rows,)))

    def write(self, folder: Path, name: str, rank: int) -> list[Item]:
        items = []
        size = 0
        for path, _, box in self.shards(rank):
            items.append(Item(key_of(path), box, name, size, 4 * box.numel + HEADER_BYTES))
            size += items[-1].length
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            file.truncate(size)
        return items


class Clock:
    """The CPU time of each phase of one save."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = time.process_time()
        yield
        self.seconds[name] += time.process_time() - started


def dumped(messages: Iterable[Any]) -> list[bytes]:
    return [pickle.dumps(message, pickle.HIGHEST_PROTOCOL) for message in messages]


def loaded(messages: list[bytes]) -> list[Any]:
    return list(map(pickle.loads, messages))


def our_report(job: Job, rank: int) -> SaveReport:
    report = SaveReport({})
    for path, shape, box in job.shards(rank):
        report.entries[key_of(path)] = Held(path, "float32", shape, (box,), is_sharded=True)
        report.rules[key_of(path)] = WhenDifferent.KEEP_AND_WARN if path[0] == "model" else WhenDifferent.KEEP
    return report


def our_commit_report(job: Job, folder: Path, save_id: str, rank: int, rate: float) -> CommitReport:
    name = f"__{rank}_{save_id}000.distcp"
    items = job.write(folder, name, rank)
    written = WrittenShards(items, {name: FileRecord((folder / name).stat().st_size, 0)}, set())
    settings = {"optimizer": {name: {"group": {"lr": rate}, "column_blocks": 1} for name in job.names()}}
    return CommitReport.of(written, Packed(settings), save_id)


def ours(job: Job) -> Iterator[Clock]:
    root = locate(job.root)
    history = JobHistory([root], STEP_N, {}, full_every=1, overwrite=False)
    cache = PlanCache()
    retention = Retention(KEEP, None, None)
    names = []
    for step in range(SAVES):
        clock = Clock()
        names.append(STEP_N.name_of(step))
        destination = Destination(Footprint(root / names[-1], DCP, [METADATA]), False, {})
        offers = dumped([cache.plan.id if cache.plan else None] * job.ranks)
        with clock.phase("pause"):
            line = history.begin_save(step, None).line
            destination.refuse_existing(others_allowed=True)
            save_id = begin_as_planned(loaded(offers), cache, destination, "mean")
            dumped([save_id] * job.ranks)
        if save_id is None:
            reports = dumped(Packed(our_report(job, rank)) for rank in range(job.ranks))
            with clock.phase("pause"):
                begun = begin_with_new_plan(loaded(reports), destination, "mean")
                dumped(begun.sent)
            save_id = begun.sent[0].save_id
            cache.plan = KeptPlan(save_id, b"", [], begun.kept)

        checksums = dumped([[]] * job.ranks)
        with clock.phase("deal and commit"):
            dumped(cache.planner.assign(loaded(checksums)))
        folder = job.root / names[-1]
        written = dumped(our_commit_report(job, folder, save_id, rank, 1 / (step + 1)) for rank in range(job.ranks))
        with clock.phase("deal and commit"):
            part = written_part(loaded(written), cache, save_id, None)
            part.manifest.line = line
            destination.commit(dcp_publication([part]))
            remember_step(destination.folder, part.manifest, cache)
        with clock.phase("prune"):
            history.note_saved(step)
            run = history.look().runs[0]
            prune_run(run, retention, {}, own_only=True, protected=names[-1:], checked=names, abandoned=[])
        yield clock
    assert sorted(folder.name for folder in job.root.glob("step-*")) == names[-KEEP:]


def stock_plan(job: Job, rank: int) -> SavePlan:
    items = []
    for path, shape, box in job.shards(rank):
        chunk = metadata.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
        data = planner.TensorWriteData(chunk, metadata.TensorProperties(torch.float32), torch.Size(shape))
        index = metadata.MetadataIndex(key_of(path), box.offsets)
        items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data))
    return SavePlan(items, planner_data={key_of(shard.path): shard.path for shard in job.shards(rank)})


def stock_results(job: Job, folder: Path, rank: int) -> list[WriteResult]:
    results = []
    for key, box, name, offset, length in job.write(folder, f"__{rank}_0.distcp", rank):
        assert box
        place = filesystem._StorageInfo(name, offset, length)
        results.append(WriteResult(metadata.MetadataIndex(key, box.offsets), length, place))
    return results


def stock(job: Job) -> Iterator[Clock]:
    """`dcp.async_save` plans in the background, so none of this need lie in its pause."""
    for step in range(SAVES):
        clock = Clock()
        folder = job.root / f"step-{step}"
        save_planner = DefaultSavePlanner(enable_plan_caching=True)
        save_planner.set_up_planner({}, is_coordinator=True)
        writer = FileSystemWriter(folder)
        writer.set_up_storage_writer(True)
        plans = dumped(SavePlan([], usable=False) if step else stock_plan(job, rank) for rank in range(job.ranks))
        with clock.phase("plan"):
            answers, described = save_planner.create_global_plan(loaded(plans))
            dumped(writer.prepare_global_plan(answers))
        results = dumped(stock_results(job, folder, rank) for rank in range(job.ranks))
        with clock.phase("commit"):
            writer.finish(described, loaded(results))
        yield clock


if __name__ == "__main__":
    save = {"ours": ours, "stock": stock}[sys.argv[1]]
    clocks = save(Job(Path(sys.argv[2]), ranks=int(sys.argv[3]), tables=int(sys.argv[4])))
    with using(Outlines()):
        print(json.dumps([clock.seconds for clock in clocks]))
