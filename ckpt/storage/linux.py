"""What Linux offers for files, and Python's `os` module does not."""

import ctypes
import errno
import functools
import os

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2

# These may make up inode numbers, which then differ between machines, and once the kernel has forgotten a file.
_MADE_UP_INODES = ("fuse", "virtiofs", "9p", "cifs", "smb", "vfat", "exfat")


def exchange(first: str, second: str) -> None:
    """Swaps two names in one atomic step, or raises OSError."""
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "renameat2"):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if libc.renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


@functools.cache
def has_stable_inodes(device: int) -> bool:
    """Whether a file on this device keeps its inode number, over time and on every machine that mounts it."""
    number = f"{os.major(device)}:{os.minor(device)}"
    try:
        with open("/proc/self/mountinfo", errors="replace") as file:
            mounts = file.readlines()
    except OSError:
        return False
    for mount in mounts:
        if mount.split()[2] == number:
            file_system = mount.partition(" - ")[2]
            return not file_system.startswith(_MADE_UP_INODES)
    return True  # the subvolumes of btrfs and the layers of an overlay are not listed
