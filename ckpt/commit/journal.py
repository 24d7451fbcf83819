"""A job's record of its finished units, kept beside its output until the commit."""

from __future__ import annotations

import re
from contextlib import suppress

import msgspec

from ckpt.commit.destination import Destination
from ckpt.core.background import overlapped
from ckpt.core.errors import CheckpointError
from ckpt.core.text import GiB
from ckpt.engine.receipts import Receipt
from ckpt.storage.location import Location


class Identity(msgspec.Struct, frozen=True):
    """Digests of all that decides what a unit writes."""

    source: str
    options: str

    @property
    def job(self) -> str:
        return f"{self.source}-{self.options}"


class Journal:
    def __init__(self, destination: Destination, save_id: str, cut: str = "") -> None:
        """`cut` is a digest of the units, so that a job that is cut another way takes no old receipt for its own."""
        self._destination, self._unit = destination, f"unit-{cut}-"
        self._prefix = f"{destination.scratch}{save_id}-"

    @staticmethod
    def unfinished(destination: Destination) -> dict[str, Identity]:
        """The jobs that have started here, by save id."""
        pattern = re.compile(rf"{re.escape(destination.scratch)}(\d+)-job")
        found = {}
        for match in filter(None, map(pattern.fullmatch, destination.folder.children())):
            with suppress(msgspec.DecodeError):
                found[match[1]] = msgspec.json.decode((destination.folder / match[0]).read_bytes(GiB), type=Identity)
        return found

    def _file(self, name: str) -> Location:
        return self._destination.folder / f"{self._prefix}{name}"

    def start(self, identity: Identity) -> None:
        self._file("job").write_bytes(msgspec.json.encode(identity))

    def record(self, unit: int, receipt: Receipt) -> None:
        self._file(f"{self._unit}{unit}").write_bytes(msgspec.msgpack.encode(receipt))

    def receipts(self) -> dict[int, Receipt]:
        """Of the units whose files are still there. The others are removed, since their units will run again."""
        folder, listing, prefix = self._destination.folder, self._destination.listing(), self._prefix + self._unit

        def read(name: str) -> Receipt | None:
            with suppress(msgspec.DecodeError):
                receipt = msgspec.msgpack.decode((folder / name).read_bytes(GiB), type=Receipt)
                is_there = all(file in listing and listing[file].size >= f.size for file, f in receipt.files.items())
                if is_there and name.startswith(prefix):
                    return receipt
            (folder / name).remove()
            return None

        names = [name for name in listing if name.startswith(f"{self._prefix}unit-")]
        found = zip(names, overlapped(read, names, folder.requests))
        return {int(name.removeprefix(prefix)): receipt for name, receipt in found if receipt}


def mismatch(destination: Destination, identity: Identity, started: list[Identity]) -> CheckpointError:
    what = "the options have" if any(other.source == identity.source for other in started) else "the source has"
    return CheckpointError(
        f"Cannot resume in {destination.location}: {what} changed since that job started. "
        "Run the same command as before, or leave out --resume to start again."
    )
