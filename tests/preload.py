"""What the process that forks the ranks imports once, so that no rank has to."""

import gc

import ml_dtypes  # noqa: F401
import pytest  # noqa: F401
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp  # noqa: F401

import ckpt.serving
import ckpt.training.calls
import ckpt.training.managing.manager  # noqa: F401
import converters  # noqa: F401
from tests import jobs, stock  # noqa: F401

gc.freeze()  # or each rank's collector would walk, and thereby copy, all of torch
