"""One suite over module x layout x sharding type x topology. Each model has a table of every sharding type."""

import copy
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as sp
from torchrec.distributed.shard import shard_modules
from torchrec.distributed.types import CacheAlgorithm, CacheParams, ShardingPlan

import ckpt
from ckpt import modules
from ckpt.state import EmbeddingStateDictBase, layouts
from samples.sharding_2d import rank_device
from tests import jobs, zoo
from tests.jobs import TABLES, Model, Spec
from tests.releases import needs_torchrec, on_each_release, with_collisions_in_2d

pytestmark = pytest.mark.slow
KINDS = ("ebc", "pea", "vle")
CLASSES = {"sharded": ShardedTensor, "dtensor": DTensor}
TOPOLOGIES = [Spec(4), Spec(4, dtensor=True), Spec(4, group=2), Spec(4, group=2, inter_host=True)]


def table_keys(model):
    return {name: f"sparse.{model.module.sparse.table_key(name)}" for name in TABLES}


def full_state(model, layout=None):
    return jobs.gather(ckpt.state_dict(model, layout=layout), jobs.sharding_group(model))


def real_pair(spec):
    """The unsharded model, and the sharded one with the same weights."""
    torch.manual_seed(0)
    plain = Model(spec.module, rank_device()).to(rank_device())
    sharded, optimizer = jobs.build(spec, model=copy.deepcopy(plain))
    if spec.module in ("ebc", "stock"):  # TorchRec's sharder drops CPU weights, and a drop-in does as it does
        sharded.load_state_dict(plain.state_dict())
    return plain, sharded, optimizer


def matches_the_unsharded_module(spec):
    whole = {"tiny": (8,)}  # on a CPU, FBGEMM's backward is wrong for the table that follows an empty shard
    # 2D averages weights, not gradients, which is the same thing only for SGD.
    for kind, rule in [(kind, rule) for kind in KINDS for rule in ["sgd", "adagrad"][: 1 if spec.group else 2]]:
        plain, sharded, optimizer = real_pair(replace(spec, module=kind, fused=rule, dense=rule, sharding=whole))
        torch.testing.assert_close(sharded(jobs.batch(9)[0]), plain(jobs.batch(9)[0]))
        groups = [{"params": plain.mlp.parameters()}]
        for name, weight in plain.sparse.named_parameters():  # FBGEMM's eps is not torch's
            eps = {"eps": 1e-8} if rule == "adagrad" and ".dp." not in name else {}
            groups.append({"params": [weight], **eps})
        reference = jobs.OPTIMIZERS[rule](groups, lr=jobs.LR)
        jobs.train(sharded, optimizer, range(2))
        for step in range(2):
            reference.zero_grad()
            for features, label in (jobs.batch(step, rank) for rank in range(spec.world)):
                (nn.functional.mse_loss(plain(features), label) / spec.world).backward()
            reference.step()
        want = {key: value.cpu() for key, value in plain.state_dict().items()}
        for layout in CLASSES:
            torch.testing.assert_close(
                full_state(sharded, layout), want, rtol=1e-4, atol=1e-6 if rule == "sgd" else 1e-4
            )
        assert sorted(sharded.state_dict()) == sorted(want)
        assert [name for name, _ in sharded.named_parameters()] == [name for name, _ in plain.named_parameters()]
        replicated, everyone = sharded.state_dict()[table_keys(sharded)["dp"]], [None] * spec.world
        dist.all_gather_object(everyone, replicated.cpu())
        assert type(replicated) is torch.Tensor and all(torch.equal(other, replicated.cpu()) for other in everyone)


def equals_the_stock_sharder(spec, path):
    results = []
    for kind in ("stock", "ebc"):
        shardings = {"twcw": (8, 8)}  # the same plan for both
        model, optimizer = jobs.build(replace(spec, module=kind, sharding=shardings))
        jobs.train(model, optimizer, range(2))
        results.append({**jobs.truth(model, optimizer), "output": model(jobs.batch(5)[0]).detach()})
        dcp.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, checkpoint_id=path / kind)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def assert_belongs_to_the_sharding_group(model):
    group = dist.get_process_group_ranks(jobs.sharding_group(model))
    sharded, dtensor = (ckpt.state_dict(model, layout=layout)[table_keys(model)["rw"]] for layout in CLASSES)
    assert dist.get_process_group_ranks(sharded._process_group) == group, "its process group is another"
    assert [shard.placement.rank() for shard in sharded.metadata().shards_metadata] == group
    assert dist.get_process_group_ranks(dtensor.device_mesh.get_group(dtensor.device_mesh.ndim - 1)) == group


def emits_and_loads(spec, path):
    for kind in KINDS:
        own = replace(spec, module=kind, sharding={"cw": (8, 4, 4, 4, 12)})  # uneven, two on one rank
        model, other = jobs.build(own)[0], jobs.build(own, seed=1)[0]
        keys, want, sparse = table_keys(model), full_state(model), other.module.sparse
        assert isinstance(sparse, EmbeddingStateDictBase)
        assert type(model.state_dict()[keys["tw"]]) is (DTensor if spec.dtensor or spec.group else ShardedTensor)
        assert_belongs_to_the_sharding_group(model)
        for layout, other_layout in (tuple(CLASSES), tuple(CLASSES)[::-1]):
            state = ckpt.state_dict(model, layout=layout)
            for name in set(TABLES) - {"dp"}:  # also on ranks without a shard, and for the uneven grid
                assert type(state[keys[name]]) is CLASSES[layout] and state[keys[name]].size() == TABLES[name]
            dcp.save(state, checkpoint_id=path / kind / layout)
            for load in (
                lambda: other.load_state_dict(dict(state)),  # noqa: B023
                lambda: other.load_state_dict(dict(want)),  # noqa: B023
                lambda: dcp.load(ckpt.state_dict(other, layout=other_layout), checkpoint_id=path / kind / layout),  # noqa: B023
            ):
                for _, tensor in (piece for value in other.state_dict().values() for piece in jobs.pieces(value)):
                    tensor.fill_(-7)
                assert (full_state(other)[keys["rw"]] == -7).all(), "entries share memory with the kernels"
                load()
                torch.testing.assert_close(full_state(other), want, rtol=0, atol=0)
        for name, rows in (("tw", 42), ("rw", 104), ("rw", 102)):
            with pytest.raises(RuntimeError, match=f"{name}.weight: size mismatch: {rows}x16"):
                other.load_state_dict({**want, keys[name]: torch.zeros(rows, 16)})
        with pytest.raises(RuntimeError, match="Missing key"):
            other.load_state_dict({key: value for key, value in want.items() if key != keys["tw"]})


def the_whole_suite(spec, path):
    matches_the_unsharded_module(spec)
    equals_the_stock_sharder(spec, path)
    emits_and_loads(spec, path)


@pytest.mark.long_except("stock-2d2-w4")
@pytest.mark.parametrize("spec", [*TOPOLOGIES[:2], on_each_release(TOPOLOGIES[2]), TOPOLOGIES[3]], ids=str)
def test_modules(spec, tmp_path, run):
    spec.run(the_whole_suite, tmp_path)
    run("diff", tmp_path / "stock", tmp_path / "ebc")


def world_for_sharding_group(spec):
    model, _ = jobs.build(spec)
    layouts.sharding_group = lambda env: env.process_group
    with pytest.raises(AssertionError, match="its process group"):
        assert_belongs_to_the_sharding_group(model)


@pytest.mark.long
def test_the_group_check_fails_with_the_world_group():
    Spec(4, group=2, module="pea").run(world_for_sharding_group)


def sync_with_submodule_configs(spec):
    """Two modules with different rank layouts. Each shard is filled with its rank's number."""
    from torchrec.distributed.types import DMPCollectionConfig

    for default, special in (("pea", "stock"), ("ebc", "vle"), ("vle", "pea"), ("pea", "ebc")):
        model = nn.ModuleDict({"a": Model(default).sparse, "b": Model(special).sparse})
        sharders = [jobs.sharder_for(default, model.a), jobs.sharder_for(special, model.b)]
        plans = [
            ShardingPlan({name: jobs.plan_for(spec, model[name], sharder, jobs.generators(spec))})
            for name, sharder in zip("ab", sharders)
        ]
        config = DMPCollectionConfig(type(model.b), plans[1], sharding_group_size=2, use_inter_host_allreduce=True)
        sharded = jobs.shard(spec, model, plans[0], sharders, submodule_configs=[config])
        shards = [jobs.pieces(value)[0][1] for key, value in sharded.state_dict().items() if key.endswith(".rw.weight")]
        for shard in shards:
            shard.fill_(10 ** dist.get_rank())
        sharded.sync()
        want = [[5.5, 5.5, 550, 550][dist.get_rank()], [50.5, 505, 50.5, 505][dist.get_rank()]]
        assert [shard.unique().item() for shard in shards] == want


@pytest.mark.each_release
@needs_torchrec("1.4", "sharding groups by module")
def test_sync_averages_true_replicas_only():
    Spec(4, group=2).run(sync_with_submodule_configs)


def composes(spec):
    for kind in KINDS:
        torch.manual_seed(0)
        plain = Model(kind, rank_device()).to(rank_device())
        names = [name for name, _ in plain.named_parameters()]
        model = copy.deepcopy(plain)
        plan, sharders = jobs.planned(replace(spec, module=kind), model)
        model = shard_modules(model, device=rank_device(), plan=plan, sharders=sharders)
        model.load_state_dict(plain.state_dict())
        for wrap in (lambda m: m, lambda m: fully_shard(m, ignored_params=set(m.sparse.parameters()))):
            model = wrap(model)
            assert list(model.state_dict()) == names == [name for name, _ in model.named_parameters()]
            output = model(jobs.batch(0)[0])
            torch.testing.assert_close(output, plain(jobs.batch(0)[0]))
        output.sum().backward()
        by_planner = DistributedModelParallel(
            Model(kind), device=rank_device(), sharders=modules.get_default_sharders()
        )
        by_planner.load_state_dict(plain.state_dict())
        assert set(by_planner.plan.plan["sparse"]) == set(TABLES)
        torch.testing.assert_close(by_planner(jobs.batch(0)[0]), plain(jobs.batch(0)[0]))


def variable_batches(spec):
    # gloo cannot run row-wise VBE when ranks have different batch sizes, so they have the same.
    # On a CPU the dense kernel has no VBE, so no table is data-parallel.
    plain, sharded, _ = real_pair(replace(spec, module="vle", sharding={"dp": (8,)}))
    sizes, keys = [2 + i % 3 for i in range(len(TABLES))], [f"f_{name}" for name in TABLES]
    ids = torch.arange(sum(sizes)).add(dist.get_rank()) % 3
    inverse = (keys, torch.stack([torch.arange(6) % size for size in sizes]))
    given = {"lengths": torch.ones_like(ids), "stride_per_key_per_rank": [[size] for size in sizes]}
    features = KeyedJaggedTensor(keys, ids, inverse_indices=inverse, **given).to(rank_device())
    torch.testing.assert_close(sharded(features), plain(features))
    with pytest.raises(ckpt.CheckpointError, match="inverse_indices"):
        plain(KeyedJaggedTensor(keys, ids, **given))


@pytest.mark.each_release
@pytest.mark.parametrize("work", [composes, variable_batches])
def test_on_two_ranks(work):
    Spec(2).run(work)


def test_unsharded_outputs():
    features = KeyedJaggedTensor([f"f_{name}" for name in TABLES], torch.arange(8) % 3, lengths=torch.ones(8).long())
    pea, vle = Model("pea", "cpu").sparse, Model("vle", "cpu").sparse
    groups, keyed = pea(features), vle(features)
    assert {name: group.shape[1:] for name, group in groups.items()}["mid"] == (4, 16)
    assert torch.equal(groups["mid"][0, 0], pea.state_dict()["embedding_modules.twcw.weight"][2])
    assert torch.equal(groups["mid"][:, 2], groups["again"][:, 0])
    assert torch.equal(keyed["f_cw"][0], vle.state_dict()["embedding_tables.cw.weight"][1, :12])
    assert keyed["f_tw"].shape == (1, 16)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: modules.PooledEmbeddingArch(jobs.configs(), {"g": ["ftw"]}), "Did you mean 'f_tw'"),
        (lambda: modules.PooledEmbeddingArch(jobs.configs(), {"g": ["f_tw", "f_cw"]}), "one width"),
        (lambda: modules.VariableLengthEmbeddingArch(jobs.configs(), {"f_tw": 17}), "between 1 and its table's 16"),
    ],
)
def test_wrong_configs(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def stock_modules(spec, path):
    model, other = zoo.build(spec)[0], zoo.build(spec, seed=1)[0]
    original, group = model.state_dict(), jobs.sharding_group(model)
    sharded = [key for key, value in original.items() if isinstance(value, tuple(CLASSES.values()))]
    assert {key.split(".")[0] for key in sharded} == {"ebc", "ec", "fp", "mc"} and any("_mch_" in k for k in sharded)
    for layout, other_layout in (tuple(CLASSES), tuple(CLASSES)[::-1]):
        state = ckpt.state_dict(model, layout=layout)
        assert list(state) == list(original)
        for key in sharded:
            assert type(state[key]) is CLASSES[layout]
            addresses = [{(at, t.data_ptr()) for at, t in jobs.pieces(side[key])} for side in (state, original)]
            assert addresses[0] == addresses[1]
        dcp.save(state, checkpoint_id=path / layout)
        dcp.load(ckpt.state_dict(other, layout=other_layout), checkpoint_id=path / layout)
        torch.testing.assert_close(jobs.gather(other.state_dict(), group), jobs.gather(original, group), rtol=0, atol=0)


@pytest.mark.each_release
@pytest.mark.long_except("stock-1d-w2", "stock-2d2-inter-w4")
@pytest.mark.parametrize("spec", [Spec(2), *map(with_collisions_in_2d, TOPOLOGIES[2:])], ids=str)
def test_stock_modules_get_either_layout(spec, tmp_path):
    spec.run(stock_modules, tmp_path)


def write_plan(spec, path):
    model, _ = jobs.build(spec)
    model.plan.plan["sparse"]["rw"].cache_params = CacheParams(CacheAlgorithm.LFU, load_factor=0.5)
    ckpt.save_plan(model, path / f"plan-{dist.get_rank()}.json")


def start_from(spec, path):
    plan = ckpt.load_plan(path)
    assert plan.plan["sparse"]["rw"].cache_params == CacheParams(CacheAlgorithm.LFU, load_factor=0.5)
    assert plan.plan["sparse"]["rw"].ranks == list(range(spec.group_size))
    model, optimizer = jobs.build(spec, seed=3, plan=plan)
    jobs.stock_load_into(model, optimizer, path)
    return jobs.truth(model, optimizer)


@pytest.mark.long_except("pea-*")
@pytest.mark.parametrize(
    "target",
    [
        Spec(4, group=2, module="pea"),
        on_each_release(Spec(4, group=2, inter_host=True, module="vle")),
        Spec(4, module="ebc"),
    ],
    ids=str,
)
def test_plans_go_both_ways(target, tmp_path, run):
    want = Spec(3, module=target.module).run(jobs.stock_save, tmp_path / "a")[0]
    target.run(write_plan, tmp_path)
    (text,) = {file.read_text() for file in tmp_path.glob("plan-*.json")}
    module = json.loads(text)["modules"]["sparse"]
    assert module["tables"]["tw"]["ranks"] == [target.group_size - 1]
    assert (module.get("sharding_group_size"), module.get("inter_host", False)) == (target.group, target.inter_host)
    run("reshard", tmp_path / "a", tmp_path / "b", "--world-size", 4, "--plan", tmp_path / "plan-0.json")
    for got in target.run(start_from, tmp_path / "b"):
        jobs.assert_follows(got, want)


def test_a_plan_saved_without_a_job(tmp_path):
    tables = Model().sparse
    per_table = {name: sp.row_wise() for name in TABLES}
    plan = ShardingPlan({"sparse": sp.construct_module_sharding_plan(tables, per_table, None, 3, 3, "cpu")})
    ckpt.save_plan(plan, tmp_path / "plan.json")
    assert ckpt.load_plan(tmp_path / "plan.json", device_type="cpu").plan == plan.plan


@pytest.mark.long
def test_the_sample_module():
    done = subprocess.run([sys.executable, "-m", "samples.own_module"], capture_output=True, text=True, check=True)
    assert "tables.user.weight: DTensor" in done.stdout


def test_a_plan_that_would_train_wrongly_is_not_passed_in_silence(tmp_path):
    def load(**table):
        modules = {"ebc": {"tables": {"t": {"sharding_type": "row_wise", "shape": [10, 8], **table}}}}
        (tmp_path / "plan.json").write_text(json.dumps({"world_size": 2, "modules": modules}))
        ckpt.load_plan(tmp_path / "plan.json")

    with pytest.warns(ckpt.CheckpointWarning, match="uneven"):
        load(row_blocks=[2, 8])
    with pytest.raises(ckpt.CheckpointError, match="Did you mean 'fused'"):
        load(compute_kernel="fuzed")


def two_models(spec, path):
    first, second = (jobs.build(replace(spec, sharding={"cw": blocks}))[0] for blocks in [(8, 24), (16, 16)])
    ckpt.save(path, {"model": first, "ema": second})


def test_two_sharded_models_keep_a_plan_each(tmp_path, run):
    Spec(2).run(two_models, tmp_path)
    blocks = {t["table"]: t["column_blocks"] for t in run("inspect", tmp_path, "--json")["tables"]}
    assert (blocks["model.sparse.cw"], blocks["ema.sparse.cw"]) == ([8, 24], [16, 16])
