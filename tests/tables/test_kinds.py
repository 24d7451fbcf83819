"""Tables whose rows are found through ids are moved whole or refused, by every operation alike."""

import json
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import sharding_plan
from torchrec.distributed.itep_embeddingbag import ITEPEmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.itep_embedding_modules import ITEPEmbeddingBagCollection
from torchrec.modules.itep_modules import GenericITEPModule

import ckpt
import converters
from converters.resharding import plan_for
from samples.local_ranks import run_ranks
from tests.stock import WEIGHT, assert_same, chunks_of, cut, one_table, rand, read_dcp, snapshot, write_dcp

FOUR = ckpt.Topology(4)
MOVES = {
    "reshard": lambda src, out: converters.reshard(src, out / "x", FOUR),
    "plan": lambda src, out: plan_for(src, FOUR),
    "safetensors": lambda src, out: converters.convert(src, out / "x.safetensors"),
    "shards": lambda src, out: converters.convert(src, out / "x", max_shard_size="1GB"),
    "torch": lambda src, out: converters.convert(src, out / "x.pt"),
    "resize": lambda src, out: converters.convert(src, out / "x", resize={"t": 64}),
}
EXPORTS = {name: job for name, job in MOVES.items() if name not in ("reshard", "plan")}
EDITS = {
    "quantize": lambda src, out: converters.convert(src, out / "x", quantize=8),
    "cast": lambda src, out: converters.convert(src, out / "x", dtype="float16"),
    "rename": lambda src, out: converters.convert(src, out / "x", rename={"t": "u"}),
}


def assert_all_refuse(jobs, source, out, reason):
    for job in jobs.values():
        with pytest.raises(ckpt.CheckpointError, match=f"t' cannot be moved.*{reason}"):
            job(source, out)


def write_dump(folder):
    folder.mkdir(parents=True)
    for rank in range(2):
        ending = f"rank_{rank}.world_size_2"
        (folder / f"t_emb_keys.{ending}").write_bytes(torch.tensor([rank]).numpy().tobytes())
        (folder / f"t_emb_values.{ending}").write_bytes(rand(1, 4).numpy().tobytes())
    (folder / "t_opt_args.json").write_text("{}")


@pytest.fixture
def step(tmp_path):
    write_dcp(tmp_path / "step" / "model", {WEIGHT: torch.zeros(2, 1), "model.head.weight": rand(2, 4)})
    write_dump(tmp_path / "step" / "dynamicemb" / "model.ebc")
    return tmp_path / "step"


@pytest.mark.parametrize(("folder", "jobs"), [("", EXPORTS), ("model", MOVES)])
def test_a_dynamic_table_is_refused_or_left_out(step, tmp_path, folder, jobs):
    assert_all_refuse(jobs | EDITS, step / folder, tmp_path, "dynamic")
    converters.convert(step / folder, tmp_path / "rest", exclude=["t"])
    converters.reshard(tmp_path / "rest", tmp_path / "moved", FOUR)
    assert list(ckpt.open(tmp_path / "moved")) == ["model.head.weight"]


def test_only_a_copy_that_takes_the_dump_along_passes(step, tmp_path):
    converters.convert(step, tmp_path / "copy")
    assert snapshot(tmp_path / "copy" / "dynamicemb") == snapshot(step / "dynamicemb")
    assert_all_refuse(EXPORTS, tmp_path / "copy", tmp_path, "dynamic")
    with pytest.raises(ckpt.CheckpointError, match="dynamic"):
        converters.convert(step / "model", tmp_path / "x")


def test_a_dump_without_a_placeholder(tmp_path):
    (tmp_path / "torch_module").mkdir()
    torch.save({"model_state_dict": {"w": rand(2)}}, tmp_path / "torch_module" / "model.0.pth")
    write_dump(tmp_path / "dynamicemb_module" / "model.ebc")
    assert_all_refuse(MOVES, tmp_path / "torch_module", tmp_path, "dynamic")
    converters.convert(tmp_path / "torch_module", tmp_path / "rest.pt", exclude=["t"])


def test_a_bare_placeholder_is_refused_and_a_narrow_table_is_not(tmp_path):
    source = write_dcp(tmp_path / "a", one_table(cut(torch.zeros(2, 1), 0, [1, 1])))
    assert_all_refuse(MOVES | EDITS, source, tmp_path, "placeholder")
    assert converters.reshard(
        write_dcp(tmp_path / "b", one_table(cut(rand(4, 1), 0, [2, 2]))), tmp_path / "c", FOUR
    ).exact


@pytest.mark.slow
def test_load_and_serving_do_not_pass_over_a_dynamic_table(step):
    with pytest.warns(ckpt.CheckpointWarning, match="dynamic table"):
        ckpt.load(step / "model", {WEIGHT: torch.zeros(2, 1)})
    with pytest.raises(ckpt.CheckpointError, match="dynamic table"):
        ckpt.load(step / "model", {WEIGHT: torch.zeros(4, 1)})
    model = nn.ModuleDict({"ebc": EmbeddingBagCollection([EmbeddingBagConfig(2, 4, "t")], device=torch.device("meta"))})
    with pytest.raises(ckpt.CheckpointError, match="dynamic table"):
        ckpt.serving.load_model(model, step, strict=False)


@pytest.mark.parametrize(
    ("key", "tensor", "pins"),
    [
        ("ebc.embedding_bags.t.remap", torch.arange(20), True),
        ("ebc.lookup", torch.arange(20), True),
        ("mapper.t_addresses", torch.arange(20), True),
        ("ebc.t_row_scores", rand(20), True),
        ("t_tower.0.weight", rand(8, 4), False),
        ("t_tower.positions", rand(20, 4), False),
        ("ebc._feature_processors.t.position_weight", rand(8), False),
        ("ebc.norm.bias", rand(8), False),
    ],
)
def test_an_unknown_sharded_buffer_pins_its_table(tmp_path, key, tensor, pins):
    state = one_table(cut(rand(8, 4), 0, [4, 4]))
    state["model"][key] = cut(tensor, 0, [len(tensor) // 2] * 2)
    source = write_dcp(tmp_path / "a", state)
    if pins:
        converters.convert(source, tmp_path / "copy")
        assert_all_refuse(MOVES, tmp_path / "copy", tmp_path, "sharded buffer")
        converters.convert(source, tmp_path / "x.pt", exclude=[f"model.{key}"])
    else:
        assert converters.reshard(source, tmp_path / "b", FOUR).exact


def test_recorded_roles_outlive_the_keys_that_showed_them(tmp_path):
    source = write_dcp(tmp_path / "a", one_table(cut(rand(6, 8), 1, [4, 4]), cut(rand(12), 0, [6, 6])))
    converters.convert(source, tmp_path / "b", rename={"weight": "w"})
    roles = json.loads((tmp_path / "b" / "ckpt.json").read_text())["roles"]
    assert list(roles.values()) == [["state", "model.ebc.embedding_bags.t.w", "momentum1", "row-wise", True]]
    result = converters.reshard(tmp_path / "b", tmp_path / "c", FOUR, sharding="row_wise")
    assert [note.kind for note in result.notes] == ["inferred", "merged"]


def test_a_rename_can_make_a_table(tmp_path):
    source = write_dcp(tmp_path / "a", {"emb.weight": rand(8, 4)})
    converters.convert(source, tmp_path / "b", rename={"emb": "embedding_bags.t"})
    assert [table.table for table in ckpt.inspect(tmp_path / "b").tables] == ["t"]


def pruned_model(shardings):
    configs = [EmbeddingBagConfig(16, 4, name, feature_names=[name]) for name in shardings]
    bags = EmbeddingBagCollection(configs, device=torch.device("meta"))
    model = nn.ModuleDict({"sparse": ITEPEmbeddingBagCollection(bags, GenericITEPModule(dict.fromkeys(shardings, 32)))})
    sharder = ITEPEmbeddingBagCollectionSharder()
    tables = sharding_plan.construct_module_sharding_plan(
        model["sparse"], shardings, sharder=sharder, device_type="cpu"
    )
    # FBGEMM fills the address lookup only on a GPU.
    with mock.patch.object(torch.ops.fbgemm, "init_address_lookup", create=True):
        return DistributedModelParallel(
            model, device=torch.device("cpu"), plan=ShardingPlan({"sparse": tables}), sharders=[sharder]
        )


def save_pruned(folder):
    rows = {"t": sharding_plan.row_wise()}
    # A rank without a pruned table would put its empty buffers on a GPU.
    whole = {"s": sharding_plan.table_wise(rank=0), "t": sharding_plan.table_wise(rank=1)}
    for name, shardings in (("rows", rows), ("whole", whole)):
        state = pruned_model(shardings).state_dict()
        for value in state.values():
            shards = [shard.tensor for shard in value.local_shards()] if hasattr(value, "local_shards") else [value]
            for shard in shards:
                shard.detach().copy_(torch.randint(8, shard.shape))
        dcp.save({"model": state}, checkpoint_id=folder / name)
        ckpt.save(folder / f"our-{name}", {"model": state})
        ckpt.load(folder / name, {"model": state})


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pruned")
    run_ranks(2, save_pruned, folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rows", "our-rows"])
def test_a_row_wise_pruned_table_keeps_its_shards(pruned, tmp_path, name):
    source = pruned / name
    saved = read_dcp(source)
    assert_all_refuse(MOVES, source, tmp_path, "pruned")
    with pytest.raises(ckpt.CheckpointError, match="pruned"):
        ckpt.load(source, {key: torch.zeros_like(value) for key, value in saved.items()})
    converters.convert(source, tmp_path / "weights", include=["*.weight"])
    assert_all_refuse(MOVES, tmp_path / "weights", tmp_path, "pruned")

    converters.reshard(source, tmp_path / "2d", ckpt.Topology(4, sharding_group_size=2))
    assert_same(read_dcp(tmp_path / "2d"), saved)
    for key in saved:
        assert [chunk[:2] for chunk in chunks_of(tmp_path / "2d", key)] == [
            chunk[:2] for chunk in chunks_of(source, key)
        ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["whole", "our-whole"])
def test_a_table_wise_pruned_table_moves_whole(pruned, tmp_path, name):
    source = pruned / name
    saved = read_dcp(source)
    assert converters.reshard(source, tmp_path / "a", FOUR).exact
    assert_same(read_dcp(tmp_path / "a"), saved)
    converters.convert(tmp_path / "a", tmp_path / "b.safetensors", rename={"t": "u"})
    renamed = {key.replace(".t.", ".u.").replace(".t_itp", ".u_itp") for key in saved}
    assert set(ckpt.open(tmp_path / "b.safetensors")) == renamed
    for sharding in ("row_wise", "data_parallel"):
        with pytest.raises(ckpt.CheckpointError, match="only move whole"):
            converters.reshard(source, tmp_path / "x", FOUR, sharding=sharding)
