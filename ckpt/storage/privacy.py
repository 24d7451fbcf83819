"""Who may not read a local file, and how another file is closed to them too. A bucket has a policy instead."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class Privacy:
    """The users that some files are closed to. By default there are none, and the umask alone decides.

    Attributes:
        withheld: the permission bits of the group, of others, or of both.
        group: the id of the only group that may read, if others may not.
    """

    withheld: int = 0
    group: int | None = None

    @classmethod
    def of(cls, path: str) -> Privacy:
        """Returns that of a file or a folder, with links followed."""
        try:
            status = os.stat(path)
        except OSError:
            return cls()
        is_folder = stat.S_ISDIR(status.st_mode)
        if status.st_mode & (stat.S_IXOTH if is_folder else stat.S_IROTH):
            return cls()
        if status.st_mode & (stat.S_IXGRP if is_folder else stat.S_IRGRP):
            return cls(stat.S_IRWXO, status.st_gid)
        return cls(stat.S_IRWXG | stat.S_IRWXO)

    def __or__(self, other: Privacy) -> Privacy:
        """Returns what keeps out everybody whom one of the two does."""
        withheld = self.withheld | other.withheld
        groups = {self.group, other.group} - {None}
        if len(groups) > 1 or withheld & stat.S_IRWXG:
            return Privacy(stat.S_IRWXG | stat.S_IRWXO)
        return Privacy(withheld, groups.pop() if groups else None)

    def covers(self, other: Privacy) -> bool:
        """Whether it keeps out everybody whom the other does."""
        return self | other == self

    def apply(self, path: str) -> None:
        """Closes a file or a folder of ours to these users. It opens it to no further class."""
        if not self.withheld:
            return
        with suppress(OSError):  # some mounts have one mode for all their files
            withheld = self.withheld
            status = os.stat(path)
            if self.group is not None and self.group != status.st_gid:
                try:
                    os.chown(path, -1, self.group)
                except OSError:
                    withheld |= stat.S_IRWXG
            os.chmod(path, stat.S_IMODE(status.st_mode) & ~withheld)
