"""Evaluating and checkpointing in the middle of a TorchRec train pipeline."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ckpt.core.errors import UsageError
from ckpt.live.framework import framework
from ckpt.state.compat.pipelines import attachments, detach, forget_prefetched


@contextmanager
def detached(pipeline: Any) -> Iterator[None]:
    """Detaches the model from its pipeline within a `with` block, so that you can call it directly.

    It takes a TrainPipelineSparseDist, a StagedTrainPipeline, or the latter's SparseDataDistUtil.
    """
    owners = attachments(pipeline)
    if not owners:
        raise UsageError(f"This {type(pipeline).__name__} has nothing to detach. Give its SparseDataDistUtil, if any.")
    with ExitStack() as stack:
        for owner in owners:
            stack.callback(detach(owner))
            forget_prefetched(owner)
            stack.callback(forget_prefetched, owner)  # another pipeline may have run meanwhile
        yield


def batches_in_flight(pipeline: Any) -> int:
    """Returns how many batches a pipeline has pulled and not yet trained on.

    Subtract it from your own count of batches before you save that. `DataPosition` does so for a loader.
    """
    return framework().batches_in_flight(pipeline)
