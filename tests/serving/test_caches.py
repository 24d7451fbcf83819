"""An update reaches the rows that a served table holds in its UVM cache."""

from unittest import mock

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen as Kernel
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

import ckpt

pytestmark = pytest.mark.slow


def build(device):
    table = EmbeddingBagConfig(500, 16, "t", feature_names=["t"])
    return nn.ModuleDict({"ebc": EmbeddingBagCollection([table], device=torch.device(device))})


def look_up(model):
    return model["ebc"](KeyedJaggedTensor(["t"], torch.tensor([2]), lengths=torch.tensor([1]))).values()


@pytest.mark.parametrize("parent", [None, "1"])
def test_an_update_empties_the_cache(tmp_path, parent):
    trained = build("cpu")
    ckpt.save(tmp_path / "1", {"model": trained})
    trained["ebc"].embedding_bags["t"].weight.data[2] += 1
    ckpt.save(tmp_path / "2", {"model": trained}, parent=parent and tmp_path / parent)
    caches, real_forward = {}, Kernel.forward

    def forward(kernel, *args, **kwargs):
        """The cache holds the whole table, from the first look-up until it is reset."""
        with mock.patch.object(kernel, "weights_host", caches.setdefault(kernel, kernel.weights_host.clone())):
            return real_forward(kernel, *args, **kwargs)

    with mock.patch.multiple(Kernel, forward=forward, reset_cache_states=lambda kernel: caches.pop(kernel, None)):
        served, fresh = (ckpt.serving.load_model(build("meta"), tmp_path / name, device="cpu") for name in "12")
        assert not torch.equal(look_up(served), look_up(fresh))
        ckpt.serving.update_model(served, tmp_path / "2")
        assert torch.equal(look_up(served), look_up(fresh))
