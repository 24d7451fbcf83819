"""A feature is refused by name if torch, TorchRec or FBGEMM has lost a private attribute that it needs."""

import ast
import inspect
import operator
import re
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor.placement_types import _StridedShard
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import ckpt
from ckpt.core import private
from ckpt.live.compat import dtensors, torch_modules
from ckpt.serving.collections import Collection
from ckpt.state.compat import inference
from tests import collisions, jobs
from tests.jobs import Spec
from tests.training import parallelisms
from tests.training.test_training_ranks import Loop

SOURCE = Path(ckpt.__file__).parent
COMPAT = [*(SOURCE / "live/compat").glob("*.py"), *(SOURCE / "state/compat").glob("*.py")]


def needs_of(feature):
    """Runs it, and returns one object for each class and attribute that it has asked for."""
    needs = {}

    def getter(name):
        def get(owner):
            needs.setdefault((owner if inspect.isclass(owner) else type(owner), name), (owner, name))
            return operator.attrgetter(name)(owner)

        return get

    with mock.patch.object(private, "operator", mock.Mock(attrgetter=getter)):
        feature()
    return list(needs.values())


class Gone:
    def __get__(self, *_):
        raise AttributeError("gone")


@contextmanager
def without(owner, dotted):
    """Hides an attribute from our code. Its own library still finds it, as it would under a new name."""
    path, _, name = dotted.rpartition(".")
    owner = operator.attrgetter(path)(owner) if path else owner

    def hiding(look_up):
        def method(self, asked):
            if asked == name and sys._getframe(1).f_code.co_filename.startswith(str(SOURCE)):
                raise AttributeError(name)
            return look_up(self, asked)

        return method

    if inspect.isclass(owner):  # a method that only our code calls
        with mock.patch.object(owner, name, Gone()):
            yield
        return
    with ExitStack() as stack:
        for method in ("__getattribute__", "__getattr__"):
            if hasattr(type(owner), method):
                stack.enter_context(mock.patch.object(type(owner), method, hiding(getattr(type(owner), method))))
        yield


def refused_without_each(feature):
    """Returns the names that were tried."""
    tried = set()
    for owner, name in needs_of(feature):
        with without(owner, name), pytest.raises(ckpt.CheckpointError, match=rf"needs \w+\.{name}, which"):
            feature()
        tried.add(name)
    return tried


def saving_and_loading(path, state, **options):
    """A load changes nothing unless it succeeds, so both are tried by themselves."""
    ckpt.save(path, state, **options)
    tried = refused_without_each(lambda: ckpt.save(path / "again", state, overwrite=True, **options))
    return tried | refused_without_each(lambda: ckpt.load(path, state, **options))


def training(spec, path):
    model, optimizer = jobs.build(spec)
    jobs.train(model, optimizer, [0])
    tried = saving_and_loading(path / "tables", {"model": model, "optim": optimizer})
    tried |= refused_without_each(lambda: ckpt.save_plan(model, path / "plan.json"))
    model, optimizer = collisions.build(spec)
    tried |= saving_and_loading(path / "ids", {"model": model, "optim": optimizer})
    tried |= refused_without_each(lambda: ckpt.state_dict(model, layout="sharded"))
    job = parallelisms.build("fsdp2", 0)
    return tried | saving_and_loading(path / "dtensors", job)


def pipelines(spec):
    def look_into(pipeline):
        ckpt.batches_in_flight(pipeline)
        with ckpt.detached(pipeline):
            pass

    tried = set()
    for driver in ("sparse", "staged"):
        loop = Loop(spec, driver, seed=0)
        loop.train(1)
        tried |= refused_without_each(lambda loop=loop: look_into(loop.pipeline))
    return tried


def processed():
    tables = [EmbeddingBagConfig(10, 16, "a", feature_names=["a"])]
    bags = EmbeddingBagCollection(tables, is_weighted=True)
    return nn.Sequential(FeatureProcessedEmbeddingBagCollection(bags, PositionWeightedModuleCollection({"a": 3})))


def serving():
    tried = set()
    for module in (processed()[0], collisions.Model("cpu").pooled):
        tried |= refused_without_each(lambda module=module: Collection("bags", module))
    collection = Collection("bags", processed()[0])
    quantized = collection.quantized({"a": 8}, torch.device("cpu"))
    tried |= refused_without_each(lambda: list(inference.quantized_shards(quantized)))
    return tried | refused_without_each(lambda: inference.processor_copies(quantized))


def all_features(spec, path):
    return training(spec, path) | pipelines(spec) | serving()


@pytest.mark.slow
def test_each_attribute_is_taken_away_in_turn(tmp_path):
    (tried,) = Spec(1).run(all_features, tmp_path)
    assert {"iter_cpu", "_table_name_to_config", "_decay_exponent", "_stage_outputs", "_local_tensor"} <= tried


def test_a_strided_placement_without_its_factor_is_not_taken_for_a_plain_one():
    assert dtensors.split_factor(_StridedShard(0, split_factor=2)) == 2
    with pytest.raises(ckpt.CheckpointError, match="split_factor"):
        dtensors.split_factor(object())


def is_private(name):
    return re.fullmatch(r"_[a-z][a-z_]*", name) is not None


@pytest.mark.parametrize("file", COMPAT, ids=lambda file: f"{file.parent.parent.name}/{file.name}")
def test_every_private_attribute_that_is_used_is_also_required(file):
    """A name counts as required if its file has it as text, other than as an argument of `getattr` or `hasattr`."""
    used, probes, texts = set(), [], []
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
            used.add(node.attr)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            probes.append(node.args[1])
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            texts.append(node)
    used.update(probe.value for probe in probes if isinstance(probe, ast.Constant))
    required = {part for text in texts if text not in probes for part in text.value.split(".")}
    required.update(torch_modules._PRIVATE)  # `walk` requires these of every model
    assert set(filter(is_private, used)) - required == set()
