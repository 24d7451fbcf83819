"""Which parts of a LightningModule are distributed already.

These functions walk the children, since `DistributedModelParallel` leaves itself out of `modules()`.
"""

from collections.abc import Iterator

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardedModule

_SHARDED = (DistributedModelParallel, ShardedModule)
_KEPT_IN_STEP = (*_SHARDED, DistributedDataParallel, FullyShardedDataParallel, FSDPModule)


def is_sharded(module: nn.Module) -> bool:
    """Whether TorchRec has sharded the module, or any part of it."""
    return isinstance(module, _SHARDED) or any(map(is_sharded, module.children()))


def unsynchronized_parameters(module: nn.Module) -> list[str]:
    """Returns the names of the trainable parameters whose gradients nothing averages over the ranks."""
    parts = dict(_parts(module, ""))
    # The user may also keep a part of the sharded model as an attribute.
    wrapped = {id(own) for part in parts.values() if isinstance(part, _KEPT_IN_STEP) for own in part.parameters()}
    return [
        name
        for prefix, part in parts.items()
        if not isinstance(part, _KEPT_IN_STEP)
        for name, parameter in part.named_parameters(prefix, recurse=False)
        if parameter.requires_grad and id(parameter) not in wrapped
    ]


def _parts(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yields the module and those below it, without looking into the distributed ones."""
    yield prefix, module
    if not isinstance(module, _KEPT_IN_STEP):
        for name, child in module.named_children():
            yield from _parts(child, f"{prefix}.{name}" if prefix else name)
