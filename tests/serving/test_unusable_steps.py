"""A step that cannot be served is refused before the served model changes."""

import copy
import math

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

import ckpt
import converters
from tests.stock import write_dcp

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")]
TABLE = "ebc.embedding_bags.t.weight"


def build(device="cpu"):
    tables = EmbeddingBagCollection([EmbeddingBagConfig(500, 16, "t")], device=torch.device(device))
    model = nn.ModuleDict({"ebc": tables, "bn": nn.BatchNorm1d(16), "head": nn.Linear(16, 1)})
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    return model


def serve(path):
    return ckpt.serving.load_model(build("meta"), path, device="cpu")


def assert_refused(served, path, words):
    before = copy.deepcopy(served.state_dict())
    with pytest.raises(ckpt.CheckpointError, match=words):
        ckpt.serving.update_model(served, path)
    torch.testing.assert_close(served.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(ckpt.CheckpointError, match=words):
        serve(path)


@pytest.mark.parametrize("kind", ["ours", "stock", "delta"])
@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("head.weight", math.nan, "'head.weight' holds NaN"),
        ("bn.running_var", math.inf, "'bn.running_var' holds NaN"),
        (TABLE, math.nan, "row 499 holds NaN"),
        (TABLE, 1e5, "row 499 holds 100000"),
    ],
)
def test_values_that_cannot_be_served(tmp_path, kind, key, value, words):
    model = build()
    ckpt.save(tmp_path / "good", {"model": model})
    for name in ("head.bias", TABLE):
        model.state_dict()[name][0] += 1
    model.state_dict()[key].view(-1)[-1] = value
    if kind == "stock":
        write_dcp(tmp_path / "bad", {"model": model.state_dict()})
    else:
        ckpt.save(tmp_path / "bad", {"model": model}, parent=tmp_path / "good" if kind == "delta" else None)
    assert_refused(serve(tmp_path / "good"), tmp_path / "bad", words)


def test_an_export_with_an_infinite_scale_and_a_damaged_step(tmp_path):
    ckpt.save(tmp_path / "good", {"model": build()})
    served = serve(tmp_path / "good")
    ckpt.save(tmp_path / "next", {"model": build()})
    converters.convert(tmp_path / "next", tmp_path / "export.pt", quantize="int8")
    export = torch.load(tmp_path / "export.pt")
    export["model"][f"{TABLE}_qscale"][7] = math.inf
    write_dcp(tmp_path / "export", export)
    assert_refused(served, tmp_path / "export", "qscale' holds NaN")

    model = build()
    ckpt.save(tmp_path / "damaged", {"model": model})
    (file,) = (tmp_path / "damaged").glob("*.distcp")
    data = bytearray(file.read_bytes())
    data[data.index(model.state_dict()[TABLE][9].numpy().tobytes())] ^= 1
    file.write_bytes(data)
    assert_refused(served, tmp_path / "damaged", "CRC")
