"""An edit takes along all that belongs to a table, agrees with the same edit in a load, and knows no special name."""

import dataclasses
import random
import re
import shlex

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckpt
import converters
from ckpt.core.errors import UsageError
from ckpt.tables.parameter_record import ParameterRecord
from samples.local_ranks import run_ranks
from tests.training import grid

pytestmark = pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")

ORDER = [5, 5, 3, 2, 1, 0]
SEEDS = [*range(6), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(6, 60))]


def drawn(seed, **fixed):
    """Returns a point with awkward names, some of which an option's syntax could take for its own."""
    source = random.Random(seed)
    point = grid.draw(source, **fixed)
    names = grid.draw_names(source)
    item = source.choice([names.item, names.item, "a=b", " spaced "])
    return dataclasses.replace(point, names=dataclasses.replace(names, item=item))


def saved(path, point, steps=range(2)):
    job = grid.Job(point).train(steps)
    ckpt.save(path, job.state)
    return job


def loaded(path, point, **options):
    job = grid.Job(point, seed=1)
    ckpt.load(path, job.state, **options)
    return job


def name_of_item(job):
    """A table's bare name may also be that of a child or a top-level entry, so this has its module path."""
    return job.name_of("item").removesuffix(".weight")


def has_rows(key, value):
    return key.startswith("item.") and value.dim() == 2


@pytest.mark.parametrize("seed", SEEDS)
def test_an_edit_and_a_load_give_what_the_load_with_that_edit_gives(tmp_path, seed):
    point = drawn(seed)
    name = name_of_item(saved(tmp_path / "a", point))

    shorter = dataclasses.replace(point, rows=4)
    converters.convert(tmp_path / "a", tmp_path / "cut", resize=[f"{name}=4"])
    offline = loaded(tmp_path / "cut", shorter).train(range(2, 3))
    live = loaded(tmp_path / "a", shorter, resize=True).train(range(2, 3))
    assert not grid.differences(offline.snapshot(), live.snapshot())

    converters.convert(tmp_path / "a", tmp_path / "without", exclude=[name])
    live = loaded(tmp_path / "a", point, exclude=[name]).snapshot()
    assert not grid.differences(loaded(tmp_path / "without", point, strict=False).snapshot(), live)
    assert torch.equal(live["item.weight"], grid.Job(point, seed=1).snapshot()["item.weight"])


@pytest.mark.parametrize("seed", SEEDS)
def test_state_and_ties_follow_the_rows_whatever_the_names_are(tmp_path, seed):
    point = drawn(100 + seed)
    job = saved(tmp_path / "a", point)
    before = job.snapshot()
    name = name_of_item(job)

    np.save(tmp_path / "or=der.npy", ORDER)
    converters.convert(tmp_path / "a", tmp_path / "remapped", remap=[f"{name}={tmp_path / 'or=der.npy'}"])
    want = {key: value[ORDER] if has_rows(key, value) else value for key, value in before.items()}
    assert not grid.differences(loaded(tmp_path / "remapped", point).snapshot(), want)

    rows = np.ones((6, grid.DIM), np.float32)
    np.save(tmp_path / "rows.npy", rows)
    converters.convert(tmp_path / "a", tmp_path / "set", set=[f"{name}={tmp_path / 'rows.npy'}"])
    want = {key: torch.zeros_like(value) if has_rows(key, value) else value for key, value in before.items()}
    want["item.weight"] = torch.from_numpy(rows)
    assert not grid.differences(loaded(tmp_path / "set", point).snapshot(), want)

    converters.convert(tmp_path / "set", tmp_path / "back", set={name: tmp_path / "a"})
    assert not grid.differences(loaded(tmp_path / "back", point).snapshot(), before)

    keys = {job.key_of("item"), job.key_of("user")}
    assert {table.key for table in ckpt.inspect(tmp_path / "a").tables} == keys
    assert [table.key for table in ckpt.stats(tmp_path / "a", include=[name]).tables] == [job.key_of("item")]
    converters.export(tmp_path / "a", name, tmp_path / "out.npy")
    assert np.array_equal(np.load(tmp_path / "out.npy"), before["item.weight"])


def remap_a_sharded_job(folder):
    point = grid.Point(tables="data_parallel", dense="adam", holder="plain")
    before = saved(folder / "a", point).snapshot()
    if torch.distributed.get_rank() == 0:
        np.save(folder / "order.npy", ORDER)
        converters.convert(folder / "a", folder / "b", remap={"item": folder / "order.npy"})
    torch.distributed.barrier()
    want = {key: value[ORDER] if has_rows(key, value) else value for key, value in before.items()}
    assert not grid.differences(loaded(folder / "b", point).snapshot(), want)


def test_a_plain_optimizer_follows_a_data_parallel_table(tmp_path):
    run_ranks(2, remap_a_sharded_job, tmp_path)


def tied_model():
    model = nn.ModuleDict({"item": nn.Embedding(6, 4), "head": nn.Linear(4, 6, bias=False)})
    model.head.weight = model.item.weight
    return model


@pytest.mark.parametrize(("name", "is_a_guess"), [("a", True), ("a.pt", False)])
def test_a_tie_is_found_without_a_record(tmp_path, name, is_a_guess):
    model = tied_model()
    state = {"model": model.state_dict()}
    if is_a_guess:
        dcp.save(state, checkpoint_id=tmp_path / name, no_dist=True)
    else:
        torch.save(state, tmp_path / name)
    np.save(tmp_path / "order.npy", ORDER)
    notes = converters.convert(tmp_path / name, tmp_path / "b", remap={"item": tmp_path / "order.npy"}).notes
    assert any(note.kind == "inferred" and note.key == "model.head.weight" for note in notes) == is_a_guess
    ckpt.load(tmp_path / "b", {"model": (fresh := tied_model())})
    assert torch.equal(fresh.item.weight, model.item.weight[ORDER])


def sparse_job(rows):
    model = nn.ModuleDict({"item": nn.Embedding(rows, 4, sparse=True)})
    return {"model": model, "optim": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}


def momentum(state):
    return state["optim"].state[state["model"].item.weight]["momentum_buffer"].to_dense()


def test_sparse_momentum_follows_its_rows(tmp_path):
    state = sparse_job(6)
    (state["model"].item(torch.tensor([5, 1, 4, 1])) * torch.rand(4, 4)).sum().backward()
    state["optim"].step()
    ckpt.save(tmp_path / "a", state)
    np.save(tmp_path / "order.npy", ORDER)
    converters.convert(tmp_path / "a", tmp_path / "b", remap={"item": tmp_path / "order.npy"}, resize={"item": 5})
    ckpt.load(tmp_path / "b", fresh := sparse_job(5))
    assert torch.equal(momentum(fresh), momentum(state)[ORDER[:5]])
    ckpt.load(tmp_path / "a", fresh := sparse_job(9), resize=True)
    assert torch.equal(momentum(fresh), torch.cat([momentum(state), torch.zeros(3, 4)]))


def test_the_resize_that_a_load_recommends_changes_only_that_table(tmp_path):
    def state(rows):
        return {top: nn.ModuleDict({"a b": nn.Embedding(own, 4)}) for top, own in (("model", rows), ("other", 6))}

    ckpt.save(tmp_path / "a", state(6))
    with pytest.raises(ckpt.CheckpointError, match="--resize") as refusal:
        ckpt.load(tmp_path / "a", state(9))
    size = shlex.split(re.search(r"--resize (.*?)`", str(refusal.value))[1])
    converters.convert(tmp_path / "a", tmp_path / "b", resize=size)
    ckpt.load(tmp_path / "b", state(9))


def test_plans_and_globs_for_serving_leave_torch_embeddings_alone(tmp_path):
    job = grid.Job(grid.Point())
    ckpt.save(tmp_path / "a", {"model": job.model, "positions": nn.Embedding(6, 4)})
    result = converters.convert(tmp_path / "a", tmp_path / "b", quantize="int8", resize={"positions": 7})
    assert {table.table for table in result.tables} == {"sparse.item", "sparse.user"}
    weight = ckpt.open(tmp_path / "b")["positions"]
    assert (weight.shape, weight.dtype) == ((7, 4), np.float32)
    with pytest.raises(UsageError, match="not in a collection of TorchRec's"):
        converters.reshard(tmp_path / "a", tmp_path / "c", ckpt.Topology(2), sharding={"positions": "row_wise"})


@pytest.mark.parametrize("seed", SEEDS)
def test_a_rename_offline_and_in_a_load_gives_the_saved_job(tmp_path, seed):
    point = drawn(200 + seed)
    job = saved(tmp_path / "a", point)
    new_name = random.Random(seed).choice(["c=d", " other ", "1"])
    renamed = dataclasses.replace(point, names=dataclasses.replace(point.names, item=new_name))
    rename = {job.name_of("item"): grid.Job(renamed).name_of("item")}
    converters.convert(tmp_path / "a", tmp_path / "b", rename=rename)
    assert not grid.differences(loaded(tmp_path / "b", renamed).snapshot(), job.snapshot())
    assert not grid.differences(loaded(tmp_path / "a", renamed, rename=rename).snapshot(), job.snapshot())


def embedding_job(rows):
    model = nn.ModuleDict({"item": nn.Embedding(rows, 4)})
    return {"model": model, "optim": torch.optim.Adagrad(model.parameters())}


def weight_and_sum(state):
    weight = state["model"].item.weight
    return torch.stack([weight.detach(), state["optim"].state[weight]["sum"]])


def edit_what_the_ranks_hold_differently(folder):
    rank = torch.distributed.get_rank()
    torch.manual_seed(rank)
    state = embedding_job(6)
    state["model"].item(torch.arange(6)).square().sum().backward()
    state["optim"].step()
    ckpt.save(folder / "a", state)
    if rank == 0:
        np.save(folder / "order.npy", ORDER)
        converters.convert(folder / "a", folder / "b", remap={"item": folder / "order.npy"}, resize={"item": 4})
    torch.distributed.barrier()
    ckpt.load(folder / "b", fresh := embedding_job(4))
    assert torch.equal(weight_and_sum(fresh), weight_and_sum(state)[:, ORDER[:4]])


def test_the_ranks_own_copies_follow(tmp_path):
    run_ranks(2, edit_what_the_ranks_hold_differently, tmp_path)


def resize_an_embedding_under_fsdp(folder):
    def sharded(rows):
        model = nn.ModuleDict({"item": nn.Embedding(rows, 4)})
        fully_shard(model.item, mesh=init_device_mesh("cpu", (2,)))
        return {"model": model}

    ckpt.save(folder / "a", state := sharded(6))
    if torch.distributed.get_rank() == 0:
        converters.convert(folder / "a", folder / "b", resize={"item": 4})
        converters.reshard(folder / "b", folder / "c", ckpt.Topology(4))
        assert ckpt.inspect(folder / "c").bytes_per_rank == [16] * 4
    torch.distributed.barrier()
    ckpt.load(folder / "c", fresh := sharded(4))
    assert torch.equal(fresh["model"].item.weight.full_tensor(), state["model"].item.weight.full_tensor()[:4])


def test_an_embedding_under_fsdp_stays_sharded(tmp_path):
    run_ranks(2, resize_an_embedding_under_fsdp, tmp_path)


@pytest.mark.parametrize("writer", ["without a record", "stock"])
def test_positions_and_param_names_tell_whose_state_it_is(tmp_path, monkeypatch, writer):
    job = grid.Job(grid.Point(tables="embedding")).train(range(2))
    if writer == "stock":
        job.dense.param_groups[0]["param_names"] = [name for name, _ in job.model.named_parameters()]
        dcp.save(job.state, checkpoint_id=tmp_path / "a", no_dist=True)
    else:
        monkeypatch.setattr(ParameterRecord, "joined", lambda records: ParameterRecord())
        ckpt.save(tmp_path / "a", job.state)
    np.save(tmp_path / "order.npy", ORDER)
    converters.convert(tmp_path / "a", tmp_path / "b", remap={"item": tmp_path / "order.npy"})
    assert np.array_equal(ckpt.open(tmp_path / "b")["optim.state.1.sum"][:], job.snapshot()["item.sum"][ORDER])
