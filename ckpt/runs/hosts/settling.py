"""Settles what the hosts' reports disagree about: which run is the job's, and which save has which name."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from ckpt.core.errors import UsageError, some
from ckpt.formats.dcp.metadata import METADATA
from ckpt.formats.names import abandoned_name, split_run
from ckpt.runs.hosts.names import Detours, is_data_file, step_name
from ckpt.runs.hosts.scanning import HostFile, HostFolder, HostReport
from ckpt.runs.lines.history import HISTORY


class OwnFolders(NamedTuple):
    """The hosts' reports without other jobs' files, and with each folder under its name in the run."""

    reports: list[HostReport]
    detours: Detours


class Misplaced(NamedTuple):
    """A file that lies in another folder than its save does."""

    host: int
    folder: str
    home: str
    name: str


def elect_run(reports: Sequence[HostReport], run_in_mirror: Callable[[], str | None]) -> str | None:
    """Returns the id of the job's run: that of most hosts, or of the mirror. None means that the hosts have no run."""
    counts = Counter(run for report in reports for run in _runs_in(report))
    if not counts:
        return None
    most = max(counts.values())
    leading = sorted(run for run, count in counts.items() if count == most)
    if len(leading) == 1 and 2 * most > len(reports):
        return leading[0]
    mirrored = run_in_mirror()
    if mirrored or len(leading) == 1:
        return mirrored or leading[0]
    places = []
    for run in leading:
        host, name = next(
            (host, name)
            for host, report in enumerate(reports)
            for name, folder in report.items()
            if run in _runs_in({name: folder})
        )
        places.append(f"{name} on host {host}")
    raise UsageError(
        f"The hosts hold the steps of different runs ({some(places, 3)}), and nothing says which is this job's. "
        "Nothing was changed. Give each job a root of its own, or move the other run's steps away."
    )


def _runs_in(report: HostReport) -> set[str]:
    return {file.line.run for folder in report.values() for file in folder.values() if file.line}


def own_folders(reports: Sequence[HostReport], runs: Sequence[str]) -> OwnFolders:
    """Leaves out what belongs to none of these runs. A folder that names no run counts as the job's."""
    run = runs[0] if runs else ""
    taken = set()
    own_reports = []
    for host, report in enumerate(reports):
        own: HostReport = {}
        for folder_name, folder in sorted(report.items()):  # a detour comes after its plain name, and replaces it
            name, named_run = split_run(folder_name)
            if name == HISTORY:
                own[name] = {note: file for note, file in folder.items() if not _is_strange(file, runs)}
            elif named_run:
                if named_run == run:
                    own[name] = folder
                    taken.add((host, name))
            elif METADATA in folder and _is_strange(folder[METADATA], runs):
                taken.add((host, name))
            else:
                own[name] = folder
        own_reports.append(own)
    return OwnFolders(own_reports, Detours(run, frozenset(taken)))


def _is_strange(file: HostFile, runs: Collection[str]) -> bool:
    return file.line is not None and file.line.run not in runs


def misplaced_files(reports: Sequence[HostReport]) -> Iterator[Misplaced]:
    """Yields the moves after which each save has one name on all hosts, and each name one save.

    A host may have been away while a step was saved again, or a job may have died while it renamed one. No file is
    lost by a move, and the history decides as ever which of the saves are on the current line.
    """
    homes = _homes(reports)
    for host, report in enumerate(reports):
        for folder_name, folder in report.items():
            home_of = homes.get(step_name(folder_name), {})
            if set(home_of.values()) <= {folder_name}:
                continue
            # The metadata goes last, since after a kill it tells whose the other files are.
            for name in sorted(folder, key=lambda name: name == METADATA):
                home = home_of.get(_save_of(name, folder, home_of), folder_name)
                if home != folder_name:
                    yield Misplaced(host, folder_name, home, name)


def _save_of(name: str, folder: HostFolder, save_ids: Collection[str]) -> str:
    """Our data files have their save's id in their names. All else belongs to the metadata beside it."""
    named = [save_id for save_id in save_ids if is_data_file(name) and save_id in name]
    if named:
        return named[0]
    metadata = folder.get(METADATA)
    return metadata.save_id if metadata and not (metadata.line and is_data_file(name)) else ""


def _homes(reports: Sequence[HostReport]) -> dict[str, dict[str, str]]:
    """Returns the folder for each save, by the name of its step and its id."""
    found: dict[str, dict[str, tuple[str, HostFile]]] = {}
    for report in reports:
        for name, folder in report.items():
            metadata = folder.get(METADATA)
            if metadata and metadata.save_id:
                saves = found.setdefault(step_name(name), {})
                known, _ = saves.get(metadata.save_id, ("", metadata))
                # What one host has set aside is set aside on all. The next save gives the name back if it must.
                saves[metadata.save_id] = (max(name, known), metadata)

    homes = {}
    for step, saves in found.items():
        named = [metadata for name, metadata in saves.values() if name == step]
        losers = {metadata.save_id for metadata in sorted(named, key=_recency)[:-1]}
        homes[step] = {
            save_id: abandoned_name(step, save_id) if save_id in losers else name
            for save_id, (name, _) in saves.items()
        }
    return homes


def _recency(metadata: HostFile) -> tuple[int, int, float]:
    """The clock decides only between two saves of one job, which died while the second replaced the first."""
    line = metadata.line
    return (line.times_back, line.serial, metadata.modified) if line else (0, 0, metadata.modified)
