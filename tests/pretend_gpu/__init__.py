"""A strict pretend GPU below torch's API, on which the product's GPU code runs unchanged.

    with PretendGpu() as gpu:
        gpu.adopt(state)  # tensors, modules, optimizers, and containers of them
        ckpt.save(path, state)
    gpu.assert_left_in_order()

Inside the block, on every thread, an adopted tensor says that it is on cuda:N, refuses numpy, has an address that the
host cannot read, and mixes with no other device. Writes to it, copies from it with `non_blocking=True`, and whatever
`launch` is given stay queued until their stream is used again or waited for. Outside the block it is a CPU tensor, so
a test can train and compare there. It cannot show speed, NCCL, missing CUDA kernels or FBGEMM's GPU code.
"""

from tests.pretend_gpu.gpu import PretendGpu
from tests.pretend_gpu.memory import gpu_index

__all__ = ["PretendGpu", "gpu_index"]
