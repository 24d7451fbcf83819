"""Reading TorchSnapshot folders."""

import collections
import json

import pytest
import torch
import yaml

import converters
from ckpt.core.errors import UnsupportedError
from tests import stock
from tests.stock import FIXTURES, assert_same, fixture_copy


def test_replicas_that_differ_are_kept(tmp_path, run):
    source, want = fixture_copy(FIXTURES / "snapshot_chunked-torch2.13", tmp_path / "in")
    (source / "1/optim/state/0/exp_avg").write_bytes(bytes(12))
    result = converters.convert(source, tmp_path / "out")
    assert [(note.kind, note.key) for note in result.notes] == [("unconverted", "optim.state.0.exp_avg")]
    loaded = stock.read_dcp(tmp_path / "out")
    assert not loaded.pop("ckpt_ranks.rank_1.optim.state.0.exp_avg").any()
    assert_same({key: value for key, value in loaded.items() if torch.is_tensor(value)}, want)


def test_metadata_in_yaml(tmp_path, run):
    source, _ = fixture_copy(FIXTURES / "snapshot-torch2.13", tmp_path / "in")
    file = source / ".snapshot_metadata"
    file.write_text(yaml.safe_dump(json.loads(file.read_text()), sort_keys=False))
    run("diff", source, fixture_copy(FIXTURES / "snapshot-torch2.13", tmp_path / "json")[0])


def test_empty_dicts_and_negative_keys_are_kept_and_a_quantized_tensor_can_be_left_out(tmp_path):
    quantized = {"location": "0/app/q", "serializer": "per_tensor_qtensor", "dtype": "torch.qint8", "shape": [1]}
    manifest = {
        "0/app": {"type": "OrderedDict", "keys": ["state", -1, "q"]},
        "0/app/state": {"type": "dict", "keys": []},
        "0/app/-1": {"type": "int", "serialized_value": "7"},
        "0/app/q": {"type": "Tensor", **quantized},
    }
    (tmp_path / "in/0/app").mkdir(parents=True)
    (tmp_path / "in/0/app/q").write_bytes(bytes(17))
    (tmp_path / "in/.snapshot_metadata").write_text(json.dumps({"world_size": 1, "manifest": manifest}))
    with pytest.raises(UnsupportedError, match=r"'app\.q'.*quantized"):
        converters.convert(tmp_path / "in", tmp_path / "a.pt")
    converters.convert(tmp_path / "in", tmp_path / "a.pt", exclude=["app.q"])
    assert repr(torch.load(tmp_path / "a.pt")) == repr({"app": collections.OrderedDict({"state": {}, -1: 7})})
