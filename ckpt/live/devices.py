"""The devices that live tensors lie on. All calls of `torch.cuda` that a save or a load makes start here."""

from __future__ import annotations

import functools
import gc
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from ckpt.live.compat.cuda import empty_host_cache, has_context
from ckpt.live.framework import framework


class Device:
    """A device on which each call has finished when it returns, such as the CPU.

    Attributes:
        is_host: whether numpy can reach its memory.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_host = device.type == "cpu"
        self._device = device

    def host_memory(self, nbytes: int) -> torch.Tensor:
        """Returns bytes on the host from and to which this device copies fastest."""
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a CPU tensor in the same memory if there is one, and otherwise the tensor itself."""
        return tensor

    def wait(self) -> None:
        """Returns once all work that has been queued on the device is done."""

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        """Runs the block beside other threads' work, and ends once the device has finished it."""
        yield


class Gpu(Device):
    """A CUDA or ROCm device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._of_thread = threading.local()

    def host_memory(self, nbytes: int) -> torch.Tensor:
        with torch.cuda.device(self._device):  # or pinning could make a context on GPU 0
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return framework().host_view(tensor)

    def wait(self) -> None:
        # An event would cover only a stream that we can name, and TorchRec's pipelines keep streams of their own.
        torch.cuda.synchronize(self._device)

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        with torch.cuda.device(self._device):
            if not hasattr(self._of_thread, "stream"):
                self._of_thread.stream = torch.cuda.Stream(self._device)
            with torch.cuda.stream(self._of_thread.stream):
                yield
            self._of_thread.stream.synchronize()


@functools.cache
def device_for(device: torch.device) -> Device:
    return Gpu(device) if device.type == "cuda" else Device(device)


def device_of(tensor: torch.Tensor) -> Device:
    return device_for(tensor.device)


def wait_for(devices: Iterable[Device]) -> None:
    """Waits for these devices, and for the GPUs in use, whose kernels may write to tables in host memory too."""
    for device in {*devices, *map(device_for, gpus_in_use())}:
        device.wait()


def gpus_in_use() -> list[torch.device]:
    """Returns the GPUs on which this process has a context. Touching another would make one, of hundreds of MiB."""
    if not torch.cuda.is_initialized():
        return []
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count()) if has_context(index)]


def own_gpu() -> torch.device:
    """Returns this rank's GPU. The current one may be another, since every new thread starts on GPU 0."""
    in_use = gpus_in_use()
    if not in_use:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    current = torch.cuda.current_device()
    if current == 0 and threading.current_thread() is not threading.main_thread():
        return in_use[-1]  # GPU 0 may have a stray context beside the rank's own
    return next((gpu for gpu in in_use if gpu.index == current), in_use[0])


def release_pinned_memory() -> None:
    """Gives the pinned memory that nothing uses back to the system. torch would keep it for good."""
    if gpus_in_use():
        gc.collect()  # a cycle may still hold the buffers of a finished save
        with torch.cuda.device(own_gpu()):
            empty_host_cache()
