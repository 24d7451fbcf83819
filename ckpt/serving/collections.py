"""A float model's embedding collections, and the quantized modules that take their places."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection, FeatureProcessorDictWrapper
from torchrec.modules.mc_embedding_modules import (
    BaseManagedCollisionEmbeddingCollection,
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.quant import embedding_modules as quant

from ckpt.core.errors import UsageError
from ckpt.modules.arch import Arrange, PooledArch
from ckpt.state.compat.inference import tables_and_processors
from ckpt.state.compat.served_ids import id_maps_of, prepare_id_maps, quantized_with_id_maps

_COVERED = (
    EmbeddingBagCollection,
    EmbeddingCollection,
    FeatureProcessedEmbeddingBagCollection,
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
_QUANTIZED = (quant.EmbeddingBagCollection, quant.EmbeddingCollection)


class Collection:
    """One of a float model's embedding collections.

    Attributes:
        path: Where it is in the model.
        processors: Its feature processors, or None.
        id_maps: Its ManagedCollisionCollection, or None.
        is_pooled: Whether it has embedding bags, and not sequence embeddings.
        configs: The config of each table, by the table's name.
        keys: The key of each table's weight in the model's state dict, by the table's name.
    """

    def __init__(self, path: str, module: Any) -> None:
        self.path = path
        self._module = module
        self._tables, self.processors = tables_and_processors(module)
        self.id_maps = id_maps_of(module)
        self.is_pooled = not isinstance(self._tables, EmbeddingCollection)
        configs = self._tables.embedding_bag_configs() if self.is_pooled else self._tables.embedding_configs()
        self.configs = {config.name: config for config in configs}
        key_by_weight = {id(weight): key for key, weight in module.state_dict(keep_vars=True).items()}
        embeddings = self._tables.embedding_bags if self.is_pooled else self._tables.embeddings
        self.keys = {name: child_path(path, key_by_weight[id(embeddings[name].weight)]) for name in self.configs}

    def remainder(self, device: torch.device) -> nn.Module:
        """Returns a module with what it holds beside its tables, under the same keys."""
        if self.id_maps is not None:
            prepare_id_maps(self.id_maps, device)
        rest = nn.Module()
        for name, child in self._module.named_children():
            if child is self.processors or child is self.id_maps:
                rest.add_module(name, child)
        return rest

    def quantized(self, bits: Mapping[str, int], device: torch.device) -> Any:
        """Returns TorchRec's unsharded, quantized module, with nothing in its tables yet.

        One on the meta device is to be sharded, and has no id maps. Sharded by TorchRec, those would be sent other ids
        than they were in training.
        """
        tables = []
        for name, config in self.configs.items():
            tables.append(dataclasses.replace(config, data_type=DataType[f"INT{bits[name]}"]))
        options = {"device": device, "register_tbes": True, "quant_state_dict_split_scale_bias": True}
        if not self.is_pooled:
            options["need_indices"] = self._tables.need_indices()
        if self.id_maps is not None and device.type != "meta":
            is_weighted = self._tables.is_weighted() if self.is_pooled else None
            module = quantized_with_id_maps(self.id_maps, tables, is_weighted, **options)
            if module is not None:
                return module
        if not self.is_pooled:
            return quant.EmbeddingCollection(tables, **options)
        if self.processors is None:
            return quant.EmbeddingBagCollection(tables, self._tables.is_weighted(), **options)
        is_dict = isinstance(self.processors, nn.ModuleDict)
        processor = FeatureProcessorDictWrapper(self.processors) if is_dict else self.processors
        return quant.FeatureProcessedEmbeddingBagCollection(tables, True, feature_processor=processor, **options)

    def in_place_of_float(self, quantized: nn.Module) -> nn.Module:
        """Returns a module around the quantized one that is called as the float module is."""
        if isinstance(self._module, PooledArch):
            return _ArrangedCollection(quantized, self._module.arrange)
        if self.id_maps is not None and self.id_maps not in quantized.children():
            return _BehindIdMaps(quantized, self.id_maps)
        return quantized


class _ArrangedCollection(nn.Module):
    """A PEA or VLE for inference."""

    def __init__(self, bags: nn.Module, arrange: Arrange) -> None:
        super().__init__()
        self.bags = bags
        self._arrange = arrange

    def forward(self, features: Any) -> Any:
        return self._arrange(self.bags(features))


class _BehindIdMaps(nn.Module):
    """Whole id maps in front of tables that may be sharded. It returns what TorchRec's unsharded module does."""

    def __init__(self, bags: nn.Module, id_maps: nn.Module) -> None:
        super().__init__()
        self.bags = bags
        self.id_maps = id_maps

    def forward(self, features: Any) -> Any:
        remapped = self.id_maps(features)
        return self.bags(remapped), remapped


def quantized_in(module: nn.Module) -> nn.Module:
    """Returns the quantized module in what `Collection.in_place_of_float` has returned."""
    return module.bags if isinstance(module, (_ArrangedCollection, _BehindIdMaps)) else module


def collections_of(module: nn.Module, path: str = "") -> Iterator[Collection]:
    """Yields the embedding collections in a model, and refuses those that cannot be served."""
    is_other_collection = isinstance(module, (*_COVERED, *_QUANTIZED, BaseManagedCollisionEmbeddingCollection))
    is_sharded = hasattr(module, "unsharded_module_type")
    if type(module) in _COVERED or isinstance(module, PooledArch):
        yield Collection(path, module)
    elif is_other_collection or is_sharded:
        raise UsageError(
            f"{path or 'The model'} is a {type(module).__name__}, which load_model cannot build. It takes the float, "
            f"unsharded model, with tables in {', '.join(kind.__name__ for kind in _COVERED)}, a PEA or a VLE."
        )
    else:
        for name, child in module.named_children():
            yield from collections_of(child, child_path(path, name))


def child_path(path: str, name: str) -> str:
    """Returns the dotted path of a module's child. The model's own path is empty."""
    return f"{path}.{name}" if path else name
