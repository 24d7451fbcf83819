"""The devices that live tensors lie on. All code that needs a GPU to run is in the class `Gpu`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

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
    """Waits for these devices, and for the current GPU, whose kernels may write to tables in host memory too."""
    devices = set(devices)
    if torch.cuda.is_initialized():
        devices.add(device_for(torch.device("cuda", torch.cuda.current_device())))
    for device in devices:
        device.wait()
