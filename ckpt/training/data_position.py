"""`DataPosition`: how far a job has trained on its data, which is less than how far it has read."""

from __future__ import annotations

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ckpt.core.errors import UsageError
from ckpt.live.framework import framework
from ckpt.training.per_rank import OnResize, check_on_resize

_SPARE_STATES = 3  # the one before the batches in flight, and those of batches that are pulled and not yet queued


class DataPosition:
    """A data loader's position, as of the last batch that was trained on. Put it into the state, and iterate over it.

    Each rank gets its own position back. A load during training drops the pipeline's batches, and the iterator goes on
    from the loaded position.

    Args:
        loader: any iterable with `state_dict()` and `load_state_dict()`, such as torchdata's StatefulDataLoader.
        pipeline: the train pipeline that it feeds, if any. The loader's state is then copied at each batch.
        on_resize: as for `PerRank`, with the loaders' state dicts. Without it, another world size is refused.
    """

    def __init__(self, loader: Any, pipeline: Any = None, *, on_resize: OnResize | None = None) -> None:
        if not all(callable(getattr(loader, name, None)) for name in ("state_dict", "load_state_dict")):
            raise UsageError(
                f"A {type(loader).__name__} has no state_dict() and load_state_dict(), so its position is unknown. "
                "Use a loader that has them, such as torchdata's StatefulDataLoader."
            )
        check_on_resize(on_resize)
        self.on_resize = on_resize
        self._loader = loader
        self._pipeline = pipeline
        self._states: deque[Any] = deque()  # the loader's, after each of the latest batches
        self._pulled = 0
        self._loads = 0
        self._is_exhausted = False  # the loader has ended its epoch
        self._is_drained = False  # and the pipeline has told the job so
        if pipeline is not None:
            self._in_flight()  # refuses what is no pipeline
            if hasattr(pipeline, "progress"):
                pipeline.progress = self._watching(pipeline.progress)

    def __iter__(self) -> Iterator[Any]:
        return _Batches(self)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True  # a loader may have no length

    def state_dict(self) -> Any:
        """Returns the state dict that the loader had before it gave the batches that are still in flight."""
        if self._pipeline is None or self._is_drained:
            return self._loader.state_dict()
        in_flight = self._in_flight()
        if in_flight < len(self._states):
            return copy.deepcopy(self._states[-1 - in_flight])
        if in_flight:
            raise UsageError("The pipeline holds batches that did not come from its DataPosition. Feed it iter(data).")
        return self._loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        """Moves the loader to a position, and drops the batches that the pipeline has pulled from the old one."""
        refusal = load_refusal(self)
        if refusal:
            raise UsageError(f"The position cannot be loaded: {refusal}.")
        self._loader.load_state_dict(state)
        if self._pipeline is not None and (self._states or self._is_drained or self._in_flight()):
            reset = framework().pipeline_reset(self._pipeline)
            if reset:
                reset()
        self._states.clear()
        self._is_exhausted = False
        self._is_drained = False
        self._loads += 1

    def _in_flight(self) -> int:
        return 0 if self._pipeline is None else framework().batches_in_flight(self._pipeline)

    def _begin(self) -> Iterator[Any]:
        """Returns a new iterator of the loader. The last epoch's batches may still be in flight."""
        batches: Iterator[Any] = iter(self._loader)
        self._is_exhausted = False
        self._is_drained = False
        if self._pipeline is not None and not self._in_flight():
            self._states.clear()
            self._note_state()
        return batches

    def _pull(self, batches: Iterator[Any]) -> Any:
        try:
            batch = next(batches)
        except StopIteration:
            self._is_exhausted = True
            raise
        self._pulled += 1
        if self._pipeline is not None:
            self._note_state()
        return batch

    def _note_state(self) -> None:
        self._states.append(copy.deepcopy(self._loader.state_dict()))  # a loader may go on changing what it returns
        needed = self._in_flight() + _SPARE_STATES
        while len(self._states) > needed:
            self._states.popleft()

    def _watching(self, progress: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a pipeline's `progress`, extended to notice when it tells the job that the epoch is over.

        The pipeline finds the loader's end some steps before the job does. A save after the last step must resume
        with the empty rest of this epoch, and a save after the job's loop with the next epoch. Nothing in the
        pipeline's own state tells the two apart.
        """

        @functools.wraps(progress)
        def watched(*args: Any, **kwargs: Any) -> Any:
            trained = self._pulled - self._in_flight()
            try:
                return progress(*args, **kwargs)
            finally:
                if self._is_exhausted and self._pulled == trained and not self._in_flight():
                    self._is_drained = True

        return watched


class _Batches:
    """One pass over a `DataPosition`. After a load it goes on from the loaded position."""

    def __init__(self, position: DataPosition) -> None:
        self._position = position
        self._loads = position._loads
        self._batches = position._begin()

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        if self._loads != self._position._loads:
            self._loads = self._position._loads
            self._batches = self._position._begin()
        return self._position._pull(self._batches)


def load_refusal(position: DataPosition) -> str | None:
    """Returns why a position cannot be loaded now, as a clause, or None if it can."""
    pipeline = position._pipeline
    if position._in_flight() and framework().pipeline_reset(pipeline) is None:
        return f"its {type(pipeline).__name__} holds batches and cannot drop them, so build both anew before the load"
    return None
