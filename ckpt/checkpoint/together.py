"""Several ranks open one checkpoint. Rank 0 reads DCP's metadata, and the others get only what they need of it."""

import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ckpt.checkpoint.opened import Checkpoint, Recognition
from ckpt.core.boxes import Box
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.tensors.sketched import SketchedTensor, name_of
from ckpt.core.tensors.stored import StoredTensor
from ckpt.engine.ranks.team import Team
from ckpt.formats.codecs.unpickle import paused_gc
from ckpt.formats.dcp.sketch import ChunkRecord, Sketch, Sketches, Version, chunk_record
from ckpt.formats.digest import digest_of
from ckpt.formats.source import Source

_Request = Mapping[str, Sequence[Box]]


class _Briefing(NamedTuple):
    """What rank 0 has found. Its `recognition` holds for the ranks that see the same `files`."""

    sketches: dict[Version, Sketch]
    files: str = ""
    recognition: Recognition | None = None


def open_together(open_alone: Callable[[], Checkpoint], team: Team) -> Checkpoint:
    """Returns the checkpoint that `open_alone` opens. Every rank must call it, and `fetch_chunks` before it reads.

    A rank that finds other files than rank 0, such as a copy on its own disk, reads their metadata by itself.
    """
    if team.size == 1:
        return open_alone()
    opened: list[Checkpoint] = []

    def lead() -> bytes:
        sketches = Sketches()
        with sketches.in_use():
            opened.append(_with_ancestors(open_alone()))
        with paused_gc():
            return pickle.dumps(_brief(opened[0], sketches))  # once, and not for each rank

    def follow() -> Checkpoint:
        with paused_gc():
            briefing: _Briefing = pickle.loads(message)
        with Sketches(briefing.sketches).in_use():
            checkpoint = _with_ancestors(open_alone())
        if briefing.recognition and _files(checkpoint) == briefing.files:
            checkpoint.adopt(briefing.recognition)
        return checkpoint

    message = team.run_on_rank0(lead)
    return team.run_on_all(lambda: opened[0] if opened else follow())


def _with_ancestors(checkpoint: Checkpoint) -> Checkpoint:
    """Opens a delta's ancestors now, while the sketches are in use."""
    list(checkpoint.source.ancestors())
    return checkpoint


def _brief(checkpoint: Checkpoint, sketches: Sketches) -> _Briefing:
    if not sketches.read:
        return _Briefing({})
    return _Briefing(sketches.for_others(), _files(checkpoint), checkpoint.recognition())


def _files(checkpoint: Checkpoint) -> str:
    return digest_of([str(checkpoint.location), checkpoint.files.digest(), list(checkpoint.files_beside.items())])


def fetch_chunks(reads: Callable[[], Iterable[tuple[LazyTensor, Box]]], source: Source, team: Team) -> None:
    """Gets from rank 0 the chunks under the boxes that this rank is going to read. Every rank must call it."""
    if team.size == 1:
        return
    sketched: dict[str, SketchedTensor] = {}

    def ask() -> _Request:
        request: dict[str, list[Box]] = {}
        for tensor, box in reads() if team.rank else ():
            for stored, part in tensor.stored_under(box):
                if isinstance(stored, SketchedTensor) and part.numel:
                    sketched[stored.sketch.name] = stored
                    request.setdefault(stored.sketch.name, []).append(part)
        return request

    with paused_gc():
        answer = team.gather_and_scatter(ask, lambda requests: _answer(requests, source))
        for name, records in answer.items():
            sketched[name].give(records)


def _answer(requests: Sequence[_Request], source: Source) -> list[dict[str, list[ChunkRecord]]]:
    """Returns the chunks for each rank. It runs on rank 0."""
    tensors: dict[str, StoredTensor] = {}
    if any(requests):
        tensors = {name_of(tensor): tensor for tensor in source.stored_tensors() if len(tensor.chunks) > 1}
    answers = []
    for request in requests:
        known = [name for name in request if name in tensors]
        answers.append({name: list(map(chunk_record, tensors[name].chunks_under(request[name]))) for name in known})
    return answers
