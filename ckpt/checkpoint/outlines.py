"""What a job remembers of its own steps, and of the deltas that its saves build on, so that it need not decode them.

A save looks at every ancestor several times: to choose its parent, to prune, and to upload. Each look still lists the
ancestor's folder, and so finds a file that is lost, cut short or replaced. Only the metadata is not read again, as long
as the store gives it the same stamp. A load never uses an outline.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from msgspec import structs

from ckpt.core.tensors.catalog import Catalog
from ckpt.formats.dcp.metadata import METADATA
from ckpt.formats.source import Source
from ckpt.storage.location import Location
from ckpt.storage.store import Info

_NEWEST = 32  # pruning looks at no step until the run has more than it keeps

_in_use: ContextVar[Outlines | None] = ContextVar("outlines", default=None)


class Outlines:
    """The outline of each of a manager's steps, and of each delta that has been an ancestor. Threads may share it.

    An outline is a `Source` without what grows with the number of chunks: its entries, and the manifest's families.
    """

    def __init__(self) -> None:
        self._sources: dict[Location, Source] = {}
        self._last: Source | None = None
        self._used: set[Location] = set()

    def clear(self) -> None:
        self._sources = {}
        self._last = None

    def drop_unused(self) -> None:
        """Bounds the memory. The newest stay, and those that have been added or asked for since the last call."""
        sources = self._sources.copy()
        kept = self._used.union(list(sources)[-_NEWEST:])
        self._used = set()
        self._sources = {folder: outline for folder, outline in sources.items() if folder in kept}

    def drop(self, folder: Location) -> None:
        self._sources.pop(folder, None)

    def add(self, source: Source) -> None:
        manifest = source.manifest
        info = source.marker_infos.get(METADATA)
        if manifest is None or source.markers != [METADATA] or not (info and info.stamp):
            return
        if manifest.delta is None and manifest.line is None:
            return
        delta = structs.replace(manifest.delta, families=[]) if manifest.delta else None
        manifest = structs.replace(manifest, delta=delta)
        paths = source.catalog.paths
        # These are large, and the same all along a chain, so one copy will do.
        last = self._last
        if last and last.manifest:
            if list(paths.items()) == list(last.catalog.paths.items()):
                paths = last.catalog.paths
            if manifest.plan == last.manifest.plan:
                manifest.plan = last.manifest.plan
        catalog = Catalog({}, paths)
        outline = replace(source, catalog=catalog, manifest=manifest, value_replicas={}, parents=[], listing=None)
        self._sources[source.folder] = outline
        self._last = outline
        self._used.add(source.folder)

    def get(self, folder: Location, files: Mapping[str, Info]) -> Source | None:
        """Returns the outline of the step in a folder that has just been listed, unless its metadata has changed."""
        self._used.add(folder)
        outline = self._sources.get(folder)
        return outline if outline and outline.marker_infos[METADATA] == files.get(METADATA) else None


@contextmanager
def using(outlines: Outlines | None) -> Iterator[None]:
    """Has this thread, and the background calls that it starts, use these outlines. With None, they read everything."""
    token = _in_use.set(outlines)
    try:
        yield
    except BaseException:
        if outlines:
            outlines.clear()  # the next try finds damage that no stamp shows
        raise
    finally:
        _in_use.reset(token)


def remember(source: Source) -> None:
    """Adds a checkpoint to the outlines that are in use, if any are."""
    outlines = _in_use.get()
    if outlines:
        outlines.add(source)


def forget(folder: Location) -> None:
    """Has the next look read the metadata, and so find damage that no stamp shows."""
    outlines = _in_use.get()
    if outlines:
        outlines.drop(folder)


def recall(folder: Location, files: Mapping[str, Info]) -> Source | None:
    """Does what `Outlines.get` does, with the outlines that are in use."""
    outlines = _in_use.get()
    return outlines.get(folder, files) if outlines else None
