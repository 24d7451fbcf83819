"""Gets a state dict without tables past the loads of `DistributedModelParallel` and of the sharded collections."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.model_parallel import DistributedModelParallel

from ckpt.core.private import require_attributes
from ckpt.live.compat.torch_modules import walk
from ckpt.state.compat.tables import is_collection


def loader_of(model: nn.Module) -> nn.Module:
    """Returns the module to load. DistributedModelParallel's own load drops versions, errors and post hooks."""
    if type(model).load_state_dict is not DistributedModelParallel.load_state_dict:
        return model
    require_attributes(model, "_dmp_wrapped_module", feature="Loading a sharded model", library="TorchRec")
    inner: Any = model._dmp_wrapped_module
    if isinstance(inner, FullyShardedDataParallel):
        return model
    return inner.module if isinstance(inner, DistributedDataParallel) else inner  # type: ignore[no-any-return]


@contextmanager
def without_table_hooks(model: nn.Module) -> Iterator[None]:
    """Takes away the hook with which a sharded collection would insist on finding each table."""
    own_hooks = {module: module._load_state_dict_pre_hooks for _, module in walk(model) if is_collection(module)}
    for collection, hooks in own_hooks.items():
        kept = (item for item in hooks.items() if getattr(item[1], "__name__", "") != "_pre_load_state_dict_hook")
        collection._load_state_dict_pre_hooks = OrderedDict(kept)
    try:
        yield
    finally:
        for collection, hooks in own_hooks.items():
            collection._load_state_dict_pre_hooks = hooks
