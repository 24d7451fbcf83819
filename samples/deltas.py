"""Saves every step as a delta, resumes from the last, and keeps a served model up to date.

python -m samples.deltas runs/deltas
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

import ckpt

ROWS = 100_000


def make_model(device: str) -> nn.Module:
    return EmbeddingBagCollection([EmbeddingBagConfig(ROWS, 64, "user")], device=torch.device(device))  # type: ignore[no-any-return]


def batch(step: int) -> KeyedJaggedTensor:
    ids = torch.randint(ROWS, (2000,), generator=torch.Generator().manual_seed(step))
    return KeyedJaggedTensor(["user"], ids, lengths=torch.ones_like(ids))


def main(root: Path) -> None:
    model = make_model("cpu")
    optimizer = torch.optim.Adagrad(model.parameters())
    state = {"model": model, "optim": optimizer}
    served = None
    with ckpt.CheckpointManager(root, full_every=10) as manager:
        first = (manager.load(state) or 0) + 1
        for step in range(first, first + 4):
            optimizer.zero_grad()
            (model(batch(step)).values() - 1).square().mean().backward()
            optimizer.step()
            path = manager.save(step, state).path
            if served is None:
                served = ckpt.serving.load_model(make_model("meta"), path, device="cpu")
            else:
                ckpt.serving.update_model(served, path)  # reads only this delta

    for summary in ckpt.ls(root).steps:
        print(f"step {summary.step}: {summary.bytes / 1e6:5.1f} MB, {'a delta' if summary.parent else 'whole'}")
    assert served is not None
    fresh = ckpt.serving.load_model(make_model("meta"), path, device="cpu")
    is_equal = torch.equal(served(batch(first + 3)).values(), fresh(batch(first + 3)).values())
    print(f"The updated model {'equals' if is_equal else 'differs from'} a freshly loaded one.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
