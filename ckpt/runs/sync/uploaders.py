"""Has the ranks of a running job upload a step's data files, each from its own disk. Rank 0 does all the rest."""

import logging
import os
import socket
from collections import defaultdict
from collections.abc import Collection, Mapping
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from ckpt.core import background
from ckpt.core.errors import CheckpointError, DamagedError, ExistsError, MissingFileError, some
from ckpt.core.reading.blobs import Payload
from ckpt.core.reading.context import Context
from ckpt.core.text import KiB
from ckpt.engine.pool import Advance, run_units
from ckpt.engine.ranks.channel import Channel
from ckpt.engine.ranks.hosts import HOST_TOKEN
from ckpt.engine.ranks.team import RankLostError
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import Resources
from ckpt.engine.writing import OutFile
from ckpt.formats.names import has_save_id
from ckpt.runs.sync.copy_unit import FileCopy
from ckpt.runs.sync.dealing import Offer, deal_files
from ckpt.storage.location import Location

# An upload may take hours, so rank 0 asks again and again. That tells a slow mirror from a host that has vanished.
_POLL_SECONDS = 10
_ANSWER_TIMEOUT = timedelta(minutes=10)

_log = logging.getLogger("ckpt")


class DataFile(NamedTuple):
    """A data file as the manifest has it."""

    size: int
    crc: int


class Uploaded(NamedTuple):
    """The files that have arrived, and how many of them a server has copied without a check."""

    names: list[str]
    unchecked: int


@dataclass(frozen=True)
class _WhatDoYouHave:
    """Is answered with an `Offer`. `witness` is a file that rank 0 has just put into the mirror's step, if it could."""

    step: str
    files: Mapping[str, DataFile]
    witness: str | None


@dataclass(frozen=True)
class _Upload:
    """Starts an upload."""

    step: str
    files: Mapping[str, DataFile]


@dataclass(frozen=True)
class _HowIsIt:
    """Is answered with what the upload has `Uploaded`, or with None while it runs."""


class Uploaders:
    """One rank's end. Every rank serves, and rank 0 hands out the files of one step at a time.

    Args:
        root: the run's root on this host's disk. A rank reads no other.
        mirror: the other root, as this rank reaches it.
    """

    def __init__(self, root: Location, mirror: Location, resources: Resources) -> None:
        self._root = root
        self._mirror = mirror
        self._resources = resources
        self._channel = Channel()
        self._running: futures.Future[Uploaded] | None = None

    def serve(self, channel: Channel) -> None:
        """Takes part in uploads over this channel, as long as it is open."""
        self._channel = channel
        channel.serve(_WhatDoYouHave, self._offer)
        channel.serve(_Upload, self._start)
        channel.serve(_HowIsIt, self._outcome)

    def upload(self, step: str, files: Mapping[str, DataFile], *, witness: str | None) -> Uploaded:
        """Runs on rank 0. Has the files uploaded, and tries another host where one fails.

        It raises nothing: the caller copies what is left, and so finds out what is wrong with it.
        """
        channel = self._channel
        if channel.size == 1 or not files:
            return Uploaded([], 0)
        offers = _offers(channel, _WhatDoYouHave(step, files, witness))
        left = dict(files)
        unchecked = 0
        while shares := deal_files({name: file.size for name, file in left.items()}, offers):
            requests = {rank: _Upload(step, {name: files[name] for name in names}) for rank, names in shares.items()}
            asked = {rank: background.start(_await_upload, channel, rank, one) for rank, one in requests.items()}
            futures.wait(asked.values())
            tried: dict[str, set[str]] = defaultdict(set)
            has_failed = False
            for rank, answer in asked.items():
                tried[offers[rank].host].update(shares[rank])
                try:
                    uploaded = answer.result()
                except CheckpointError as error:
                    _log.warning("Rank 0 takes over an upload of %s: %s", step, error)
                    has_failed = True
                    continue
                unchecked += uploaded.unchecked
                for name in uploaded.names:
                    del left[name]
            if has_failed:  # the mirror is down or the job is ending, so another host would fare no better
                break
            offers = {rank: Offer(host, names - tried[host]) for rank, (host, names) in offers.items()}
        return Uploaded([name for name in files if name not in left], unchecked)

    def _offer(self, request: _WhatDoYouHave) -> Offer:
        _require_own_names(request.step, request.files)
        if request.witness and (self._mirror / request.step / request.witness).info() is None:
            raise MissingFileError(f"{self._mirror} is not the folder that rank 0 sees under that name.")
        found = (self._root / request.step).children()
        names = [name for name, file in request.files.items() if name in found and found[name].size == file.size]
        return Offer(self._host(), frozenset(names))

    def _host(self) -> str:
        """Names this rank's machine and its disk. Containers may share a name, so the launcher's word counts too."""
        first_rank = self._channel.rank - int(os.environ.get("LOCAL_RANK") or self._channel.rank)
        token = b""
        with suppress(MissingFileError):  # a shared root has none
            token = (self._root / HOST_TOKEN).read_bytes(KiB)
        return f"{socket.gethostname()} {first_rank} {token!r}"

    def _start(self, request: _Upload) -> None:
        _require_own_names(request.step, request.files)
        self._running = background.start(self._run, request, self._channel)

    def _outcome(self, _: _HowIsIt) -> Uploaded | None:
        assert self._running
        is_done = futures.wait([self._running], _POLL_SECONDS).done
        return self._running.result() if is_done else None

    def _run(self, request: _Upload, channel: Channel) -> Uploaded:
        def stop_if_closed(done: int, total: int) -> None:
            if channel.is_closed:
                raise RankLostError(f"Rank {channel.rank} has left the job.")

        units = []
        for name, file in request.files.items():
            source = self._root / request.step / name
            target = OutFile(self._mirror / request.step, name, exclusive=True)
            units.append(_TriedCopy(FileCopy(source, Payload(source, 0, file.size, file.crc, name), target)))
        resources = self._resources.for_copies(max(unit.memory for unit in units))
        receipts = run_units(dict(enumerate(units)), resources, stop_if_closed).values()
        names = [name for receipt in receipts for name in receipt.files]
        return Uploaded(names, sum(receipt.stats.unchecked for receipt in receipts))


class _TriedCopy:
    """A copy whose receipt is empty if something is wrong with this one file. Another host may have a sound copy."""

    def __init__(self, unit: FileCopy) -> None:
        self.nbytes = unit.nbytes
        self.memory = unit.memory
        self._unit = unit

    def run(self, context: Context, advance: Advance) -> Receipt:
        try:
            return self._unit.run(context, advance)
        except (DamagedError, ExistsError, MissingFileError) as error:
            level = logging.WARNING if isinstance(error, DamagedError) else logging.INFO
            _log.log(level, "The upload of a file is left to another host: %s", error)
            return Receipt()


def _offers(channel: Channel, request: _WhatDoYouHave) -> dict[int, Offer]:
    """Returns those of the ranks that can help."""
    failures = []

    def ask(rank: int) -> Offer | None:
        try:
            offer: Offer = channel.ask(rank, request, timeout=_ANSWER_TIMEOUT)
        except CheckpointError as error:
            failures.append(str(error))
            return None
        return offer

    answers = background.overlapped(ask, range(channel.size))
    if failures:
        _log.warning("%d of %d ranks cannot upload their share: %s", len(failures), channel.size, failures[0])
    return {rank: offer for rank, offer in enumerate(answers) if offer}


def _await_upload(channel: Channel, rank: int, request: _Upload) -> Uploaded:
    channel.ask(rank, request, timeout=_ANSWER_TIMEOUT)
    while True:
        uploaded: Uploaded | None = channel.ask(rank, _HowIsIt(), timeout=_ANSWER_TIMEOUT)
        if uploaded is not None:
            return uploaded


def _require_own_names(step: str, names: Collection[str]) -> None:
    """A rank sends only the data files of our saves, and only from a step of its root."""
    foreign = [name for name in names if not can_be_handed_over(name)]
    if foreign or "/" in step or step in ("", ".", ".."):
        raise CheckpointError(f"{some(foreign or [step])} is no part of a step, and is not uploaded.")


def can_be_handed_over(name: str) -> bool:
    """Whether it is a data file that is the same wherever it is found under this name."""
    return "/" not in name and has_save_id(name)
