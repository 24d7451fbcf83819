"""A tensor whose memory is freed is refused, wherever it lies and whatever would touch it."""

import argparse

import pytest
import torch
from torch import nn

import ckpt


class Pair:
    """A Stateful that loads in place, out of a tuple."""

    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"pair": (self.tensor, 1)}

    def load_state_dict(self, state):
        self.tensor.copy_(state["pair"][0])


def module_with(tensor):
    module = nn.Module()
    module.weight = nn.Parameter(tensor)
    return module


def optimizer_with(tensor):
    weight = nn.Parameter(torch.ones(tensor.shape))
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)
    optimizer.state[weight]["momentum_buffer"] = tensor
    return optimizer


def sparse_with(tensor):
    return torch.sparse_coo_tensor(torch.arange(len(tensor))[None], tensor, check_invariants=True)


HOLDERS = {
    "bare": lambda tensor: tensor,
    "list": lambda tensor: [tensor],
    "tuple": lambda tensor: (1, (tensor,)),
    "object": lambda tensor: argparse.Namespace(inner=[tensor]),
    "sparse": sparse_with,
    "module": module_with,
    "optimizer": optimizer_with,
    "stateful": Pair,
    "per_rank": ckpt.PerRank,
    "per_rank_stateful": lambda tensor: ckpt.PerRank(Pair(tensor)),
    "per_rank_module": lambda tensor: ckpt.PerRank(module_with(tensor)),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(("first_row", "bytes_left"), [(0, 0), (5, 0), (0, 10 * 4 * 4 - 1)])
def test_a_freed_tensor_is_neither_saved_nor_filled(tmp_path, holder, first_row, bytes_left):
    tensor = torch.ones(10, 4)[first_row:]
    state = {"held": HOLDERS[holder](tensor), "other": torch.ones(2)}
    allow = [argparse.Namespace]
    ckpt.save(tmp_path / "whole", state, allow=allow)
    tensor.untyped_storage().resize_(bytes_left)
    state["other"].zero_()

    for call, name in [(ckpt.save, "freed"), (ckpt.async_save, "freed"), (ckpt.load, "whole")]:
        with pytest.raises(ckpt.CheckpointError, match=r"'held.*memory is freed"):
            call(tmp_path / name, state, allow=allow)
    assert not (tmp_path / "freed" / ".metadata").exists()
    assert not state["other"].any()


def test_tensors_that_need_little_or_no_memory_are_not_taken_for_freed(tmp_path):
    tensors = (torch.ones(1).expand(100, 100), torch.ones(4, 4)[4:], torch.ones(4, 4).T[1:, ::3], torch.tensor(2.0))
    ckpt.save(tmp_path / "a", {"tuple": tensors, "list": list(tensors)})
    loaded = {"tuple": None, "list": [torch.zeros(tensor.shape) for tensor in tensors]}
    ckpt.load(tmp_path / "a", loaded)
    for got in loaded.values():
        torch.testing.assert_close(tuple(got), tensors)
