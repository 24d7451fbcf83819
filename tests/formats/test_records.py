"""The records of containers and of ranks' own values, through every edit and format."""

import collections
import json
import typing

import numpy as np
import pytest
import torch

import ckpt
import converters
from ckpt.checkpoint.opened import Checkpoint
from ckpt.commit.job import JobOptions
from ckpt.core.tensors.catalog import Catalog, IntKey, key_of
from ckpt.core.tensors.lazy import ArrayTensor
from ckpt.core.tensors.records import ContainerRecord, RankRecord
from ckpt.core.topology import Topology
from ckpt.engine.ranks.launch import team_of
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.objects import ObjectValue
from ckpt.live.values import decode
from ckpt.storage.location import locate
from ckpt.tables.table import TableCatalog
from ckpt.transforms.keys.containers import build_container, describe_container, has_storable_keys, step_of
from converters.formats import choose_format
from converters.writing import write


class Pair(typing.NamedTuple):
    first: int
    second: int


class Bag(dict):
    pass


def items_of(container):
    if isinstance(container, dict):
        return [(step_of(key), child) for key, child in container.items()]
    return list(enumerate(container))


@pytest.mark.parametrize(
    "container",
    [
        {"b": 1, 0: 2},
        {("user", 0): 1, None: 2, 0.5: 3, True: 4, b"x": 5},
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        collections.Counter({3: 1}),
        {},
        (1, 2),
        [1, 2],
    ],
)
def test_a_built_in_container_is_built_as_it_was(container):
    built, is_kept = build_container(describe_container(container), items_of(container))
    assert repr(built) == repr(container) and is_kept


@pytest.mark.parametrize(("container", "fallback"), [(Pair(1, 2), tuple), (Bag(a=1), dict)])
def test_another_class_comes_only_from_the_live_state_or_from_allow(container, fallback):
    record = describe_container(container)
    for options, kind in [({"like": container}, None), ({"allow": {"any": type(container)}}, None), ({}, fallback)]:
        built, is_kept = build_container(record, items_of(container), **options)
        assert (built, type(built), is_kept) == (container, kind or type(container), kind is None)


def test_keys_without_a_record_are_like_the_live_ones():
    assert build_container(None, [("1", "a"), ("-2", "b")], like={1: None})[0] == {1: "a", -2: "b"}
    assert build_container(None, [("1", "a"), (IntKey(2), "b")], like={"2": None})[0] == {"1": "a", 2: "b"}


def test_saved_versions_replace_the_live_ones():
    live = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.ReLU()).state_dict()
    built, _ = build_container(ContainerRecord(versions={"1": {"version": 3}}), items_of(live), like=live)
    assert built._metadata == {"": {"version": 1}, "0": {"version": 1}, "1": {"version": 3}}
    assert build_container(None, items_of(live), like=live)[0]._metadata == live._metadata


def test_which_keys_can_be_stored():
    assert has_storable_keys({np.int64(1): 0, (1, "a"): 0}) and describe_container({np.int64(1): 0}) is None
    assert not any(map(has_storable_keys, [{1: 0, "1": 0}, {torch.int8: 0}, {float("nan"): 0}]))


TABLE = "embedding_bags.t.weight"
TWO_GROUPS = RankRecord(2, ((0,), (1,)))


def tensor(value):
    return ArrayTensor(np.full((2, 4), value, np.float32))


def job_state():
    """Returns a catalog as the save of a job on two ranks makes it."""
    leaves = Catalog.of(
        [
            (("model", TABLE), tensor(1)),
            (("model", "expert"), tensor(2)),
            (("job", "position"), ObjectValue({"file": 0})),
            (("job", "by_pair", "(1, 2)", 0), tensor(3)),
            (("ckpt_ranks", "rank_1", "model", TABLE), tensor(4)),
            (("ckpt_ranks", "rank_1", "model", "expert"), tensor(5)),
            (("ckpt_ranks", "rank_1", "job", "position"), ObjectValue({"file": 1})),
        ]
    )
    containers = {
        "model": ContainerRecord("collections.OrderedDict", versions={"embedding_bags.t": {"version": 2}}),
        "job": ContainerRecord(keys=("'position'", "'seen'", "'by_pair'")),
        "job.seen": ContainerRecord("collections.Counter", keys=()),
        "job.by_pair": ContainerRecord(keys=("(1, 2)",)),
        "job.by_pair.(1, 2)": ContainerRecord("builtins.tuple"),
    }
    ranks = dict.fromkeys([f"model.{TABLE}", "model.expert", "job.position"], TWO_GROUPS)
    settings = {"job": {"expert": {"lr": 0.5, "unknown": [1]}}}
    return TableCatalog(leaves.entries, leaves.paths, containers=containers, ranks=ranks, settings=settings)


@pytest.fixture(params=[{}, {"model": ("model",), "job": ("job",)}, {"model": (), "job": ()}], ids=str)
def saved(request, tmp_path):
    """Writes `job_state` as one folder, or as parts with or without their names in their keys."""
    torch.save({}, tmp_path / "empty.pt")
    source = Checkpoint(locate(tmp_path / "empty.pt"))
    target = choose_format(tmp_path / "saved", locate(tmp_path / "saved"), "dcp", None)
    options = JobOptions(False, False, False, Resources(), None, team_of("threads"))
    write(source, job_state(), target, options, notes=[], parts=request.param, layout="sharded", origins={}, settings=0)
    return tmp_path / "saved"


def catalog_at(path):
    return Checkpoint(locate(path)).catalog


def test_the_records_survive_a_torch_file_and_a_reshard(saved, tmp_path):
    notes = converters.convert(saved, tmp_path / "a.pt").notes
    assert {note.key for note in notes if note.kind == "unconverted"} == set(job_state().ranks)
    job = torch.load(tmp_path / "a.pt", weights_only=True)["job"]
    assert list(job) == ["position", "seen", "by_pair"] and type(job["seen"]) is collections.Counter
    assert type(job["by_pair"][1, 2]) is tuple

    converters.convert(tmp_path / "a.pt", tmp_path / "back")
    converters.reshard(tmp_path / "back", tmp_path / "three", Topology(3))
    catalog = catalog_at(tmp_path / "three")
    wanted = job_state()
    assert catalog.paths == wanted.paths
    assert (catalog.containers, catalog.ranks, catalog.settings) == (wanted.containers, wanted.ranks, wanted.settings)
    assert decode(catalog.entries["ckpt_ranks.rank_1.job.position"], {}) == {"file": 1}


def test_copies_and_records_follow_their_keys(saved, tmp_path):
    renames = ["job=run", "seen=met", "t=u"]
    converters.convert(saved, tmp_path / "b", exclude=["model.expert", "*by_pair*"], rename=renames, dtype="float16")
    catalog = catalog_at(tmp_path / "b")
    keys = {"model.embedding_bags.u.weight", "run.position"}
    assert set(catalog.entries) == keys | {key_of(("ckpt_ranks", "rank_1", key)) for key in keys}
    assert catalog.ranks == dict.fromkeys(keys, TWO_GROUPS) and list(catalog.settings) == ["run"]
    assert list(catalog.tables) == ["model.embedding_bags.u.weight"]
    assert {tensor.dtype.name for tensor in catalog.tensors().values()} == {"float16"}
    assert catalog.containers == {
        "model": ContainerRecord("collections.OrderedDict", versions={"embedding_bags.u": {"version": 2}}),
        "run": ContainerRecord(keys=("'position'", "'met'")),
        "run.met": ContainerRecord("collections.Counter", keys=()),
    }
    with pytest.raises(ckpt.CheckpointError, match="go with the key"):
        converters.convert(saved, tmp_path / "c", exclude=["ckpt_ranks"])


def test_only_different_values_need_the_second_format_version(saved, tmp_path):
    for name, version in [("job.position", 2), ("job.by_pair", 1)]:
        converters.convert(saved, tmp_path / name, to="dcp", include=[name], rename=["job=run"])
        manifest = json.loads((tmp_path / name / "ckpt.json").read_text())
        assert manifest["format_version"] == version
        assert "run.seen" not in manifest["containers"] and "model" not in manifest["containers"]
