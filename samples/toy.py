"""The small model that the manual's examples use. The playground gets a copy, so this imports no other sample."""

from typing import Any

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

ROWS = {"user": 20_000, "item": 1_000}


class Model(nn.Module):
    def __init__(self, device: str = "meta") -> None:
        super().__init__()
        tables = [EmbeddingBagConfig(rows, 32, name, feature_names=[name]) for name, rows in ROWS.items()]
        self.ebc = EmbeddingBagCollection(tables, device=torch.device(device))
        self.head = nn.Linear(64, 1)

    def forward(self, features: Any) -> Any:
        pooled = self.ebc(features)
        return self.head(torch.cat([pooled[name] for name in ROWS], dim=1))


def batch(seed: int, device: torch.device) -> Any:
    random = torch.Generator().manual_seed(seed)
    ids = torch.cat([torch.randint(rows, (64,), generator=random) for rows in ROWS.values()])
    return KeyedJaggedTensor(list(ROWS), ids, lengths=torch.full((64,), 2)).to(device)


def build() -> tuple[Model, torch.optim.Optimizer]:
    """Returns a fresh model and its optimizer. They are not sharded, so that the examples need only one process."""
    model = Model("cpu")
    return model, torch.optim.Adagrad(model.parameters())


def train_step(model: Model, optimizer: torch.optim.Optimizer, step: int) -> None:
    optimizer.zero_grad()
    loss = (model(batch(step, torch.device("cpu"))) - 1).square().mean()
    loss.backward()
    optimizer.step()
