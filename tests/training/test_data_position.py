"""`DataPosition` and `PerRank`: each rank resumes at the first batch that it had not trained on."""

import itertools
import warnings
from collections import deque

import pytest
import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader
from torchrec.distributed.train_pipeline import StagedTrainPipeline, train_pipelines
from torchrec.distributed.train_pipeline.pipeline_stage import PipelineStage

import ckpt
from samples import train
from samples.local_ranks import run_ranks
from samples.sharding_2d import rank_device

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated", "ignore:This DataLoader will create")


class ReadAhead:
    """A pipeline without TorchRec, which returns its batch."""

    def __init__(self):
        self.batches = deque()

    def progress(self, batches):
        self.batches.extend(itertools.islice(batches, 3 - len(self.batches)))
        if not self.batches:
            raise StopIteration
        return self.batches.popleft()

    def reset(self):
        self.batches.clear()


def _job(workers, has_pipeline):
    loader = StatefulDataLoader(range(10), batch_size=2, num_workers=workers)
    pipeline = ReadAhead() if has_pipeline else None
    return {"data": ckpt.DataPosition(loader, pipeline), "epoch": 0}, pipeline.progress if pipeline else next


def _events(state, step):
    """Yields each batch of two epochs, and each epoch's end."""
    while state["epoch"] < 2:
        batches = iter(state["data"])
        try:
            while True:
                yield step(batches).tolist()
        except StopIteration:
            state["epoch"] += 1
        yield "end"


@pytest.mark.parametrize("has_pipeline", [True, False])
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.long)])
def test_a_job_resumes_at_any_point_of_its_epochs(tmp_path, workers, has_pipeline):
    want = 2 * [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9], "end"]
    state, step = _job(workers, has_pipeline)
    events = _events(state, step)
    for done in range(8):
        ckpt.save(tmp_path / str(done), state)
        assert next(events) == want[done]
    for done in range(8):
        state, step = _job(workers, has_pipeline)
        ckpt.load(tmp_path / str(done), state)
        assert list(_events(state, step)) == want[done:]


def test_what_has_no_position_is_refused(tmp_path):
    with pytest.raises(ckpt.CheckpointError, match="StatefulDataLoader"):
        ckpt.DataPosition(torch.utils.data.DataLoader(range(3)))
    state, step = _job(0, has_pipeline=True)
    step(iter(range(9)))
    with pytest.raises(ckpt.CheckpointError, match=r"Feed it iter\(data\)"):
        ckpt.save(tmp_path / "a", state)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.long)])
def test_a_shuffled_epoch_goes_on_in_its_order(tmp_path, workers):
    def job():
        pipeline = ReadAhead()
        return ckpt.DataPosition(StatefulDataLoader(range(12), shuffle=True, num_workers=workers), pipeline), pipeline

    data, pipeline = job()
    batches = iter(data)
    for _ in range(4):
        pipeline.progress(batches)
    ckpt.save(tmp_path / "a", {"data": data})
    want = [int(pipeline.progress(batches)) for _ in range(8)]
    data, pipeline = job()
    ckpt.load(tmp_path / "a", {"data": data})
    batches = iter(data)
    assert [int(pipeline.progress(batches)) for _ in range(8)] == want


class Numbered:
    def __init__(self, numbers):
        self.numbers = numbers

    def record_stream(self, stream):
        pass


def test_a_staged_pipeline_is_counted_and_refuses_a_load_while_it_holds_batches(tmp_path):
    stream = torch.cpu.Stream()
    stream.device = torch.device("cpu")
    stages = [PipelineStage(name, lambda batch: batch, stream) for name in "abc"]
    pipeline = StagedTrainPipeline(stages, compute_stream=stream)
    data = ckpt.DataPosition(StatefulDataLoader(range(6), collate_fn=Numbered), pipeline)
    batches = iter(data)
    for step in range(1, 7):
        pipeline.progress(batches)
        resumed = ckpt.DataPosition(StatefulDataLoader(range(6)))
        resumed.load_state_dict(data.state_dict())
        assert list(map(int, resumed)) == list(range(step, 6))
        if step == 2:
            ckpt.save(tmp_path / "a", {"data": data})
            with pytest.raises(ckpt.CheckpointError, match=r"nothing was changed.*build both anew"):
                ckpt.load(tmp_path / "a", {"data": data})


def _go_back_in(path, kinds):
    for kind in kinds:
        rows = {"user": 50, "item": 40}
        model, optimizer = train.build(rows)
        pipeline = getattr(train_pipelines, kind)(model, optimizer, rank_device())
        data = ckpt.DataPosition(train.Loader(rows), pipeline)
        state = {"model": model, "optim": optimizer, "data": data}
        batches = iter(data)
        for _ in range(2):
            pipeline.progress(batches)
        assert data.state_dict() == {"given": 2}, kind
        ckpt.save(path / kind, state)
        want = [float(pipeline.progress(batches)) for _ in range(3)]
        ckpt.load(path / kind, state)
        assert [float(pipeline.progress(batches)) for _ in range(3)] == want, kind
        assert data.state_dict() == {"given": 5}, kind


@pytest.mark.long
def test_a_load_in_the_middle_of_a_run_drops_the_batches_in_flight(tmp_path):
    kinds = ["TrainPipelineBase", "TrainPipelineSparseDist", "TrainPipelineSparseDistLite"]
    run_ranks(2, _go_back_in, tmp_path, [kind for kind in kinds if hasattr(train_pipelines, kind)])


def _save_and_load_own(path):
    rank = dist.get_rank()
    loader = train.Loader({})
    loader.given = 10 + rank
    state = {"data": ckpt.DataPosition(loader), "seen": ckpt.PerRank(rank + 1), "n": rank, "t": torch.tensor([rank])}
    state["norm"] = torch.nn.BatchNorm1d(1)
    state["norm"].running_mean.fill_(rank)
    with pytest.warns(ckpt.CheckpointWarning, match="each rank's are kept|running_mean.*lowest rank's are stored"):
        ckpt.save(path, state)
    loader.given = 0
    state.update(n=-1, t=torch.tensor([-1]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ckpt.CheckpointWarning)
        ckpt.load(path, state)
    assert state["norm"].running_mean.item() == 0
    return loader.given, state["n"], int(state["t"])


@pytest.mark.slow
def test_each_rank_gets_its_own_and_another_world_size_needs_on_resize(tmp_path):
    path = tmp_path / "a"
    assert run_ranks(2, _save_and_load_own, path) == [(10, 0, 0), (11, 1, 1)]
    loader = train.Loader({})
    state = {"data": ckpt.DataPosition(loader), "seen": ckpt.PerRank(0, on_resize=sum)}
    with pytest.raises(ckpt.CheckpointError, match=r"nothing was changed.*on_resize"):
        ckpt.load(path, state, strict=False)
    with pytest.raises(ckpt.CheckpointError, match=r"nothing was changed.*on_resize of 'data' has failed: TypeError"):
        ckpt.load(path, {**state, "data": ckpt.DataPosition(loader, on_resize=sum)})
    assert (loader.given, state["seen"].value) == (0, 0)
    ckpt.load(path, {**state, "data": ckpt.DataPosition(loader, on_resize=lambda saved: saved[-1])})
    assert (loader.given, state["seen"].value) == (11, 3)
    with pytest.warns(ckpt.CheckpointWarning, match="skipped: seen: saved by 2 ranks"):
        ckpt.load(path, {"seen": ckpt.PerRank(0)})
