"""What torch's CUDA builds can do only through private functions."""

import threading

import torch


def has_context(index: int) -> bool:
    """Returns whether this process has a context on a GPU, without making one."""
    if hasattr(torch._C, "_cuda_hasPrimaryContext"):
        return bool(torch._C._cuda_hasPrimaryContext(index))
    # Then only the current GPU is known. In another thread than the main one, GPU 0 is merely the default.
    is_chosen = index != 0 or threading.current_thread() is threading.main_thread()
    return is_chosen and index == torch.cuda.current_device()


def empty_host_cache() -> None:
    """Frees the pinned memory that torch has cached. Older releases have no `torch.accelerator.empty_host_cache`."""
    if hasattr(torch._C, "_host_emptyCache"):
        torch._C._host_emptyCache()
