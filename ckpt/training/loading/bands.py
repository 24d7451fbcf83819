"""Finds the bands of saved tensors that several ranks need, and chooses the one rank that fetches each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckpt.core.box_index import BoxIndex
from ckpt.core.boxes import Box, Shape, ceil_div
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.tensors.stored import StoredTensor
from ckpt.core.text import MiB
from ckpt.deltas.patched import Patched
from ckpt.engine.resources import BAND_BYTES
from ckpt.storage.location import Location
from ckpt.training.loading.tracing import WholeRows

_MESSAGE_BYTES = 8 * MiB
_MESSAGES_IN_MEMORY = 16  # three are held, and most of the budget goes to fetching ahead


class Content(NamedTuple):
    """Names saved values in the same way on all ranks.

    Attributes:
        key: that of the checkpoint.
        is_patched: whether deltas lie over it. Their rows are stored in larger pieces than a message holds.
        in_whole_rows: whether it is read as `WholeRows`.
    """

    key: str
    shape: Shape
    itemsize: int
    is_patched: bool
    in_whole_rows: bool


class Need(NamedTuple):
    """What one rank wants of some content.

    Attributes:
        chunks: the stored boxes under its `boxes`, each with whether this rank has it near.
    """

    boxes: list[Box]
    chunks: dict[Box, bool]

    @staticmethod
    def of(source: LazyTensor, boxes: Sequence[Box]) -> Need:
        chunks = _chunks_of(source, boxes)
        return Need(list(dict.fromkeys(boxes)), {box: _is_near(file) for box, file in chunks.items()})


class Needs(NamedTuple):
    """All that one rank wants of the saved tensors, and its budget for memory."""

    by_content: Mapping[Content, Need]
    memory: int


class SharedBand(NamedTuple):
    """Rows of a stored chunk that one rank fetches for all that need a part of them.

    Attributes:
        turn: when the fetcher passes on its first block. Each further one takes another turn.
        wanted: the ranks that want each box. The boxes may reach beyond the band.
    """

    content: Content
    box: Box
    fetcher: int
    turn: int
    wanted: Mapping[Box, Sequence[int]]

    def blocks(self, message_bytes: int) -> Iterator[Box]:
        return self.box.blocks(message_bytes // self.content.itemsize)


@dataclass
class Share:
    """One rank's part in the fetching.

    Attributes:
        bands: those that it fetches or gets a part of. All ranks have them in the same order.
        alone: for each content that has such a band, the other bands that it needs. Nobody else needs those.
    """

    message_bytes: int
    bands: list[SharedBand] = field(default_factory=list)
    alone: dict[Content, list[Box]] = field(default_factory=dict)


def content_of(key: str, source: LazyTensor) -> Content:
    saved = source.source if isinstance(source, WholeRows) else source
    return Content(key, source.shape, source.dtype.itemsize, isinstance(saved, Patched), saved is not source)


def _chunks_of(source: LazyTensor, boxes: Sequence[Box]) -> dict[Box, object]:
    """Returns the stored boxes under some boxes of a saved tensor, each with its file if that is known."""
    if isinstance(source, Patched):
        return _chunks_of(source.chain[0], boxes)
    if isinstance(source, StoredTensor):
        return {chunk.box: chunk.extent.blob for chunk in source.chunks_under(boxes)}
    whole = Box.whole(source.shape)
    if not isinstance(source, WholeRows):
        return {whole: None}
    height = source.shape[0]
    chunks = _chunks_of(source.source, [part for box in boxes for part in source.whole_rows_in_source(box)])
    files = {box.rows.start % height: file for box, file in chunks.items()}
    edges = sorted({0, *files, *(box.rows.stop % height for box in chunks), height})
    bands = [whole.along(0, start, stop) for start, stop in itertools.pairwise(edges)]
    return {band: files.get(band.rows.start) for band in bands if any(band.intersect(box) for box in boxes)}


def _is_near(file: object) -> bool:
    return isinstance(file, Location) and file.is_near


def plan_shares(needs: Sequence[Needs]) -> list[Share]:
    """Returns each rank's share. It runs on rank 0."""
    message_bytes = min(_MESSAGE_BYTES, min(rank.memory for rank in needs) // _MESSAGES_IN_MEMORY)
    by_content: dict[Content, dict[int, Need]] = {}
    for rank, own in enumerate(needs):
        for content, need in own.by_content.items():
            by_content.setdefault(content, {})[rank] = need
    total = sum(math.prod(content.shape) * content.itemsize for content in by_content)
    planner = _Planner(len(needs), message_bytes, lead_bytes=min(message_bytes, total // len(needs)) // 2)
    for content, by_rank in by_content.items():
        planner.add(content, by_rank)
    return planner.shares


@dataclass
class _Fetcher:
    """What one rank has been given to fetch: `nbytes` in all, and `turn_bytes` in its last turn."""

    nbytes: int = 0
    turn: int = 0
    turn_bytes: int = 0


class _Planner:
    """Deals the bands out. A rank may get `lead_bytes` more than another, to keep small neighbours together."""

    def __init__(self, size: int, message_bytes: int, lead_bytes: int) -> None:
        self._lead_bytes = lead_bytes
        self.shares = [Share(message_bytes) for _ in range(size)]
        self._message_bytes = message_bytes
        self._fetchers = [_Fetcher() for _ in range(size)]
        self._last_fetcher: dict[tuple[int, ...], int] = {}  # by the ranks that it was chosen from

    def add(self, content: Content, needs: Mapping[int, Need]) -> None:
        ranks_by_box: dict[Box, list[int]] = {}
        near: dict[Box, set[int]] = {}
        for rank, need in needs.items():
            for box in need.boxes:
                ranks_by_box.setdefault(box, []).append(rank)
            for chunk, is_near in need.chunks.items():
                near.setdefault(chunk, set()).update([rank] if is_near else [])
        boxes = list(ranks_by_box)
        index = BoxIndex(boxes)

        def wanted_of(part: Box) -> dict[Box, list[int]]:
            return {boxes[at]: ranks_by_box[boxes[at]] for at in index.near(part) if boxes[at].intersect(part)}

        alone: dict[int, list[Box]] = {rank: [] for rank in needs}
        sharing: set[int] = set()
        for chunk in sorted(near):
            for band in self._bands(content, chunk, len(_ranks_in(wanted_of(chunk)))):
                wanted = wanted_of(band)
                ranks = _ranks_in(wanted)
                # A band of which a rank wants only a part is fetched whole too, since its CRC needs the rest.
                if len(ranks) == 1 and _covers(wanted, band):
                    alone[ranks[0]].append(band)
                elif ranks:
                    self._share(content, band, wanted, [rank for rank in ranks if rank in near[chunk]] or ranks)
                    sharing.update(ranks)
        for rank in sharing:
            self.shares[rank].alone[content] = alone[rank]

    def _bands(self, content: Content, chunk: Box, ranks: int) -> Iterator[Box]:
        """Cuts a chunk so that each of its ranks can fetch a part, if the parts are then worth their headers."""
        nbytes = chunk.numel * content.itemsize
        band_bytes = BAND_BYTES if content.is_patched else min(BAND_BYTES, max(_MESSAGE_BYTES, nbytes // ranks))
        height = ceil_div(len(chunk.rows), ceil_div(nbytes, band_bytes))
        for start in chunk.rows[::height]:
            yield chunk.along(0, start, min(start + height, chunk.rows.stop))

    def _share(self, content: Content, box: Box, wanted: dict[Box, list[int]], candidates: list[int]) -> None:
        nbytes = box.numel * content.itemsize
        rank = self._choose(tuple(candidates))
        fetcher = self._fetchers[rank]
        if fetcher.turn_bytes and fetcher.turn_bytes + nbytes > self._message_bytes:
            fetcher.turn += 1
            fetcher.turn_bytes = 0
        band = SharedBand(content, box, rank, fetcher.turn, wanted)
        fetcher.turn += sum(1 for _ in band.blocks(self._message_bytes)) - 1
        fetcher.turn_bytes += nbytes
        fetcher.nbytes += nbytes

        self.shares[rank].bands.append(band)
        boxes_by_rank: dict[int, list[Box]] = {}
        for part, ranks in wanted.items():
            for other in ranks:
                boxes_by_rank.setdefault(other, []).append(part)
        for other, boxes in boxes_by_rank.items():
            if other != rank:
                self.shares[other].bands.append(band._replace(wanted=dict.fromkeys(boxes, (other,))))

    def _choose(self, candidates: tuple[int, ...]) -> int:
        """Returns the rank with the least to fetch. Small neighbours stay with one rank, which merges the requests."""
        least = min(candidates, key=lambda rank: self._fetchers[rank].nbytes)
        last = self._last_fetcher.get(candidates, least)
        is_close = self._fetchers[last].nbytes < self._fetchers[least].nbytes + self._lead_bytes
        self._last_fetcher[candidates] = last if is_close else least
        return self._last_fetcher[candidates]


def _ranks_in(wanted: Mapping[Box, Sequence[int]]) -> list[int]:
    return sorted({rank for ranks in wanted.values() for rank in ranks})


def _covers(wanted: Mapping[Box, Sequence[int]], band: Box) -> bool:
    """Whether the boxes have as many elements of the band as it has."""
    return sum(part.numel for box in wanted if (part := box.intersect(band))) == band.numel
