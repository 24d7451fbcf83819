"""The files of an opened checkpoint, and those that lie beside it."""

import functools
import posixpath
import re
from pathlib import PurePosixPath

from ckpt.checkpoint.registry import looks_like_checkpoint
from ckpt.core.errors import DamagedError, IncompleteError, SourceChangedError, some
from ckpt.core.notes import Note
from ckpt.core.reading.blobs import Payload
from ckpt.core.text import printable
from ckpt.engine.ranks.hosts import HOST_TOKEN
from ckpt.formats.dcp.format import DCP
from ckpt.formats.digest import digest_of
from ckpt.formats.names import is_leftover, is_scratch
from ckpt.formats.safetensors.index import INDEX, SHARD_FILE
from ckpt.formats.source import Source
from ckpt.storage.location import Location
from ckpt.storage.store import Info
from ckpt.tables.dumps import is_dump_file

_LOG_FILE = re.compile(r"\.(log|out|err|jsonl)$|tfevents")
_BINARY_STATE = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".safetensors", ".npy", ".distcp")


class StoredFiles:
    """The files as they were when they were first listed. Names are relative to the source's folder."""

    def __init__(self, source: Source) -> None:
        self.source = source

    @functools.cached_property
    def listing(self) -> dict[str, Info]:
        return self.source.listing or self._list()

    def _list(self) -> dict[str, Info]:
        source = self.source
        if source.owns_folder:
            return source.folder.walk()
        infos = {name: (source.folder / name).info() for name in sorted({*source.markers, *source.data_files})}
        return {name: info for name, info in infos.items() if info}

    @functools.cached_property
    def own(self) -> list[str]:
        """The checkpoint's own files: also the empty one of a rank without data, and the manifest's readable copy."""
        source = self.source
        names = [*source.data_files, *source.markers]
        if source.manifest and source.owns_folder:
            names += [name for name in source.manifest.files if name in self.listing]
        if source.format == DCP.name:
            for name in self.listing:
                subfolder, basename = posixpath.split(name)
                if subfolder in (source.parts or [""]) and DCP.owned_files([basename]) and not is_leftover(name):
                    names.append(name)
        return list(dict.fromkeys(names))

    @property
    def side_files(self) -> dict[str, int]:
        """The other files in its folder that go along with it, with sizes."""
        return {name: size for name, size in self._others().items() if name not in self.unrelated}

    @functools.cached_property
    def unrelated(self) -> dict[str, Note]:
        """The files that merely lie in its folder, such as `.git/config`, each with the note that a copy gives."""
        own_folders = set(map(posixpath.dirname, self.own))
        recorded = set(self.recorded_side_files)
        others = [name for name in self._others() if name not in recorded]
        links = {subfolder: self._link_out(subfolder) for subfolder in set(map(posixpath.dirname, others))}
        notes = {}
        for name in others:
            subfolder = posixpath.dirname(name)
            hidden = hidden_part(name)
            if hidden:
                notes[name] = Note("skipped", printable(hidden), "it is hidden, and no part of the checkpoint")
            elif links[subfolder] and subfolder not in own_folders and not is_dump_file(name):
                message = "it is a link to a folder that is no part of the checkpoint"
                notes[name] = Note("skipped", printable(links[subfolder]), message)
        return notes

    def unrelated_notes(self) -> list[Note]:
        """Returns one note for each hidden file, hidden folder and link that a copy leaves behind."""
        return list({note.key: note for note in self.unrelated.values()}.values())

    def _link_out(self, subfolder: str) -> str:
        """Returns the link on the way to a subfolder that leads out of the checkpoint or into a hidden folder."""
        folder = self.source.folder
        path = PurePosixPath(subfolder)
        for name in map(str, [*reversed(path.parents), path][1:]):
            place = folder / name
            if folder.store.is_link(place.path):
                target = posixpath.relpath(place.resolved().path, folder.resolved().path)
                if any(part.startswith(".") for part in target.split("/")):  # as `..` does
                    return name
        return ""

    def _others(self) -> dict[str, int]:
        """Returns whatever else lies in its folder, with sizes. The files of unfinished jobs do not count."""
        own = set(self.own)
        if INDEX in self.source.markers and any(map(is_scratch, self.listing)):
            own.update(filter(SHARD_FILE.fullmatch, self.listing))  # old shards, which a job has yet to remove
        marked_folders = {posixpath.dirname(name) for name in self.listing if DCP.markers([posixpath.basename(name)])}
        inner_checkpoints = marked_folders - {"", *self.source.parts}
        return {
            name: info.size
            for name, info in self.listing.items()
            if name not in own and not _is_unfinished(name, inner_checkpoints)
        }

    @property
    def recorded_side_files(self) -> list[str]:
        """The side files that the manifest lists. A part that is opened by itself has none: they lie above it."""
        source = self.source
        if source.manifest is None or not source.owns_folder or (source.manifest.parts and not source.parts):
            return []
        # Earlier releases have copied and listed hidden files too.
        return [name for name in source.manifest.side_files if not hidden_part(name)]

    def payload(self, name: str) -> Payload:
        """Returns any one of its files, with the checksum that the manifest has of all its bytes, if any.

        People edit a configuration and jobs add to a log, so another size ends a side file's checksum.
        """
        file = self.source.folder / name
        problem = self.resize_problem(name)
        if problem:
            raise DamagedError(f"{file} {problem}. Restore it, or move it out of the checkpoint.")
        size = self.listing[name].size
        manifest = self.source.manifest
        if manifest and name in manifest.files:
            return Payload(file, 0, size, manifest.files[name].crc32, name)
        recorded = self.source.side_payloads.get(name)
        if recorded and recorded.size == size:
            return recorded
        return Payload(file, 0, size, None, name)

    def resize_problem(self, name: str) -> str:
        """Says if saved state or an array of a dump, which nobody edits, no longer has its recorded size."""
        recorded = self.source.side_payloads.get(name)
        size = self.listing[name].size
        is_state = name.endswith(_BINARY_STATE) or (is_dump_file(name) and not name.endswith(".json"))
        if is_state and recorded and recorded.size != size:
            return f"has a size of {size:,} bytes, and was written with {recorded.size:,}"
        return ""

    def problem(self, name: str) -> str:
        """Says what is wrong with a data file, as far as its size shows. Empty if nothing is."""
        needed = self.source.data_files[name]
        info = self.listing.get(name)
        if info is None:
            return "is missing"
        if info.size < needed:
            return f"is cut short: it has {info.size:,} bytes of {needed:,}"
        return ""

    @functools.cached_property
    def is_on_a_host(self) -> bool:
        """Whether a manager has saved it in a host's own root, where a file that is not here may be on another host."""
        manifest = self.source.manifest
        return manifest is not None and manifest.line is not None and is_host_root(self.source.folder.resolved().parent)

    @property
    def elsewhere(self) -> list[str]:
        """The data files that a host's part leaves to other hosts. Any other checkpoint has none."""
        absent = [name for name in self.source.data_files if name not in self.listing]
        return absent if absent and self.is_on_a_host else []

    def part_error(self) -> IncompleteError:
        """Returns the refusal to read a host's part as if it were the step."""
        step = self.source.folder
        count = len(self.source.data_files)
        lack = f"it has {count - len(self.elsewhere)} of the {count} data files"
        if not self.elsewhere:
            lack = "it is a delta, and this host lacks files of the steps that it builds on"
        return IncompleteError(
            f"{step} is one host's part of a step: {lack}. Load it on the job's hosts, with a CheckpointManager that "
            f"has `copies`. Or run `ckpt sync {step.resolved().parent} DST` on each, which joins the parts at DST."
        )

    @functools.cached_property
    def ancestors(self) -> list["StoredFiles"]:
        """The files of the checkpoints that a delta builds on, from the newest to the oldest."""
        return [StoredFiles(parent.source) for parent in self.source.ancestors()]

    def check(self) -> None:
        """Finds the damage that shows without reading data, here and in its ancestors, before a long job starts."""
        self.check_own()
        for parent, files in zip(self.source.ancestors(), self.ancestors):
            with parent.named_in_errors():
                files.check_own()

    def check_own(self) -> None:
        """Does what `check` does, for its own files alone."""
        if self.elsewhere:
            raise self.part_error()
        for name in self.source.data_files:
            problem = self.problem(name)
            if problem:
                file = self.source.folder / name
                keys = dict.fromkeys(key for key, extent in self.source.extents() if extent.blob == file)
                raise IncompleteError(
                    f"{file} {problem}. It holds {some(keys, 3)}. "
                    "Restore it from another copy, or use an earlier checkpoint."
                )

    def check_unchanged(self, side_files: bool = True) -> None:
        """Raises if a file has been written since the checkpoint was opened.

        A CRC cannot show this: each chunk may match its own, and still come from another save than its neighbour.

        Args:
            side_files: whether those count too. Logs never do, since a running job keeps adding to them.
        """
        for files in self.ancestors:
            files._check_own_unchanged(side_files=False)
        self._check_own_unchanged(side_files)

    def _check_own_unchanged(self, side_files: bool) -> None:
        names = list(self.source.data_files)
        if side_files:
            names += [name for name in self.side_files if not _LOG_FILE.search(name)]
        before = {name: self.listing.get(name) for name in names}
        before.update(self.source.marker_infos)
        now = self._list()
        for name, info in before.items():
            if _version(info) != _version(now.get(name)):
                raise SourceChangedError(
                    f"{self.source.folder / name} changed while it was read, so the result could mix two saves. "
                    "Run it again once nothing writes there, or work on a step that is not saved again."
                )

    def digest(self) -> str:
        """Changes whenever a file of the checkpoint does."""
        names = [*self.source.markers, *sorted(self.source.data_files), *self.side_files]
        return digest_of([(name, _version(self.listing.get(name))) for name in names])


def is_host_root(root: Location) -> bool:
    """Whether a manager with `copies` has used the folder as one host's own."""
    return not root.is_remote and (root / HOST_TOKEN).info() is not None


def hidden_part(name: str) -> str:
    """Returns the path up to its first name with a leading dot. Markers and files of weights are not hidden."""
    parts = name.split("/")
    may_hide = parts[:-1] if looks_like_checkpoint(parts[-1:]) else parts
    for count, part in enumerate(may_hide, start=1):
        if part.startswith("."):
            return "/".join(parts[:count])
    return ""


def _is_unfinished(name: str, inner_checkpoints: set[str]) -> bool:
    """A side folder may hold a checkpoint of ours, whose data files are named as leftovers are."""
    subfolder, basename = posixpath.split(name)
    if subfolder in inner_checkpoints and DCP.data_files([basename]) and not is_scratch(name):
        return False
    return is_leftover(name)


def _version(info: Info | None) -> tuple[int, str] | None:
    return (info.size, info.stamp) if info else None
