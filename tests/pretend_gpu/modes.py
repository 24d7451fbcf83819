"""The two modes of torch through which a pretend GPU sees every call."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.pretend_gpu.memory import gpu_index, place, storage_of

aten = torch.ops.aten
_UNMAPPED = 1 << 55  # beyond every address of the host
_MAY_MIX_DEVICES = (aten.copy_.default, aten.index.Tensor)
_WRITES = (aten.copy_.default, aten.index_put_.default, aten.fill_.Scalar)


class Surface(TorchFunctionMode):
    """What Python sees of a tensor, and the calls that name a device."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        index = gpu_index(args[0]) if args else None
        if index is not None:
            properties = {"device": torch.device("cuda", index), "is_cuda": True, "is_cpu": False}
            if name in properties:
                return properties[name]
            if name in ("numpy", "__array__"):
                raise TypeError(f"A tensor on cuda:{index} is no numpy array.")
            if name == "data_ptr":
                return func(*args) + _UNMAPPED
        if name in ("to", "cpu", "cuda") and storage_of(args[0]) is not None:
            return self._move(name, *args, **kwargs)
        if kwargs.pop("pin_memory", False):
            self._gpu.contexts.add(self._gpu.current_device())
            tensor = func(*args, **kwargs)
            self._gpu.pinned.add(tensor)
            return tensor
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda":
            target = self._gpu.index_of(kwargs["device"])
            self._gpu.contexts.add(target)
            return place(func(*args, **{**kwargs, "device": "cpu"}), target)
        result = func(*args, **kwargs)
        if index is not None and kwargs.get("device") is not None and storage_of(result) is not None:
            place(result, None)  # such as `empty_like(tensor, device="cpu")`
        return result

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name != "to":
            device, dtype = torch.device(name, *args), None
        elif args and isinstance(args[0], torch.Tensor):
            index = gpu_index(args[0])
            device, dtype = args[0].device if index is None else torch.device("cuda", index), args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        dtype = dtype or tensor.dtype
        if device is None:
            return tensor.to(dtype, copy=copy)
        if device.type == "meta":
            return tensor.to(device, dtype)
        target = self._gpu.index_of(device) if device.type == "cuda" else None
        if target == gpu_index(tensor):
            return tensor.to(dtype, copy=copy)
        if target is not None:
            self._gpu.contexts.add(target)
        return place(tensor.to(dtype, copy=True), target)


class Kernels(TorchDispatchMode):
    """Runs an operation on a GPU's tensors in the order of its stream. One that only writes is left queued."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if storage_of(leaf) is not None]
        indices = {gpu_index(tensor) for tensor in tensors} - {None}
        if not indices or func.is_view:
            return func(*args, **kwargs)
        involves_host = any(gpu_index(tensor) is None and tensor.dim() for tensor in tensors)
        if func not in _MAY_MIX_DEVICES and (involves_host or len(indices) > 1):
            raise RuntimeError(f"{func} was given tensors on more than one device.")
        index = min(indices)
        self._gpu.calls[func.overloadpacket.__name__] += 1
        stream = self._gpu.current_stream(index)
        is_non_blocking = func is aten.copy_.default and (kwargs.get("non_blocking") or args[2:] == (True,))
        stays_on_gpu = all(gpu_index(tensor) is not None for tensor in tensors)
        if is_non_blocking or (func in _WRITES and stays_on_gpu):
            stream.queue.append(lambda: func(*args, **kwargs))
            return args[0]
        stream.synchronize()
        result = func(*args, **kwargs)
        if not func._schema.is_mutable:
            for leaf in tree_leaves(result):
                if storage_of(leaf) is not None and gpu_index(leaf) is None:
                    place(leaf, index)
        return result
