"""UVM-cached tables on every route, on a stand-in for the cache."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchrec.distributed.train_pipeline import PrefetchTrainPipelineSparseDist
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

import ckpt
from tests.jobs import Spec
from tests.state.cached_job import CPU, ROWS, SHARDERS, Batch, build, kernel_of, tables, train, vectors
from tests.uvm_cache import prefetching, uvm_caches

pytestmark = pytest.mark.slow


class Wrapper:
    """It looks at the model's state dict as it loads, which flushes."""

    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, state):
        assert state.keys() == self.model.state_dict().keys()
        self.model.load_state_dict(state)


def our_load(path, state):
    ckpt.load(path, state)


def stock_load(path, state):
    dcp.load(state, checkpoint_id=path)


def into_module(load, path, model):
    load(path, {"model": model})


def into_wrapper(load, path, model):
    load(path, {"model": Wrapper(model)})


def into_old_state_dict(load, path, model):
    state = {"model": model.state_dict()}
    train(model, 3)
    load(path, state)
    model.load_state_dict(state["model"])


def in_place(load, path, model):
    load(path, {"model": ckpt.state_dict(model)})


def in_place_and_again(load, path, model):
    in_place(load, path, model)
    model.load_state_dict(model.state_dict())


def roll_back(spec, path, sharder):
    routes = (into_module, into_wrapper, into_old_state_dict, in_place, in_place_and_again)
    with uvm_caches():
        model = build(sharder)
        train(model, 1, 6)
        saved = vectors(model)
        ckpt.save(path, {"model": model})
        wrong = []
        for route, load in itertools.product(routes, (our_load, stock_load)):
            train(model, 1, 2, 7)
            assert not torch.equal(vectors(model), saved)
            route(load, path, model)
            if not torch.equal(vectors(model), saved):
                wrong.append((route, load))
                into_module(our_load, path, model)
    return wrong


@pytest.mark.parametrize("sharder", SHARDERS)
def test_a_rollback_replaces_the_cached_rows(tmp_path, sharder):
    # That route has nothing of ours in it, and shows that the stand-in can undo a load.
    expected = [(into_wrapper, stock_load)] if sharder == "stock" else []
    assert Spec(2).run(roll_back, tmp_path, sharder) == [expected] * 2


def load_one_table(spec):
    with uvm_caches():
        model = build()
        key = "sparse.embedding_bags.a.weight"
        weight = model.state_dict()[key]
        train(model, 1, 2)
        expected = vectors(model)
        expected[:, :4] = 7
        weight.local_shards()[0].tensor.fill_(7)
        model.module.load_state_dict({key: weight}, strict=False)
        assert torch.equal(vectors(model), expected)


def test_a_table_that_is_not_loaded_keeps_what_it_has_learned_in_the_cache():
    Spec(1).run(load_one_table)


def save_in_each_way(spec, path, sharder):
    with uvm_caches() as cached, ckpt.Checkpointer() as checkpointer:
        model, expected = build(sharder), {}
        saves = {
            "full": checkpointer.save,
            "delta": partial(checkpointer.save, parent=path / "full"),
            "async": checkpointer.async_save,
            "async_delta": partial(checkpointer.async_save, parent=path / "delta"),
        }
        for row, (name, save) in enumerate(saves.items()):
            train(model, row, ROWS - 1)
            expected[name] = vectors(model)
            result = save(path / name, {"model": model})
            assert cached(), "a save leaves the cache warm"
            train(model, 5)
            if "async" in name:
                result.result()
        for name in saves:
            ckpt.load(path / name, {"model": model})
            assert torch.equal(vectors(model), expected[name]), name


@pytest.mark.parametrize("sharder", SHARDERS)
def test_each_kind_of_save_has_the_rows_that_are_only_in_the_cache(tmp_path, sharder):
    Spec(2).run(save_in_each_way, tmp_path, sharder)


def test_an_unsharded_fused_collection_is_saved_and_rolled_back(tmp_path):
    with uvm_caches():
        bags = FusedEmbeddingBagCollection(tables(), torch.optim.SGD, {"lr": 0.5}, device=CPU)
        features = Batch(1, 2).features
        bags(features).values().sum().backward()
        ckpt.save(tmp_path / "a", {"bags": bags})
        saved = bags(features).values()
        saved.sum().backward()
        ckpt.load(tmp_path / "a", {"bags": bags})
        assert torch.equal(bags(features).values(), saved)


def interrupt_a_pipeline(spec, path, sharder):
    def load():
        ckpt.load(path, {"model": model})

    def load_and_reset():
        load()
        pipeline.reset()

    def evaluate():
        with ckpt.detached(pipeline):
            vectors(model)

    with prefetching() as look_ups:
        model = build(sharder)
        ckpt.save(path, {"model": model})
        pipeline = PrefetchTrainPipelineSparseDist(model, model.fused_optimizer, CPU)
        batches = (Batch(number % ROWS) for number in itertools.count())
        for interrupt in (model.state_dict, load, load_and_reset, evaluate, model.state_dict, pipeline.reset):
            assert all(ids == slots for ids, slots in look_ups)
            for _ in range(4):
                pipeline.progress(batches)
            assert all(ids == slots for ids, slots in look_ups)
            assert len(kernel_of(model).timesteps_prefetched) == 1
            assert "forward" not in vars(kernel_of(model))
            interrupt()
        pipeline.progress(batches)  # after TorchRec's bare reset, which shows that the stand-in sees wrong slots
        assert look_ups[-1][0] != look_ups[-1][1]


@pytest.mark.parametrize("sharder", SHARDERS)
def test_each_batch_of_a_prefetching_pipeline_keeps_its_own_slots(tmp_path, sharder):
    Spec(1).run(interrupt_a_pipeline, tmp_path, sharder)


def go_on_two_batches_ahead(spec, path):
    """As in a StagedTrainPipeline, the next batch is prefetched before this one is looked up."""
    with prefetching() as look_ups:
        model = build()
        ckpt.save(path, {"model": model})
        kernel = kernel_of(model)
        batches = [Batch(row).features for row in (0, 1, 2, 2, 2, 3, 4, 5, 6)]
        kernel.prefetch(batches[0].values(), batches[0].offsets())
        for step, (batch, following) in enumerate(itertools.pairwise(batches)):
            if step == 2:
                ckpt.load(path, {"model": model})
            kernel.prefetch(following.values(), following.offsets())
            kernel(batch.values(), batch.offsets())
        assert [slots for _, slots in look_ups] == [batch.values().tolist() for batch in batches[:-1]]


def test_a_batch_from_before_a_load_does_not_take_the_slots_of_the_next(tmp_path):
    Spec(1).run(go_on_two_batches_ahead, tmp_path)
