"""Which folders of a host's root belong to a run, and how far each of their files is spread."""

import posixpath
import re
from typing import NamedTuple

from ckpt.formats.dcp.format import DCP
from ckpt.formats.dcp.metadata import METADATA
from ckpt.formats.manifest import READABLE_COPY
from ckpt.formats.names import HOLDS, METRICS, is_scratch, split_run
from ckpt.runs.lines.history import HISTORY
from ckpt.runs.steps.patterns import StepPattern

_SET_ASIDE = re.compile(r"(.+)\.(?:abandoned|broken)-[0-9A-Za-z]+")


def top_of(path: str) -> str:
    """Returns the folder of the root in which a relative path lies."""
    return path.partition("/")[0]


def step_name(folder: str) -> str:
    """Returns the name that a step was saved under, also if it has been set aside since."""
    match = _SET_ASIDE.fullmatch(folder)
    return match[1] if match else folder


def is_of_run(path: str, pattern: StepPattern) -> bool:
    """Whether a relative path lies in a step or among the run's records. Hosts serve and change nothing else."""
    name, _ = split_run(top_of(path))
    return name in (HISTORY, HOLDS, METRICS) or pattern.position(step_name(name)) is not None


def is_data_file(path: str) -> bool:
    return bool(DCP.data_files([posixpath.basename(path)]))


def belongs_everywhere(path: str) -> bool:
    """Whether every host gets the file: a step's metadata, or a record of ours. Any other has `copies` holders."""
    return posixpath.basename(path) in (METADATA, READABLE_COPY) or is_scratch(path)


class Detours(NamedTuple):
    """The names that another job's steps have taken on some hosts. This run's step is `NAME.run-ID` there.

    Attributes:
        taken: pairs of a host and a name.
    """

    run: str = ""
    taken: frozenset[tuple[int, str]] = frozenset()

    def path_on(self, host: int, path: str) -> str:
        """Returns where a path of the run lies in a host's root."""
        name, slash, rest = path.partition("/")
        return f"{name}.run-{self.run}{slash}{rest}" if (host, name) in self.taken else path
