"""A job's record of its finished units, kept beside its output until the commit."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from contextlib import suppress

import msgspec

from ckpt.core.background import overlapped
from ckpt.core.errors import CheckpointError
from ckpt.core.text import GiB
from ckpt.engine.receipts import Receipt
from ckpt.formats.output import Footprint
from ckpt.storage.location import Location
from ckpt.storage.store import Info


class Identity(msgspec.Struct, frozen=True):
    """Digests of all that decides what a unit writes."""

    source: str
    options: str

    @property
    def job(self) -> str:
        return f"{self.source}-{self.options}"


class Journal:
    def __init__(self, footprint: Footprint, save_id: str, cut: str = "") -> None:
        """`cut` is a digest of the units, so that a job that is cut another way takes no old receipt for its own."""
        self._folder = footprint.folder
        self._prefix = f"{footprint.scratch}{save_id}-"
        self.job_record = f"{self._prefix}job"  # the name of the file that `start` writes
        self._unit_prefix = f"{self._prefix}unit-{cut}-"

    def start(self, identity: Identity) -> None:
        (self._folder / self.job_record).write_bytes(msgspec.json.encode(identity))

    def record(self, unit: int, receipt: Receipt) -> None:
        (self._folder / f"{self._unit_prefix}{unit}").write_bytes(msgspec.msgpack.encode(receipt))

    def receipts(self, files: Mapping[str, Info]) -> dict[int, Receipt]:
        """Returns the receipts of the units whose files are still among `files`. The other units will run again."""
        names = [name for name in files if name.startswith(f"{self._prefix}unit-")]
        receipts = overlapped(lambda name: self._read_or_remove(name, files), names, self._folder.requests)
        return {int(name.removeprefix(self._unit_prefix)): receipt for name, receipt in zip(names, receipts) if receipt}

    def _read_or_remove(self, name: str, files: Mapping[str, Info]) -> Receipt | None:
        with suppress(msgspec.DecodeError):
            receipt = msgspec.msgpack.decode((self._folder / name).read_bytes(GiB), type=Receipt)
            is_there = all(file in files and files[file].size >= record.size for file, record in receipt.files.items())
            if is_there and name.startswith(self._unit_prefix):
                return receipt
        (self._folder / name).remove()
        return None


def job_records(scratch: str, listing: Collection[str]) -> dict[str, str]:
    """Returns the file that each job has written at its start, by save id."""
    pattern = re.compile(rf"{re.escape(scratch)}(\d+)-job")
    matches = (pattern.fullmatch(name) for name in listing)
    return {match[1]: match[0] for match in matches if match}


def unfinished_jobs(footprint: Footprint, listing: Collection[str]) -> dict[str, Identity]:
    """Returns the jobs that have started here and not committed, by save id."""
    jobs = {}
    for save_id, name in job_records(footprint.scratch, listing).items():
        with suppress(msgspec.DecodeError):
            jobs[save_id] = msgspec.json.decode((footprint.folder / name).read_bytes(GiB), type=Identity)
    return jobs


def cannot_resume(location: Location, identity: Identity, started: Collection[Identity]) -> CheckpointError:
    is_same_source = any(other.source == identity.source for other in started)
    what = "the options have" if is_same_source else "the source has"
    return CheckpointError(
        f"Cannot resume in {location}: {what} changed since that job started. "
        "Run the same command as before, or leave out --resume to start again."
    )
