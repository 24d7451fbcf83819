"""Finds torch's own embeddings, tied weights and the owners of optimizer state among one rank's objects."""

from torch import nn

from ckpt.live.compat.torch_modules import walk
from ckpt.tables.parameter_record import ParameterRecord
from ckpt.training.capture.live_state import LiveState
from ckpt.training.capture.nodes import Branch, ModuleBranch, OptimizerBranch, TensorLeaf

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


def parameter_record(live: LiveState) -> ParameterRecord:
    """Returns this rank's record. A bare state dict does not show which of its matrices are embeddings."""
    known = [branch for branch in live.each(ModuleBranch) if branch.module is not None]
    in_modules = {child.key for branch in known for child in branch.children.values()}
    has_all_modules = all(leaf.key in in_modules for leaf in live.each(TensorLeaf) if leaf.key.endswith(".weight"))
    embeddings = tuple(embedding_keys(live)) if has_all_modules else None
    return ParameterRecord(embeddings, tied_keys(live), _state_owners(live))


def embedding_keys(live: LiveState) -> list[str]:
    """Returns the weights of `nn.Embedding` and `nn.EmbeddingBag` modules, those in TorchRec's collections too."""
    keys = []
    for branch in live.each(ModuleBranch):
        if branch.module is None:
            continue
        weights = {f"{prefix}weight" for prefix, module in walk(branch.module) if isinstance(module, _EMBEDDINGS)}
        keys += [branch.children[name].key for name, path in branch.paths.items() if path in weights]
    return keys


def tied_keys(live: LiveState) -> tuple[tuple[str, ...], ...]:
    """Returns the groups of matrices that have the same memory."""
    by_memory: dict[object, list[str]] = {}
    for leaf in live.each(TensorLeaf):
        tensor = leaf.tensor
        parts = tuple((box, own.device, own.data_ptr(), own.stride()) for box, own in tensor.local if own.numel())
        if parts and len(tensor.shape) == 2:
            by_memory.setdefault((tensor.dtype.name, tensor.shape, parts), []).append(leaf.key)
    return tuple(tuple(keys) for keys in by_memory.values() if len(keys) > 1)


def _state_owners(live: LiveState) -> dict[str, tuple[str, ...]]:
    """Returns the weight of each key of a matrix's state. Fused state has its role instead."""
    owners: dict[str, tuple[str, ...]] = {}
    for branch in live.each(OptimizerBranch):
        by_parameter = branch.children["state"]
        states = by_parameter.children if isinstance(by_parameter, Branch) else {}
        for text, parameter in branch.optimizer.parameters.items():
            weight = live.leaves.get(parameter.key)
            is_matrix = isinstance(weight, TensorLeaf) and len(weight.tensor.shape) == 2
            if is_matrix and text in states and not parameter.is_fused:
                owners.update({node.key: (parameter.key,) for node in states[text].walk() if node.key in live.leaves})
    return owners
