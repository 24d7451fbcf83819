"""Whatever stock writers make of a realistic state opens, verifies and reshards with equal values."""

import collections
import json
import pickle
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM
from torchrec.optim import RowWiseAdagrad

import ckpt
import converters
from samples.local_ranks import run_ranks
from tests import stock

DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool]
WORDS = ["encoder", "layers", "0", "weight", "bias", "größe", "层", "a b", "x/y", "100%"]
TABLES = {f"t_cat_{number}": 7 + 3 * number for number in range(26)}


def random_tensor(rng):
    shape = [rng.choice([0, 1, 2, 3, 5, 8, 8, 8]) for _ in range(rng.randrange(4))]
    tensor = (100 * stock.rand(*shape, seed=rng.randrange(1 << 30))).to(rng.choice(DTYPES))
    return tensor.transpose(0, -1) if shape and rng.random() < 0.2 else tensor


def random_name(rng, number):
    return ".".join([*rng.choices(WORDS, k=rng.randrange(3)), f"n{number}_{rng.randrange(1000)}"])


def flat_state(rng):
    return collections.OrderedDict((random_name(rng, n), random_tensor(rng)) for n in range(rng.randrange(200, 300)))


def nested_state(rng, depth=3):
    state = {}
    for number in range(rng.randrange(4, 7)):
        kind = rng.random()
        if depth and (number < 2 or kind < 0.3):
            value = nested_state(rng, depth - 1)
        elif kind < 0.5:
            value = rng.choice([3, 0.5, "text", None, (0.9, 0.99), list(range(30)), rng.getstate()])
        elif kind < 0.6:
            value = [random_tensor(rng) for _ in range(3)]
        else:
            value = random_tensor(rng)
        state[random_name(rng, number)] = value
    return state


def dlrm(device):
    tables = [EmbeddingBagConfig(rows, 8, name, feature_names=[name]) for name, rows in TABLES.items()]
    bags = EmbeddingBagCollection(tables, device=torch.device(device))
    return DLRM(bags, 13, [16, 8], [16, 1], dense_device=torch.device("cpu"))


def backward(model):
    ids = torch.cat([torch.randint(rows, (4,)) for rows in TABLES.values()])
    sparse = KeyedJaggedTensor(list(TABLES), ids, lengths=torch.ones(len(ids), dtype=torch.int32))
    model(torch.rand(4, 13), sparse).sum().backward()


def dlrm_state(rng):
    torch.manual_seed(rng.randrange(1 << 30))
    model = dlrm("cpu")
    optimizer = torch.optim.Adam(model.parameters())
    backward(model)
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}


def only_tensors(state):
    return {key: value.contiguous() for key, value in stock.flat(state).items() if torch.is_tensor(value)}


def dcp_writer(**options):
    def write(state, path, rng):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(path, **options), no_dist=True)
        return stock.flat(state)

    return write


def torch_writer(zipped):
    def write(state, path, rng):
        protocol = rng.randrange(2, pickle.HIGHEST_PROTOCOL + 1)
        torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
        return stock.flat(state)

    return write


def index_writer(save, name):
    def write(state, path, rng):
        tensors = only_tensors(state)
        weight_map = {key: f"part-{rng.randrange(3)}-{name}" for key in tensors}
        path.mkdir()
        for file in set(weight_map.values()):
            save({key: tensors[key] for key in tensors if weight_map[key] == file}, path / file)
        (path / f"{name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        return tensors

    return write


def write_safetensors(state, path, rng):
    save_file(only_tensors(state), path)
    return only_tensors(state)


def write_safetensors_items(state, path, rng):
    return dcp_writer(serialization_format=SerializationFormat.SAFETENSORS)(only_tensors(state), path, rng)


def write_hugging_face(state, path, rng):
    writer = dcp.HuggingFaceStorageWriter(str(path), save_distributed=True)
    dcp.save(only_tensors(state), storage_writer=writer, no_dist=True)
    return only_tensors(state)


WRITERS = {
    "dcp": dcp_writer(),
    "dcp, a file for each item": dcp_writer(single_file_per_rank=False, sync_files=False),
    "dcp, zstd": dcp_writer(_extensions=[ZStandard()]),
    "dcp, safetensors items": write_safetensors_items,
    "dcp, Hugging Face": write_hugging_face,
    "torch": torch_writer(zipped=True),
    "torch, stream": torch_writer(zipped=False),
    "torch, index": index_writer(torch.save, "pytorch_model.bin"),
    "safetensors": write_safetensors,
    "safetensors, index": index_writer(save_file, "model.safetensors"),
}


def check(path, want, run, out):
    stock.assert_same(ckpt.open(path), want)
    assert run("verify", path, "--json")["ok"]
    converters.reshard(path, out, ckpt.Topology(3))
    stock.assert_same(stock.read_dcp(out), want)


@pytest.mark.long_except("*-dcp", "nested_state-*")
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("make", [flat_state, nested_state, dlrm_state], ids=lambda make: make.__name__)
def test_a_stock_checkpoint_opens_verifies_and_reshards(make, writer, tmp_path, run):
    rng = random.Random(f"{make.__name__} {writer}")
    want = WRITERS[writer](make(rng), tmp_path / "in", rng)
    assert len(want) > 40
    check(tmp_path / "in", want, run, tmp_path / "out")


def save_sharded_dlrm(folder):
    """Saves one state in each format that needs ranks."""
    rank = dist.get_rank()
    model = dlrm("meta")
    bags = model.sparse_arch.embedding_bag_collection
    _apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": 0.05})
    choices = [sharding_plan.row_wise(), sharding_plan.table_wise(rank=0), sharding_plan.table_wise(rank=1)]
    shardings = {name: choices[number % 3] for number, name in enumerate(TABLES)}
    plan = sharding_plan.construct_module_sharding_plan(bags, shardings, local_size=2, world_size=2, device_type="cpu")
    plan = ShardingPlan({"sparse_arch.embedding_bag_collection": plan})
    sharded = DistributedModelParallel(model, device=torch.device("cpu"), plan=plan)
    backward(sharded)
    state = {"model": sharded.state_dict(), "optimizer": sharded.fused_optimizer.state_dict()}
    dcp.save(state, checkpoint_id=folder / "dcp")
    dcp.save(state, checkpoint_id=folder / "metadata-a-rank", use_collectives=False)
    for protocol in (2, 5):
        (folder / f"protocol-{protocol}").mkdir(exist_ok=True)
        torch.save(state, folder / f"protocol-{protocol}/rank{rank}.pt", pickle_protocol=protocol)


@pytest.mark.slow
@pytest.mark.long
def test_a_sharded_dlrm_opens_verifies_and_reshards(tmp_path, run):
    (tmp_path / "in").mkdir()
    run_ranks(2, save_sharded_dlrm, tmp_path / "in")
    want = stock.read_dcp(tmp_path / "in/dcp")
    assert sum(key.endswith("momentum1") for key in want) == 26
    for folder in (tmp_path / "in").iterdir():
        check(folder, want, run, tmp_path / folder.name)
