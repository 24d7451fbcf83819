"""Managed-collision tables are served by raw id."""

import pytest
import torch
from torchrec.distributed import sharding_plan as sp
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.quant.embedding_modules import QuantManagedCollisionEmbeddingCollection

import ckpt
import converters
from ckpt.serving import load_model, update_model
from tests import collisions
from tests.jobs import Spec
from tests.transforms.test_collisions_ranks import HASHED_IDS, _save_hashed

pytestmark = [pytest.mark.slow, pytest.mark.each_release, pytest.mark.filterwarnings("ignore:rerouted")]
LATER_IDS = torch.cat([collisions.IDS, torch.arange(2000, 2010)])


def _train(spec, folder):
    model, optimizer = collisions.build(spec)
    state = {"model": model, "optim": optimizer}
    collisions.train(model, optimizer, range(4))
    ckpt.save(folder / "a", state)
    first = collisions.vectors(model)
    collisions.train(model, optimizer, range(4, 8), LATER_IDS)
    ckpt.save(folder / "b", state, parent=folder / "a")
    return first, collisions.vectors(model, LATER_IDS)


@pytest.fixture(scope="module", params=[1, 3])
def trained(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("id_maps")
    vectors = Spec(request.param).run(_train, folder)[0]
    converters.convert(folder / "a", folder / "a.safetensors", quantize="int8", exclude="optim")
    return folder, vectors


def assert_finds(served, ids, vectors):
    assert len(vectors[0].unique(dim=0)) > 0.9 * len(ids)  # training leaves a few with a shard's fallback vector
    error = (vectors.amax(-1) - vectors.amin(-1))[..., None] / 255 + 1e-3
    assert ((served(ids, scaled=False) - vectors).abs() <= error).all()


def placement(model, kind):
    if kind == "unsharded":
        return {}
    if kind == "table-wise":
        return {"env": ShardingEnv.from_local(2, 0)}
    tables = {"pooled": ("lfu", "lru"), "sequence": ("seq",)}
    plan = {}
    for path, names in tables.items():
        rows = {name: sp.row_wise() for name in names}
        plan[path] = sp.construct_module_sharding_plan(getattr(model, path), rows, None, 2, 2, "cpu")
    return {"plan": ShardingPlan(plan)}


@pytest.mark.parametrize("kind", ["unsharded", "table-wise", "row-wise"])
@pytest.mark.parametrize("source", ["a", "a.safetensors"])
def test_every_id_finds_its_vector_before_and_after_an_update(trained, source, kind):
    folder, (first, later) = trained
    model = collisions.Model()
    served = load_model(model, folder / source, **placement(model, kind))
    assert isinstance(served.sequence, QuantManagedCollisionEmbeddingCollection) == (kind == "unsharded")
    served(torch.arange(5000, 5400))  # unknown ids are not admitted, and evict none
    assert_finds(served, collisions.IDS, first)
    update_model(served, folder / "b")
    assert_finds(served, LATER_IDS, later)


def test_hash_zch(tmp_path):
    vectors = Spec(2).run(_save_hashed, tmp_path / "a")[0]
    model = collisions.Model(id_map=collisions.hashed)
    for kind in ("unsharded", "row-wise"):
        served = load_model(model, tmp_path / "a", **placement(model, kind))
        update_model(served, tmp_path / "a")
        assert_finds(served, HASHED_IDS, vectors)
