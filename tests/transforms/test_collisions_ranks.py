"""Managed-collision tables on real TorchRec ranks, judged by look-ups."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import ckpt
import converters
from tests import collisions as job
from tests import jobs, stock
from tests.jobs import Spec
from tests.releases import has_torchrec, needs_torchrec, with_collisions_in_2d

pytestmark = [pytest.mark.slow, pytest.mark.each_release]
WORLDS = (1, 2, 3, 4)


def _train_and_save(spec, folder):
    model, optimizer = job.build(spec)
    job.train(model, optimizer, range(4))
    dcp.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, checkpoint_id=folder / "stock")
    ckpt.save(folder / "ours", {"model": model, "optim": optimizer})
    ckpt.save(folder / "optim", {"optim": optimizer})
    return job.vectors(model), job.by_id(job.full_state(model, optimizer))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    result = {}
    for world in WORLDS:
        folder = tmp_path_factory.mktemp(f"w{world}")
        vectors, by_id = Spec(world).run(_train_and_save, folder)[0]
        assert all(set(ids) == set(job.IDS.tolist()) for ids in by_id.values())
        result[world] = folder, vectors, by_id
    return result


def _load_each(spec, loads):
    results = []
    for path, is_stock in loads:
        model, optimizer = job.build(spec, seed=5)
        if is_stock:
            jobs.stock_load_into(model, optimizer, path)
        else:
            ckpt.load(path, {"model": model, "optim": optimizer})
        before = job.vectors(model), job.by_id(job.full_state(model, optimizer))
        job.train(model, optimizer, range(4, 8), torch.cat([job.IDS, torch.arange(5000, 5010)]))
        results.append((*before, job.by_id(job.full_state(model, optimizer))))
    return results


@pytest.mark.long_except("stock-1d-w2")
@pytest.mark.parametrize("spec", [*map(Spec, WORLDS), with_collisions_in_2d(Spec(4, group=2))], ids=str)
def test_every_id_keeps_its_vector(saved, spec, tmp_path, run):
    loads, wanted = [], []
    for world, (folder, vectors, by_id) in saved.items():
        sizes = [flag for name, size in job.HASH_SIZES.items() for flag in ("--input-hash-size", f"{name}={size}")]
        run("reshard", folder / "stock", tmp_path / str(world), *spec.flags(), *sizes)
        run("verify", tmp_path / str(world))
        run("diff", folder / "stock", tmp_path / str(world))
        loads += [(tmp_path / str(world), True), (folder / ("ours" if world % 2 else "stock"), False)]
        wanted += [(vectors, by_id)] * 2
    for results in spec.run(_load_each, loads):
        for (vectors, by_id, later), (old_vectors, old_by_id) in zip(results, wanted, strict=True):
            assert torch.equal(vectors, old_vectors)
            assert by_id == old_by_id
            for name, ids in later.items():  # training has admitted the new ids, and kept and trained the old
                assert set(ids) == {*by_id[name], *range(5000, 5010)}
                assert all(ids[raw][0] != values[0] for raw, values in by_id[name].items())


def test_an_unsharded_model_gets_every_vector(saved, tmp_path):
    folder, vectors, _ = saved[3]
    converters.convert(folder / "stock", tmp_path / "m.safetensors", include=["model.*"], rename=["model="])
    converted, loaded = job.Model("cpu"), job.Model("cpu")
    converted.load_state_dict(load_file(tmp_path / "m.safetensors"))
    with pytest.warns(ckpt.CheckpointWarning, match="rerouted"):
        ckpt.load(folder / "ours", {"model": loaded})
    for model in (converted, loaded):
        assert torch.equal(model.eval()(job.IDS, scaled=False), vectors)
    ckpt.save(tmp_path / "one", {"model": loaded})
    converters.reshard(tmp_path / "one", tmp_path / "four", ckpt.Topology(4))
    assert job.by_id(stock.read_dcp(tmp_path / "four")) == job.by_id(loaded.state_dict())


def test_the_recorded_size_is_used_and_defended(saved, tmp_path, run):
    folder, _, by_id = saved[2]
    run("reshard", folder / "ours", tmp_path / "a", "--world-size", 3)
    run("reshard", tmp_path / "a", tmp_path / "b", "--world-size", 4)
    assert job.by_id(stock.read_dcp(tmp_path / "b")) == by_id
    refused = run("reshard", folder / "ours", tmp_path / "c", "--world-size", 3, "--input-hash-size", "lfu=9", code=1)
    assert "1001" in refused.output


def _wrong_size(name, device):
    module = job.mch(name, device)
    module._input_hash_size = 77 if name == "lfu" else module._input_hash_size
    return module


def _loads_in_parts(spec, folder):
    fresh, used = job.build(spec, seed=1), job.build(spec, seed=2)
    job.train(*used, range(20, 23), torch.arange(300, 340))  # which stops between two evictions
    ckpt.load(folder / "ours", dict(zip(("model", "optim"), fresh)))
    ckpt.load(folder / "ours", {"model": used[0]})
    ckpt.load(folder / "ours", {"optim": used[1]})
    for pair in (fresh, used):
        job.train(*pair, range(4, 9), torch.cat([job.IDS, torch.arange(5000, 5010)]))
    with pytest.raises(ckpt.CheckpointError, match="managed-collision"):
        ckpt.load(folder / "optim", {"optim": used[1]})
    with pytest.raises(ckpt.CheckpointError, match="contradict"):
        ckpt.load(folder / "stock", {"model": job.build(spec, id_map=_wrong_size)[0]})
    return job.full_state(*fresh), job.full_state(*used)


def test_a_module_that_has_trained_loads_like_a_fresh_one(saved):
    stock.assert_same(*Spec(3).run(_loads_in_parts, saved[2][0])[0])


HASHED_IDS = torch.randperm(1200, generator=torch.Generator().manual_seed(1))[:60]


def _admit(model):
    """HashZch cannot insert on a CPU. A look-up of an unknown id gives the free slot that it would take."""
    model.eval()
    for part in (model.module.pooled, model.module.sequence):
        for module in part._managed_collision_collection._managed_collision_modules.values():
            block = -(-module.input_size() // job.BUCKETS)
            buckets = HASHED_IDS // block if block else HASHED_IDS % job.BUCKETS
            for raw in HASHED_IDS[(module._start_bucket <= buckets) & (buckets < module._end_bucket)]:
                feature = job.mc.JaggedTensor(raw[None], lengths=torch.ones(1, dtype=torch.int64))
                slot = module.remap({"f": feature})["f"].values().item() - dist.get_rank() * module.output_size()
                while module._hash_zch_identities[slot] != -1:  # the next in its bucket, as probing would find
                    height = job.HASHED_ROWS // job.BUCKETS
                    slot = slot // height * height + (slot + 1) % height
                module._hash_zch_identities.data[slot] = raw


def _save_hashed(spec, path):
    model, _ = job.build(spec, id_map=job.hashed)
    _admit(model)
    dcp.save({"model": model.state_dict()}, checkpoint_id=path)
    return job.vectors(model, HASHED_IDS)


def _load_hashed(spec, original, resharded):
    ours, theirs = (job.build(spec, seed, job.hashed)[0] for seed in (1, 2))
    ckpt.load(original, {"model": ours})
    dcp.load(state := {"model": theirs.state_dict()}, checkpoint_id=resharded)
    theirs.load_state_dict(state["model"])
    return job.vectors(ours, HASHED_IDS), job.vectors(theirs, HASHED_IDS)


def _load_hashed_live(spec, path):
    model, _ = job.build(spec, 1, job.hashed)
    ckpt.load(path, {"model": model})
    return job.vectors(model, HASHED_IDS)


@pytest.mark.skipif(has_torchrec("1.4"), reason="Only TorchRec 1.3 leaves the number of buckets out of the state dict")
def test_a_load_moves_hash_zch_without_a_saved_number_of_buckets(tmp_path):
    vectors = Spec(2).run(_save_hashed, tmp_path / "two")[0]
    assert torch.equal(Spec(3).run(_load_hashed_live, tmp_path / "two")[0], vectors)


@needs_torchrec("1.4", "the number of buckets in HashZch's state dict")
def test_hash_zch_moves_in_whole_buckets(tmp_path, run):
    vectors = Spec(2).run(_save_hashed, tmp_path / "two")[0]
    assert all(len(table.unique(dim=0)) == len(HASHED_IDS) for table in vectors)  # no two ids share a row
    for world in (1, 3, 4):
        run("reshard", tmp_path / "two", tmp_path / str(world), "--world-size", world)
        for got in Spec(world).run(_load_hashed, tmp_path / "two", tmp_path / str(world))[0]:
            assert torch.equal(got, vectors)
    shards = run("inspect", tmp_path / "3", "--json")["tables"][0]["id_shards"]
    assert (len(shards), sum(shard["ids"] for shard in shards)) == (3, len(HASHED_IDS))
    for args in (["reshard", "--world-size", 5], ["convert", "--resize", "lfu=480"]):
        assert "HashZch" in run(args[0], tmp_path / "two", tmp_path / "no", *args[1:], code=1).output
