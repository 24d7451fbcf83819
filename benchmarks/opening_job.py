"""Plays one rank of a large load, up to its first read: `python -m benchmarks.opening_job ROLE STEP RANKS MESSAGES`.

The step has row-wise tensors, as `planning_job` saves them, and each rank wants the shards that it has saved. `first`
plays rank 0, and leaves what it sends to the last rank in MESSAGES, which `last` then receives. `alone` is a rank that
reads the metadata by itself, and `stock` one of stock DCP. Pickling and unpickling count, as they do in a job.
"""

import json
import pickle
import resource
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import FileSystemReader

from ckpt.checkpoint.opened import Checkpoint
from ckpt.checkpoint.together import fetch_chunks, open_together
from ckpt.core.boxes import Box
from ckpt.core.reading.context import Context
from ckpt.core.tensors.sketched import name_of
from ckpt.core.tensors.stored import StoredTensor
from ckpt.engine.ranks.team import Team
from ckpt.storage.location import locate
from ckpt.tables.keys import KeyPairs
from ckpt.tables.layout import TargetLayout, TensorSpec
from ckpt.training.loading.bands import Need
from ckpt.transforms.adapt.to_layout import adapt


class FirstRank(Team):
    """Rank 0, to which the others send nothing but `requests`.

    Attributes:
        sent: its messages to the last rank.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.requests: list[bytes] = []
        self.sent: list[bytes] = []

    def gather(self, item: Any) -> list[Any]:
        others = [pickle.loads(request) for request in self.requests] or [None] * (self.size - 1)
        return [item, *((None, other) for other in others)]

    def scatter(self, items: list[Any]) -> Any:
        for item in items[1:]:
            message = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        self.sent.append(message)
        return items[0]


class LastRank(Team):
    def __init__(self, size: int, messages: list[bytes]) -> None:
        self.size = size
        self.rank = size - 1
        self._messages = iter(messages)

    def gather(self, item: Any) -> list[Any]:
        pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        return []

    def scatter(self, items: list[Any]) -> Any:
        return pickle.loads(next(self._messages))


def shards(checkpoint: Checkpoint, rank: int, ranks: int) -> Iterator[tuple[StoredTensor, Box]]:
    for _, tensor in checkpoint.source.keyed_tensors():
        rows = tensor.shape[0] // ranks
        yield tensor, Box.whole(tensor.shape).along(0, rank * rows, (rank + 1) * rows)


def load(step: str, team: Team, ranks: int, before_fetch: Callable[[Checkpoint], None] = lambda _: None) -> None:
    checkpoint = open_together(lambda: Checkpoint(locate(step)), team).with_rank_copies()
    checkpoint.files.check()
    catalog = checkpoint.catalog
    own = list(shards(checkpoint, team.rank, ranks))
    specs = {tensor.key: TensorSpec(tensor.shape, tensor.dtype, (box,)) for tensor, box in own}
    pairs = KeyPairs(catalog.entries, specs)
    with Context() as context:
        adapt(catalog, TargetLayout(tensors=specs, paths=catalog.paths, pairs=pairs, tables=catalog.tables), context)
    before_fetch(checkpoint)
    fetch_chunks(lambda: own, checkpoint.source, team)
    for tensor, box in own:
        tensor.check_coverage()
        assert list(Need.of(tensor, [box]).chunks) == [box]


def play(role: str, step: str, ranks: int, messages: Path) -> float:
    """Returns the CPU time of the rank's own work."""
    started = time.process_time()
    if role == "stock":
        FileSystemReader(step).read_metadata()
    elif role == "alone":
        load(step, Team(), ranks)
    elif role == "last":
        load(step, LastRank(ranks, pickle.loads(messages.read_bytes())), ranks)
    else:
        team = FirstRank(ranks)

        def make_requests(checkpoint: Checkpoint) -> None:
            nonlocal started
            started -= time.process_time()
            names = {tensor: name_of(tensor) for _, tensor in checkpoint.source.keyed_tensors()}
            for rank in range(1, ranks):
                request = {names[tensor]: [box] for tensor, box in shards(checkpoint, rank, ranks)}
                team.requests.append(pickle.dumps(request))
            started += time.process_time()

        load(step, team, ranks, make_requests)
        messages.write_bytes(pickle.dumps(team.sent))
    return time.process_time() - started


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    before = peak_mib()
    seconds = play(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
    print(json.dumps({"seconds": seconds, "MiB": peak_mib() - before}))
