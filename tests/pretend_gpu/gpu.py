"""The GPUs of a pretend host, and the stand-in for `torch.cuda`."""

import contextlib
import threading
from collections import Counter, deque
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from ckpt.live.devices import device_for
from tests.pretend_gpu.memory import PinnedMemory, is_managed, place, tensors_in
from tests.pretend_gpu.modes import Kernels, Surface


class Stream:
    """Work that runs only once somebody waits for it, which is the latest that a GPU may run it."""

    def __init__(self, index):
        self.index = index
        self.queue = deque()
        self._lock = threading.RLock()

    def synchronize(self):
        with self._lock, _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode():
            while self.queue:
                self.queue.popleft()()


class _ThreadState(threading.local):
    """As in CUDA, a new thread is on GPU 0 and on its default stream."""

    device = 0
    stream = None


class PretendGpu(contextlib.ExitStack):
    """A rank's view of a host with `count` GPUs. The block may be entered again and again.

    Attributes:
        own: this rank's GPU, which the thread that makes this object has chosen. By default it is not GPU 0.
        contexts: the GPUs that have been touched.
        pinned: the pinned host memory.
        calls: how often each operation has run on a GPU, and each wait.
    """

    def __init__(self, own=None, count=8):
        super().__init__()
        if own is None:
            own = 1 + (dist.get_rank() if dist.is_initialized() else 0)
        self.own = own
        self.count = count
        self.contexts = {own}
        self.pinned = PinnedMemory()
        self.calls = Counter()
        self._default_streams = [Stream(index) for index in range(count)]
        self._pipeline_stream = Stream(own)
        self._streams = [*self._default_streams, self._pipeline_stream]
        self._thread = _ThreadState()
        self._thread.device = own
        device_for.cache_clear()  # its devices hold the streams of an earlier pretend host

    def adopt(self, value, *, managed=False):
        """Makes the tensors in a value this rank's GPU memory, or with `managed` UVM. Returns the value."""
        for tensor in tensors_in(value):
            place(tensor, self.own, managed=managed)
        return value

    def launch(self, work):
        """Queues a kernel on a stream of its own, as a train pipeline does. It runs when the GPU is waited for."""
        self._pipeline_stream.queue.append(work)

    def assert_left_in_order(self):
        assert not any(stream.queue for stream in self._streams), "work is still queued"
        assert self.contexts == {self.own}, f"GPU {self.own} is the rank's own, but {self.contexts} have a context"

    def current_device(self):
        return self._thread.device

    def index_of(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self.current_device() if index is None else index

    def current_stream(self, index):
        self.contexts.add(index)
        stream = self._thread.stream
        return stream if stream and stream.index == index else self._default_streams[index]

    def synchronize(self, device=None):
        index = self.index_of(device)
        self.contexts.add(index)
        self.calls["synchronize"] += 1
        for stream in list(self._streams):
            if stream.index == index:
                stream.synchronize()

    def __enter__(self):
        run = threading.Thread.run

        def run_in_modes(thread):
            with Surface(self), Kernels(self):
                run(thread)

        cuda = mock.patch.multiple(
            torch.cuda,
            is_initialized=lambda: True,
            device_count=lambda: self.count,
            current_device=self.current_device,
            synchronize=self.synchronize,
            Stream=self._new_stream,
            device=lambda device: self._choosing("device", self.index_of(device)),
            stream=lambda stream: self._choosing("stream", stream),
        )
        cuda_build = mock.patch.multiple(
            torch._C,
            create=True,
            _cuda_hasPrimaryContext=self.contexts.__contains__,
            _host_emptyCache=self.pinned.empty_cache,
        )
        fbgemm = mock.patch.multiple(torch.ops.fbgemm, create=True, is_uvm_tensor=is_managed, uvm_to_cpu=_uvm_to_cpu)
        taggers = [(0, _location_tag, lambda storage, location: None), *torch.serialization._package_registry]
        pickling = mock.patch.object(torch.serialization, "_package_registry", taggers)
        threads = mock.patch.object(threading.Thread, "run", run_in_modes)
        for context in (cuda, cuda_build, fbgemm, pickling, threads, Surface(self), Kernels(self)):
            self.enter_context(context)
        return self

    def _new_stream(self, device=None):
        stream = Stream(self.index_of(device))
        self.contexts.add(stream.index)
        self._streams.append(stream)
        return stream

    @contextlib.contextmanager
    def _choosing(self, name, value):
        before = getattr(self._thread, name)
        setattr(self._thread, name, value)
        try:
            yield
        finally:
            setattr(self._thread, name, before)


def _uvm_to_cpu(tensor):
    """Returns the same memory under a storage of the host."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return torch.from_dlpack(tensor.detach())


def _location_tag(storage):
    index = getattr(storage, "gpu_index", None)
    return None if index is None else f"cuda:{index}"
