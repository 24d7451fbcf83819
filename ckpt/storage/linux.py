"""What Linux offers for files, and Python's `os` module does not."""

import ctypes
import errno
import fcntl
import functools
import os
import sys
from typing import NamedTuple

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_FICLONE = 0x40049409

# These may make up inode numbers, which then differ between machines, and once the kernel has forgotten a file.
_MADE_UP_INODES = ("fuse", "virtiofs", "9p", "cifs", "smb", "vfat", "exfat")


class _Mount(NamedTuple):
    file_system: str
    source: str


def exchange(first: str, second: str) -> None:
    """Swaps two names in one atomic step, or raises OSError."""
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "renameat2"):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if libc.renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def reflink(source: int, target: int) -> None:
    """Makes an open file share the blocks of another until one is written, as XFS and btrfs can, or raises OSError."""
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    fcntl.ioctl(target, _FICLONE, source)


@functools.cache
def has_stable_inodes(device: int) -> bool:
    """Whether a file on this device keeps its inode number, over time and on every machine that mounts it."""
    mounts = _mounts()
    if not mounts:
        return False
    # The subvolumes of btrfs and the layers of an overlay are not listed.
    return device not in mounts or not mounts[device].file_system.startswith(_MADE_UP_INODES)


@functools.cache
def mount_source(device: int) -> str:
    """Returns what `mount` shows first for a device, such as "/dev/sda1", or an empty text."""
    mount = _mounts().get(device)
    return mount.source if mount else ""


def _mounts() -> dict[int, _Mount]:
    try:
        with open("/proc/self/mountinfo", errors="replace") as file:
            lines = file.readlines()
    except OSError:
        return {}
    mounts = {}
    for line in lines:
        major, minor = line.split()[2].split(":")
        mounts[os.makedev(int(major), int(minor))] = _Mount(*line.partition(" - ")[2].split(" ")[:2])
    return mounts
