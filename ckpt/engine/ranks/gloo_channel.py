"""The channel of a team of several processes."""

import atexit
import itertools
import pickle
import threading
from contextlib import closing, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ckpt.core import background
from ckpt.core.arrays import BYTE, Array
from ckpt.core.text import KiB
from ckpt.engine.ranks.channel import Channel
from ckpt.engine.ranks.team import attempt, describe, rank_lost

_IDLE = timedelta(days=3650)  # gloo ends its connections when a wait runs out, and a job may ask nothing for days
_OPENING_TAG = 0  # of the header that opens a request; all that follows has the request's own tag
_MAX_TAG = 2**31 - 1
_STOP = -1
_MAX_PARTS = 7  # a message's pickle and its large arrays
_MIN_ARRAY_BYTES = 64 * KiB  # a smaller one is cheaper to copy into the pickle

_open_channels: set["GlooChannel"] = set()


class GlooChannel(Channel):
    """A channel on gloo connections between the ranks of one job. All of them must make it at the same point.

    Each rank has two ends in one gloo group: one that asks, and one that serves. Only a message ends a wait in gloo,
    and no end can send to itself, so this is what lets a rank stop its own serving thread.

    Args:
        store: an empty one, which all ranks share.
        timeout: how long a rank waits for an answer.
    """

    SOCKETS_PER_RANK = 4  # from each of two ends to each of the other rank's

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__()
        self.rank = rank
        self.size = size
        self._timeout = timeout
        self._tags = itertools.count()
        # A store's client does one thing at a time, and each end waits there for the other.
        serving = background.start(dist.ProcessGroupGloo, store.clone(), size + rank, 2 * size, timeout)
        self._asking: Any = dist.ProcessGroupGloo(store.clone(), rank, 2 * size, timeout)
        self._serving: Any = serving.result()
        self._listener = threading.Thread(target=self._listen, name="ckpt-channel", daemon=True)
        self._listener.start()
        _open_channels.add(self)

    def ask(self, rank: int, request: object, *, timeout: timedelta | None = None) -> Any:
        if rank == self.rank:
            return self._answer(request)
        timeout = timeout or self._timeout
        tag = next(self._tags) % _MAX_TAG + 1
        try:
            failure, answer = _Exchange(self._asking, self.size + rank, tag, timeout).ask(request)
        except RuntimeError as error:
            cause = str(error)  # the exception's frames would keep the connections open
        else:
            if failure:
                raise failure.error_type(failure.message)
            return answer
        self.close()
        raise rank_lost(f"Rank {rank}", "answer", cause, timeout)

    def close(self) -> None:
        with self._changed:
            if self.is_closed:
                return
            super().close()
        _open_channels.discard(self)
        # After a timeout the asking end has no connections left, and the serving thread sleeps until the process ends.
        with suppress(RuntimeError):
            if self._listener.is_alive():
                stop = np.full(1 + _MAX_PARTS, _STOP, np.int64)
                self._asking.send([torch.from_numpy(stop)], self.size + self.rank, _OPENING_TAG).wait(self._timeout)
                self._listener.join()
        self._asking = None
        self._serving = None

    def _listen(self) -> None:
        """Is the serving thread. It only takes the headers, so that no request waits for another."""
        while True:
            header = np.zeros(1 + _MAX_PARTS, np.int64)
            try:
                work = self._serving.recv_anysource([torch.from_numpy(header)], _OPENING_TAG)
                work.wait(_IDLE)
            except RuntimeError:
                self._serving = None  # a rank has died; without the connections, nobody waits for this one
                return
            if header[0] == _STOP:
                return
            exchange = _Exchange(self._serving, work._source_rank(), int(header[0]), self._timeout)
            threading.Thread(target=self._reply, args=(exchange, header), name="ckpt-answer", daemon=False).start()

    def _reply(self, exchange: "_Exchange", header: Array) -> None:
        with closing(exchange), suppress(RuntimeError):  # the rank that has asked may be gone
            request = exchange.receive(header)
            error, answer = attempt(lambda: self._answer(request))
            exchange.send((describe(error, self.rank), answer))


class _Exchange:
    """The messages of one request between two ends. A header has the request's tag, and the sizes of the parts."""

    def __init__(self, end: Any, other: int, tag: int, timeout: timedelta) -> None:
        if end is None:
            raise RuntimeError("the connections are closed")
        self._end = end
        self._other = other
        self._tag = tag
        self._timeout = timeout

    def close(self) -> None:
        """Lets go of the end, whose connections a handler's exception would otherwise keep open through its frames."""
        self._end = None

    def ask(self, request: object) -> Any:
        self.send(request, header_tag=_OPENING_TAG)
        header = np.zeros(1 + _MAX_PARTS, np.int64)
        self._transfer(self._end.recv, header, self._tag)
        return self.receive(header)

    def send(self, item: object, header_tag: int | None = None) -> None:
        parts = _as_parts(item)
        header = np.zeros(1 + _MAX_PARTS, np.int64)
        header[: 1 + len(parts)] = [self._tag, *(part.size for part in parts)]
        self._transfer(self._end.send, header, self._tag if header_tag is None else header_tag)
        for part in parts:
            self._transfer(self._end.send, part, self._tag)

    def receive(self, header: Array) -> Any:
        parts = [np.empty(size, BYTE) for size in header[1:] if size]
        for part in parts:
            self._transfer(self._end.recv, part, self._tag)
        return pickle.loads(parts[0].data, buffers=[part.data for part in parts[1:]])

    def _transfer(self, begin: Any, array: Array, tag: int) -> None:
        begin([torch.from_numpy(array)], self._other, tag).wait(self._timeout)


def _as_parts(item: object) -> list[Array]:
    """Returns an object's pickle, and then the memory of the large arrays that the pickle leaves out."""
    arrays: list[Array] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if memory.readonly or memory.nbytes < _MIN_ARRAY_BYTES or len(arrays) == _MAX_PARTS - 1:
            return True
        arrays.append(np.frombuffer(memory, BYTE))
        return False

    pickled = pickle.dumps(item, protocol=5, buffer_callback=stays_in_pickle)
    return [np.frombuffer(bytearray(pickled), BYTE), *arrays]


@atexit.register
def _close_channels() -> None:
    """A thread that comes back from gloo while the interpreter ends would abort the process."""
    for channel in list(_open_channels):
        channel.close()
