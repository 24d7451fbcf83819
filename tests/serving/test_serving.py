"""`load_model`, against TorchRec's own quantization of the unsharded float model."""

import copy
import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.distributed import sharding_plan as sp
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.inference.modules import DEFAULT_SHARDERS, quantize_inference_model
from torchrec.modules.feature_processor_ import PositionWeightedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import ckpt
import converters
from ckpt.state.compat.inference import quantized_shards
from ckpt.storage.local import LocalStore
from tests import jobs, zoo
from tests.jobs import Spec
from tests.stock import WEIGHT, cut, rand, write_dcp

pytestmark = [pytest.mark.slow, pytest.mark.each_release]
load_model = functools.partial(ckpt.serving.load_model, device="cpu")  # as the reference is
DTYPES = {8: torch.int8, 4: torch.quint4x2}
MODULES = {"ebc": "a", "ec": "b", "fp": "c"}
TWO, BOTH = ShardingEnv.from_local(2, 0), {"cpu": ShardingEnv.from_local(2, 0), "cuda": ShardingEnv.from_local(2, 0)}


def columns_at(*placements):
    """What `column_wise([0, 1], device_types=...)` makes, which TorchRec 1.3 lacks."""

    def generate(*args):
        sharding = sp.column_wise([0, 1])(*args)
        for shard, placement in zip(sharding.sharding_spec.shards, placements, strict=True):
            shard.placement = type(shard.placement)(placement)
        return sharding

    return generate


ON_GPU = columns_at("rank:0/cuda:0", "rank:1/cuda:1")
PLANS = {  # the sharding of each module's table, and the environment
    "table-wise": (sp.table_wise(1), sp.table_wise(0), sp.table_wise(1), TWO),
    "column-wise": (sp.column_wise([1, 0, 1, 0]), ON_GPU, sp.column_wise([0, 1]), TWO),
    "row-wise": (sp.row_wise(), sp.row_wise(), sp.table_wise(0), TWO),
    "mixed": (sp.table_wise(0, "cpu"), sp.table_wise(1, "cuda"), ON_GPU, BOTH),
    "rows on both": (sp.row_wise(([15, 6], ["cpu", "cuda"])), sp.row_wise(), sp.table_wise(1, "cuda"), BOTH),
}


class Served(nn.Module):
    """One level down, since TorchRec cannot quantize a feature-processed module at the top."""

    def __init__(self, device):
        super().__init__()
        self.zoo = zoo.Zoo(torch.device(device), collisions=False)

    def forward(self, features):
        parts = self.zoo.ebc(features)["a"], self.zoo.ec(features)["b"].values(), self.zoo.fp(features)["c"]
        return *parts, self.zoo(features)


def _train(spec, path):
    model, optimizer = zoo.build(spec, collisions=False)
    for step in range(3):
        zoo.train(model, optimizer, [step])
        model.sync()
    ckpt.save(path, {"model": {"zoo": model}, "optim": optimizer})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    Spec(4, group=2).run(_train, folder / "float")
    references = {}
    for bits, dtype in DTYPES.items():
        converters.convert(folder / "float", folder / f"{bits}.safetensors", quantize=f"int{bits}")
        ckpt.load(folder / "float", {"model": (model := Served("cpu"))})
        assert not model.zoo.fp._feature_processors.position_weights["c"].eq(1).all()
        references[bits] = quantize_inference_model(model, quantization_dtype=dtype, fp_weight_dtype=dtype).eval()
    return folder, references


def meta_model():
    with torch.device("meta"):
        return Served("meta")


def plan_of(model, *shardings):
    sharders = {**sp.get_module_to_default_sharders(), **{sharder.module_type: sharder for sharder in DEFAULT_SHARDERS}}
    plans = {}
    for (path, table), how in zip(MODULES.items(), shardings):
        module = getattr(model.zoo, path)
        plans[f"zoo.{path}"] = sp.construct_module_sharding_plan(
            module, {table: how}, sharders[type(module)], 2, 2, "cpu"
        )
    return ShardingPlan(plans)


def assert_serves(model, reference, exact=True):
    for got, want in zip(model(zoo.batch(1)), reference(zoo.batch(1)), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0 if exact else 1e-6)
        assert want.abs().sum() > 0


@pytest.mark.parametrize("bits", DTYPES)
@pytest.mark.parametrize("name", PLANS)
def test_outputs_equal_torchrecs_own(trained, name, bits):
    (folder, references), (*shardings, env), model = trained, PLANS[name], meta_model()
    for path, options in ((f"{bits}.safetensors", {}), ("float", {"quantize": f"int{bits}"})):
        served = load_model(model, folder / path, plan=plan_of(model, *shardings), env=env, **options)
        assert_serves(served, references[bits], exact="row" not in name)
        assert type(served.zoo.fp).__name__ == "ShardedQuantFeatureProcessedEmbeddingBagCollection"
        whole = references[bits].zoo.ebc._emb_modules[0].split_embedding_weights_with_scale_bias(2)[0]
        for _, (row, column), parts in quantized_shards(served.zoo.ebc):
            for part, own, first in zip(parts, whole, (column * bits // 8, 0, 0)):
                assert torch.equal(part, own[row : row + len(part), first : first + part.shape[1]])


@pytest.mark.parametrize("env", [None, TWO], ids=["unsharded", "no plan"])
def test_the_defaults(trained, env):
    assert_serves(load_model(meta_model(), trained[0] / "float", env=env), trained[1][8])


def test_a_plan_in_padded_bytes_is_put_right(trained):
    plan = plan_of(trained[1][8], sp.column_wise([0, 1]), sp.row_wise(), sp.table_wise(0))
    assert plan.plan["zoo.ebc"]["a"].sharding_spec.shards[0].shard_sizes[1] != 16
    assert_serves(load_model(meta_model(), trained[0] / "8.safetensors", plan=plan), trained[1][8])


@pytest.mark.parametrize(
    ("shardings", "env", "words"),
    [
        ((sp.table_wise(0), sp.table_wise(0), sp.table_wise(0, "cpu")), BOTH, "'c'.*must all be on the GPU"),
        ((sp.table_wise(0), sp.table_wise(0), columns_at("rank:0/cpu", "rank:0/cuda:0")), BOTH, "'c'.*GPU"),
        ((sp.table_wise(0), sp.table_wise(0), sp.row_wise()), TWO, "'c'.*only as"),
        ((sp.table_wise(0), sp.column_wise([0, 1])), TWO, "'b'.*cuda"),
        ((sp.data_parallel(),), TWO, "'a' is data_parallel"),
        ((sp.table_wise(0, "cuda"),), {"cpu": TWO}, "'a'.*no entry"),
        ((sp.row_wise(),), ShardingEnv.from_local(3, 0), "'a'.*one world size"),
    ],
)
def test_a_plan_that_cannot_run_is_refused(trained, shardings, env, words):
    with pytest.raises(ckpt.CheckpointError, match=words):
        load_model(meta_model(), trained[0] / "float", plan=plan_of(meta_model(), *shardings), env=env)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda zoo: setattr(zoo, "extra", nn.Linear(2, 2)), "lacks model.zoo.extra.weight"),
        (lambda zoo: setattr(zoo, "head", nn.Linear(32, 1, bias=False)), "takes model.zoo.head.bias"),
        (lambda zoo: setattr(zoo, "head", nn.Linear(32, 2)), "1x32 in the checkpoint and 2x32 here"),
        (lambda zoo: zoo.register_buffer("mask", torch.ones(2), persistent=False), "'zoo.mask' is on the meta"),
        (lambda zoo: setattr(zoo, "ebc", EmbeddingBagCollection([EmbeddingBagConfig(21, 64, "a")])), "21x64"),
        (lambda zoo_: setattr(zoo_, "mc", zoo.Zoo().mc), "it lacks .*zoo.mc._embedding_module"),
    ],
)
@pytest.mark.parametrize("path", ["float", "8.safetensors"])
def test_nothing_is_left_unloaded_in_silence(trained, path, change, words):
    with torch.device("meta"):
        change((model := Served("meta")).zoo)
    with pytest.raises(ckpt.CheckpointError, match=words):
        load_model(model, trained[0] / path)


def test_other_bits_than_the_exports_are_refused(trained):
    with pytest.raises(ckpt.CheckpointError, match="int4"):
        load_model(meta_model(), trained[0] / "8.safetensors", quantize="int4")


def _with_processor_dict(device):
    tables = [EmbeddingBagConfig(9, 8, name, feature_names=[name]) for name in "ab"]
    bags = EmbeddingBagCollection(tables, is_weighted=True, device=torch.device(device))
    return FeatureProcessedEmbeddingBagCollection(bags, {name: PositionWeightedModule(3, device) for name in "ab"})


@pytest.mark.parametrize("env", [None, ShardingEnv.from_local(3, 0)], ids=["unsharded", "sharded"])
def test_a_collection_at_the_top_with_a_processor_for_each_feature(tmp_path, env):
    model, features = (
        _with_processor_dict("cpu"),
        KeyedJaggedTensor(["a", "b"], torch.arange(6), lengths=torch.tensor([3, 3])),
    )
    nn.init.uniform_(model._feature_processors["b"].position_weight, 2, 3)
    ckpt.save(tmp_path / "a", {"live": model, "average": _with_processor_dict("cpu")})
    with pytest.raises(ckpt.CheckpointError, match="prefix="):
        load_model(_with_processor_dict("meta"), tmp_path / "a")
    served = load_model(_with_processor_dict("meta"), tmp_path / "a", env=env, prefix="live")
    for name in "ab":
        torch.testing.assert_close(served(features)[name], model(features)[name], rtol=0, atol=0.012)


@pytest.mark.parametrize("kind", ["pea", "vle"])
def test_pea_and_vle_serve_as_their_tables_do(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(jobs, "rank_device", lambda: "cpu")
    ckpt.save(tmp_path / "a", {"model": (model := jobs.Model(kind, "cpu"))})
    served, features = load_model(jobs.Model(kind), tmp_path / "a", env=TWO), jobs.batch(0, rank=0)[0]
    torch.testing.assert_close(served(features), model(features), rtol=0, atol=0.005)


@pytest.mark.long
def test_the_sample():
    output = subprocess.run([sys.executable, "-m", "samples.serve"], capture_output=True, text=True, check=True).stdout
    assert output.endswith("float model: 0\n")


def test_mean_pooling_is_not_served_by_rows(tmp_path):
    def model(device):
        table = EmbeddingBagConfig(10, 8, "t", feature_names=["t"], pooling=PoolingType.MEAN)
        return nn.ModuleDict({"ebc": EmbeddingBagCollection([table], device=torch.device(device))})

    ckpt.save(tmp_path / "a", {"model": model("cpu")})
    tables = sp.construct_module_sharding_plan(model("meta")["ebc"], {"t": sp.row_wise()}, None, 2, 2, "cpu")
    with pytest.raises(ckpt.CheckpointError, match="pools by mean"):
        ckpt.serving.load_model(model("meta"), tmp_path / "a", plan=ShardingPlan({"ebc": tables}))


def one_collection(rows, dim):
    return EmbeddingBagCollection([EmbeddingBagConfig(rows, dim, "t")], device=torch.device("meta"))


ID_MAP = "model._managed_collision_collection._managed_collision_modules.t"


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({WEIGHT: rand(4, 4), "model.itep.t_itp_address_lookup": torch.arange(8)}, "pruned"),
        ({WEIGHT: cut(rand(4, 4), 0, [2, 2]), "model.itep.t_itp_address_lookup": torch.arange(8)}, "pruned"),
        ({WEIGHT: cut(torch.zeros(2, 1), 0, [1, 1])}, "dynamic"),
        (
            {
                WEIGHT: rand(4, 4),
                f"{ID_MAP}._mch_sorted_raw_ids": torch.arange(4),
                f"{ID_MAP}._mch_remapped_ids_mapping": torch.arange(4),
            },
            "managed-collision",
        ),
    ],
)
def test_rows_that_ids_do_not_number_are_not_served(tmp_path, entries, words):
    source = write_dcp(tmp_path / "a", entries)
    with pytest.raises(ckpt.CheckpointError, match=f"t' cannot be moved.*{words}"):
        load_model(nn.ModuleDict({"ebc": one_collection(4, 4)}), source, strict=False)


ROWS = "model._embedding_module.embedding_bags.t.weight"
MAPPED = {f"{ID_MAP}._mch_sorted_raw_ids": torch.arange(4), f"{ID_MAP}._mch_remapped_ids_mapping": torch.arange(4)}
PRUNED = {"model._itep_module.t_itp_address_lookup": torch.arange(8) % 4}


def vectors(collection):
    ones = torch.ones(4, dtype=torch.int64)
    return collection(KeyedJaggedTensor(["t"], torch.arange(4), lengths=ones)).values()


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("heights", [[4], [2, 2]])
@pytest.mark.parametrize("id_map", [MAPPED, PRUNED])
def test_the_collection_behind_an_id_map_is_served_by_row(tmp_path, id_map, heights, exported):
    rows = rand(4, 4)
    source = write_dcp(tmp_path / "a", {ROWS: cut(rows, 0, heights), **id_map})
    if exported:
        converters.convert(source, tmp_path / "b", quantize=["int8"])
        source = tmp_path / "b"
    with pytest.warns(ckpt.CheckpointWarning, match="numbers of rows and not raw ids"):
        served = load_model(one_collection(4, 4), source)
    torch.testing.assert_close(vectors(served), rows, rtol=0, atol=0.02)


def test_a_pruned_table_is_served_with_its_addresses_if_it_has_one_row_shard(tmp_path):
    model = nn.ModuleDict({"_embedding_module": one_collection(4, 4), "_itep_module": nn.Module()})
    model["_itep_module"].register_buffer("t_itp_address_lookup", torch.zeros(8, dtype=torch.int64))
    rows = rand(4, 4)
    served = load_model(model, write_dcp(tmp_path / "a", {ROWS: rows, **PRUNED}))
    assert served["_itep_module"].t_itp_address_lookup.tolist() == [0, 1, 2, 3] * 2
    torch.testing.assert_close(vectors(served["_embedding_module"]), rows, rtol=0, atol=0.02)
    with pytest.raises(ckpt.CheckpointError, match="must keep its 2 row shards"):
        load_model(model, write_dcp(tmp_path / "b", {ROWS: cut(rows, 0, [2, 2]), **PRUNED}))


class Counted(nn.Module):
    def __init__(self, dtype, seen=0, label=""):
        super().__init__()
        self.register_buffer("seen", torch.tensor([seen], dtype=dtype))
        self.label = label

    def get_extra_state(self):
        return self.label

    def set_extra_state(self, label):
        self.label = label


def test_buffers_and_extra_state_keep_their_values(tmp_path):
    state = Counted(torch.int64, 300, "trained").state_dict()
    source = write_dcp(tmp_path / "a", {f"model.{key}": value for key, value in {**state, "old": rand(1)}.items()})
    with pytest.warns(ckpt.CheckpointWarning, match="model.old"):
        served = load_model(Counted(torch.int32), source, strict=False)
    assert (served.seen.item(), served.label) == (300, "trained")
    with pytest.raises(ckpt.CheckpointError, match="300, which cannot become uint8"):
        load_model(Counted(torch.uint8), source, strict=False)


@pytest.mark.parametrize("name", [None, "column-wise", "row-wise"])
@pytest.mark.parametrize("exported", [False, True], ids=["float", "exported"])
def test_an_updated_model_equals_a_fresh_one(trained, tmp_path, monkeypatch, name, exported):
    def serve(path):
        *shardings, env = PLANS[name] if name else [None]
        plan = plan_of(meta_model(), *shardings) if name else None
        return load_model(meta_model(), path, plan=plan, env=env, quantize={"a": "int4"})

    def assert_fresh(path):
        fresh = serve(path)
        assert_serves(served, fresh)
        for module in MODULES:
            shards = (list(quantized_shards(getattr(model.zoo, module))) for model in (served, fresh))
            for (_, _, got), (_, _, want) in zip(*shards, strict=True):
                assert all(map(torch.equal, got, want))

    ckpt.load(trained[0] / "float", {"model": (model := Served("cpu"))})
    for step in range(4):
        with torch.no_grad():
            for weight in model.parameters():
                weight[step % len(weight)] += 0.25
        ckpt.save(tmp_path / f"float-{step}", {"model": model})
        edits = {"quantize": ["int8", "a=int4"]} if exported else {}
        parent = tmp_path / str(step - 1) if step else None
        converters.convert(tmp_path / f"float-{step}", tmp_path / str(step), parent=parent, **edits)

    served = copy.deepcopy(serve(tmp_path / "0")) if name is None else serve(tmp_path / "0")
    opened = []
    monkeypatch.setattr(LocalStore, "open", lambda *args, real=LocalStore.open: opened.append(args[1]) or real(*args))
    for step, read in ((1, {"1"}), (3, {"2", "3"}), (2, {"0", "1", "2"})):
        opened.clear()
        ckpt.serving.update_model(served, tmp_path / str(step))
        assert {Path(file).parent.name for file in opened if file.endswith(".distcp")} == read
        assert_fresh(tmp_path / str(step))


def test_an_update_of_one_column_block_and_its_refusals(tmp_path):
    def bags(rows=50):
        return EmbeddingBagCollection([EmbeddingBagConfig(rows, 32, "t")], device=torch.device("meta"))

    key = "embedding_bags.t.weight"
    table = rand(50, 32)
    write_dcp(tmp_path / "a", {key: table})
    served = load_model(bags(), tmp_path / "a")
    table[7, 20] = 9
    write_dcp(tmp_path / "b", {key: cut(table, 1, [16, 16])})
    converters.convert(tmp_path / "b", tmp_path / "delta", parent=tmp_path / "a")
    ckpt.serving.update_model(served, tmp_path / "delta")
    want = load_model(bags(), tmp_path / "b").state_dict()
    torch.testing.assert_close(served.state_dict(), want, rtol=0, atol=0)

    write_dcp(tmp_path / "larger", {key: rand(60, 32)})
    converters.convert(tmp_path / "a", tmp_path / "int4", quantize="int4")
    for path, message in (("larger", "60x"), ("int4", "needs 50x32 values of int8")):
        with pytest.raises(ckpt.CheckpointError, match=message):
            ckpt.serving.update_model(served, tmp_path / path)
    torch.testing.assert_close(served.state_dict(), want, rtol=0, atol=0)
    with pytest.raises(ckpt.CheckpointError, match="not a model that load_model has returned"):
        ckpt.serving.update_model(bags(), tmp_path / "a")


@pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")
def test_an_update_of_ids_that_the_load_had_rearranged(tmp_path):
    module = "_managed_collision_collection._managed_collision_modules.t"
    ids_key = f"{module}._mch_sorted_raw_ids"
    slots_key = f"{module}._mch_remapped_ids_mapping"

    def model():
        id_map = nn.Module()
        for key in (ids_key, slots_key):
            id_map.register_buffer(key.rpartition(".")[2], torch.zeros(1024, dtype=torch.int64))
        bags = EmbeddingBagCollection([EmbeddingBagConfig(1024, 32, "t")], device=torch.device("meta"))
        collection = nn.ModuleDict({"_managed_collision_modules": nn.ModuleDict({"t": id_map})})
        return nn.ModuleDict({"_embedding_module": bags, "_managed_collision_collection": collection})

    # The first rank has two free slots, so the load moves the second rank's ids up by two.
    ids = torch.full((1024,), torch.iinfo(torch.int64).max)
    ids[:510] = torch.arange(510)
    ids[512:912] = torch.arange(3000, 3400)
    state = {"_embedding_module.embedding_bags.t.weight": rand(1024, 32), ids_key: ids, slots_key: torch.arange(1024)}
    write_dcp(tmp_path / "a", {key: cut(value, 0, [512, 512]) for key, value in state.items()})
    served = load_model(model(), tmp_path / "a")
    assert not torch.equal(served.state_dict()[ids_key], ids)

    ids[510:512] = torch.tensor([2000, 2001])
    ckpt.save(tmp_path / "b", state, parent=tmp_path / "a")
    ckpt.serving.update_model(served, tmp_path / "b")
    assert torch.equal(served.state_dict()[ids_key], ids)
    torch.testing.assert_close(served.state_dict(), load_model(model(), tmp_path / "b").state_dict(), rtol=0, atol=0)


def test_the_sample_of_deltas(tmp_path, capsys):
    from samples import deltas

    for _ in range(2):
        deltas.main(tmp_path)
    printed = capsys.readouterr().out
    assert "step 1:  51.2 MB, whole" in printed and "step 8:   1.0 MB, a delta" in printed
    assert printed.count("The updated model equals") == 2
