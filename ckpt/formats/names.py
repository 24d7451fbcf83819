"""The names that our own jobs give to files, whatever the format."""

import posixpath
import re
import secrets

SCRATCH = ".ckpt-"  # a dotfile, so that no glob such as step-* takes it for a checkpoint
CLAIM = f"{SCRATCH}claim"  # lies in a folder while a job commits there
REMOVING = f"{SCRATCH}removing"  # lies in a step while it is pruned
FAILED = f"{SCRATCH}failed"  # lies in a step whose data has failed a check
HOLDS = f"{SCRATCH}holds"  # a folder beside the steps of a run, with a file for each reader that needs one
METRICS = f"{SCRATCH}metrics"  # likewise, with a file for each time that a step was given metrics after its save
OVERWRITING = f"{SCRATCH}overwriting"  # says that the unfinished files here are no part of the checkpoint beside them
MOVING = f"{SCRATCH}moving"  # lies in the new folder of a step that a bucket has not finished moving there
JOINING = f"{SCRATCH}joining-"  # with a save id: a step's metadata, until the hosts have sent all its files

_ABANDONED = re.compile(r"(.+)\.abandoned-[0-9A-Za-z]+")
_BESIDE_STRANGER = re.compile(r"(.+)\.run-([0-9]+)")
_SCRATCH_BESIDE = re.compile(rf"{re.escape(SCRATCH)}[0-9a-f]{{8}}-")
_OWN_DATA_FILE = re.compile(r"__\d+_[1-9]\d{17,}\.distcp|model-\d+-of-\d+-[1-9]\d{14}\.safetensors")


def new_save_id() -> str:
    """Returns fifteen random digits. They must be digits, because they become part of a number in DCP's file names."""
    return str(10**14 + secrets.randbelow(9 * 10**14))


def abandoned_name(name: str, save_id: str) -> str:
    """Returns the name that an abandoned step gets when another save needs its own. Its deltas find it by the id."""
    return f"{name}.abandoned-{save_id}"


def name_before_abandoning(name: str) -> str | None:
    """Returns the name that such a step had, or None if this is no such name."""
    match = _ABANDONED.fullmatch(name)
    return match[1] if match else None


def split_run(folder: str) -> tuple[str, str]:
    """Returns a folder's name in its run, and that run's id if another run has the plain name on this host."""
    match = _BESIDE_STRANGER.fullmatch(folder)
    return (match[1], match[2]) if match else (folder, "")


def is_scratch(path: str) -> bool:
    """Whether the file is a running or killed job's scratch, or lies in a scratch folder."""
    return any(name.startswith(SCRATCH) for name in path.split("/"))


def is_scratch_beside(name: str) -> bool:
    """Whether it is the scratch of a job that writes another name in this folder, not the folder itself."""
    return bool(_SCRATCH_BESIDE.match(name))


def has_save_id(path: str) -> bool:
    """Whether it is a data file with a save id in its name, which no other save writes."""
    return bool(_OWN_DATA_FILE.fullmatch(posixpath.basename(path)))


def is_leftover(path: str) -> bool:
    """Whether an unfinished job of ours could have written the file."""
    return is_scratch(path) or has_save_id(path)
