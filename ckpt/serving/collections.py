"""A float model's embedding collections, and the quantized modules that take their places."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection, FeatureProcessorDictWrapper
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.quant import embedding_modules as quant

from ckpt.core.errors import UsageError
from ckpt.modules.arch import Arrange, PooledArch
from ckpt.state.compat.inference import tables_and_processors

_COVERED = (EmbeddingBagCollection, EmbeddingCollection, FeatureProcessedEmbeddingBagCollection)
_QUANTIZED = (quant.EmbeddingBagCollection, quant.EmbeddingCollection)


class Collection:
    def __init__(self, path: str, module: Any) -> None:
        self.path, self._module = path, module
        self._tables, self.processors = tables_and_processors(module)
        self.is_pooled = not isinstance(module, EmbeddingCollection)
        configs = self._tables.embedding_bag_configs() if self.is_pooled else self._tables.embedding_configs()
        self.configs = {config.name: config for config in configs}
        weights = {id(weight): key for key, weight in module.state_dict(keep_vars=True).items()}
        holders = self._tables.embedding_bags if self.is_pooled else self._tables.embeddings
        self.keys = {name: f"{path}.{weights[id(holders[name].weight)]}".lstrip(".") for name in self.configs}

    def remainder(self) -> nn.Module:
        """What it holds beside its tables, under the same keys."""
        rest = nn.Module()
        for name, child in self._module.named_children():
            if child is self.processors:
                rest.add_module(name, child)
        return rest

    def quantized(self, bits: Mapping[str, int], device: torch.device) -> Any:
        """TorchRec's unsharded module, with nothing in its tables yet."""
        tables = [dataclasses.replace(c, data_type=DataType[f"INT{bits[name]}"]) for name, c in self.configs.items()]
        options = {"device": device, "register_tbes": True, "quant_state_dict_split_scale_bias": True}
        if not self.is_pooled:
            return quant.EmbeddingCollection(tables, need_indices=self._tables.need_indices(), **options)
        if self.processors is None:
            return quant.EmbeddingBagCollection(tables, self._tables.is_weighted(), **options)
        is_dict = isinstance(self.processors, nn.ModuleDict)
        processor = FeatureProcessorDictWrapper(self.processors) if is_dict else self.processors
        return quant.FeatureProcessedEmbeddingBagCollection(tables, True, feature_processor=processor, **options)

    def in_place_of_float(self, quantized: nn.Module) -> nn.Module:
        return _Arranged(quantized, self._module.arrange) if isinstance(self._module, PooledArch) else quantized


class _Arranged(nn.Module):
    """A PEA or VLE for inference."""

    def __init__(self, bags: nn.Module, arrange: Arrange) -> None:
        super().__init__()
        self.bags, self._arrange = bags, arrange

    def forward(self, features: Any) -> Any:
        return self._arrange(self.bags(features))


def collections_of(module: nn.Module, path: str = "") -> Iterator[Collection]:
    if type(module) in _COVERED or isinstance(module, PooledArch):
        yield Collection(path, module)
    elif isinstance(module, (*_COVERED, *_QUANTIZED, BaseManagedCollisionEmbeddingCollection)) or hasattr(
        module, "unsharded_module_type"
    ):
        raise UsageError(
            f"{path or 'The model'} is a {type(module).__name__}, which load_model cannot build. It takes the float, "
            f"unsharded model, with tables in {', '.join(kind.__name__ for kind in _COVERED)}, a PEA or a VLE."
        )
    else:
        for name, child in module.named_children():
            yield from collections_of(child, f"{path}.{name}".lstrip("."))
