"""Local and mounted file systems, through positional reads and writes."""

from __future__ import annotations

import builtins
import errno
import os
import resource
import secrets
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckpt.core.arrays import Array
from ckpt.core.errors import CannotCopyError, ExistsError, MissingFileError, StorageError
from ckpt.core.reading.blobs import Handle
from ckpt.storage import linux
from ckpt.storage.privacy import Privacy
from ckpt.storage.store import TEMPORARY, Info, Staged, Store, Upload, unless_done

_USE_THE_URL = "If a bucket is mounted there, as by Mountpoint for S3, give its URL instead: s3://BUCKET/PATH."
_MOUNTPOINT_S3 = "mountpoint-s3"
_NOT_IMPLEMENTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)

_ADVICE = {
    **dict.fromkeys(_NOT_IMPLEMENTED, _USE_THE_URL),
    errno.ENOSPC: "Free some space or choose another destination.",
    errno.EDQUOT: "Free some quota or choose another destination.",
    errno.EACCES: "Check its permissions.",
    errno.ENOENT: "Check the path.",
}

_ERROR_TYPES: dict[int, type[StorageError]] = {errno.ENOENT: MissingFileError, errno.EEXIST: ExistsError}

# Nothing is at such a path. ELOOP comes from a link that leads to itself.
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

# The system, the file system or the permissions do not allow a hard link or an exchange. Another way may work.
_NOT_ALLOWED = (
    errno.EACCES,
    errno.EBUSY,
    errno.EINVAL,
    errno.EMLINK,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.EPERM,
    errno.EROFS,
    errno.EXDEV,
)


def _max_open_files() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 512 if limit == resource.RLIM_INFINITY else min(512, limit // 2)


# A job may touch thousands of files at once. Those that get no permit are reopened for each access.
_permits = threading.Semaphore(_max_open_files())


def _failure(verb: str, path: str, error: OSError) -> StorageError:
    code = error.errno or 0
    error_type = _ERROR_TYPES.get(code, StorageError)
    advice = _ADVICE.get(code, "")
    return error_type(f"Cannot {verb} {path}: {error.strerror or error}. {advice}".rstrip())


def _stamp(status: os.stat_result) -> str:
    """The inode shows a replaced file whose time is the same. `st_ctime` is left out, since a hard link changes it."""
    if linux.has_stable_inodes(status.st_dev):
        return f"{status.st_mtime_ns}-{status.st_ino}"
    return str(status.st_mtime_ns)


@contextmanager
def _trying(verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _failure(verb, path, error) from error


def _hard_link(source: str, target: str) -> bool:
    """Gives a file a second name. Returns False where that is not allowed."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError as error:
        if error.errno in _NOT_ALLOWED:
            return False
        raise
    return True


def _reflink(source: str, target: str) -> bool:
    """Makes a file of its own on the blocks of another, and as private. Returns False where that is not possible."""
    with open(source, "rb") as old, open(target, "xb") as new:
        Privacy.of(source).apply(target)
        with suppress(OSError):
            linux.reflink(old.fileno(), new.fileno())
            os.fsync(new.fileno())
            return True
    os.unlink(target)
    return False


def _nearest_folder(path: str) -> str:
    """Returns the path if it is a folder, and else the closest one above it that exists."""
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path


def _can_rename(folder: str) -> bool:
    """Tries it with an empty file. Any other trouble is left to the first real write, which reports it better."""
    names = [os.path.join(folder, TEMPORARY + secrets.token_hex(8)) for _ in range(2)]
    try:
        os.close(os.open(names[0], os.O_WRONLY | os.O_CREAT, 0o666))
        os.replace(*names)
    except OSError as error:
        return error.errno not in _NOT_IMPLEMENTED
    finally:
        for name in names:
            with suppress(OSError):
                os.unlink(name)
    return True


class _File:
    """A file that is opened on first use, and kept open if there is a permit for it."""

    def __init__(self, path: str, flags: int) -> None:
        self.path = path
        self._flags = flags
        self._kept: int | None = None

    def _acquire(self) -> int:
        if self._kept is not None:
            return self._kept
        descriptor = os.open(self.path, self._flags, 0o666)
        self._flags &= ~os.O_CREAT  # if someone removes the file, fail instead of starting another
        if _permits.acquire(blocking=False):
            self._kept = descriptor
        return descriptor

    def _release(self, descriptor: int) -> None:
        if self._kept is None:
            os.close(descriptor)

    def close(self) -> None:
        if self._kept is not None:
            descriptor = self._kept
            self._kept = None
            _permits.release()
            os.close(descriptor)


class _Handle(_File, Handle):
    def read_into(self, offset: int, out: Array) -> int:
        done = 0
        try:
            descriptor = self._acquire()
            try:
                while done < len(out):
                    count = os.preadv(descriptor, [out.data[done:]], offset + done)
                    if not count:
                        break
                    done += count
            finally:
                self._release(descriptor)
        except OSError as error:
            raise _failure("read", self.path, error) from error
        return done


class InPlace(_File, Upload):
    """Writes parts of a file that other workers write too. Errors call the file `shown`, if that is given."""

    def __init__(self, path: str, shown: str | None = None) -> None:
        super().__init__(path, os.O_WRONLY | os.O_CREAT)
        self._shown = shown or path

    def write(self, offset: int, data: bytes | memoryview) -> None:
        done = 0
        try:
            descriptor = self._acquire()
            try:
                while done < len(data):
                    done += os.pwrite(descriptor, data[done:], offset + done)
            finally:
                self._release(descriptor)
        except OSError as error:
            raise _failure("write", self._shown, error) from error

    def publish(self) -> None:
        with _trying("write", self._shown):
            descriptor = self._acquire()
            try:
                os.fsync(descriptor)
            finally:
                self._release(descriptor)
                self.close()

    def abort(self) -> None:
        with suppress(OSError):
            self.close()


class LocalStore(Store):
    """The files of this machine, and whatever it has mounted."""

    is_local = True

    def url(self, path: str) -> str:
        return path

    def resolve(self, path: str) -> str:
        return os.path.realpath(path)

    def info(self, path: str) -> Info | None:
        try:
            status = os.stat(path)
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise _failure("look at", path, error) from error
        if stat.S_ISDIR(status.st_mode):
            return Info(True)
        return Info(False, status.st_size, _stamp(status), status.st_mtime)

    def list(self, path: str) -> dict[str, Info]:
        children = {}
        for name in self._names(path):
            info = self.info(os.path.join(path, name))
            if info is not None:
                children[name] = info
        return children

    def dangling_links(self, path: str) -> builtins.list[str]:
        return [name for name in self._names(path) if self.info(os.path.join(path, name)) is None]

    def _names(self, path: str) -> builtins.list[str]:
        try:
            return sorted(os.listdir(path))
        except OSError as error:
            if error.errno in _ABSENT:
                return []
            raise _failure("list", path, error) from error

    def open(self, path: str) -> _Handle:
        return _Handle(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO in a file's place must not hang

    def create(self, path: str, size: int, exclusive: bool) -> Upload:
        self._make_parent(path)
        privacy = Privacy.of(path)  # of the file that it replaces

        def start(scratch: str) -> Upload:
            if privacy.withheld:
                self.create_private(scratch, privacy)
            return InPlace(scratch, shown=path)

        return Staged(self, path, exclusive, start)

    def create_private(self, path: str, privacy: Privacy, *, is_folder: bool = False) -> None:
        """Makes an empty file or folder, unless it is there, and closes it before anything is written to it."""
        self._make_parent(path)
        with _trying("create", path):
            if is_folder:
                os.makedirs(path, exist_ok=True)
            else:
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))
        privacy.apply(path)
        self.sync_folder(os.path.dirname(path))

    def remove(self, path: str) -> None:
        with _trying("remove", path), suppress(FileNotFoundError):
            if os.path.isdir(path) and not os.path.islink(path):
                os.rmdir(path)
            else:
                os.unlink(path)

    def move(self, source: str, target: str, exclusive: bool) -> None:
        self._make_parent(target)
        with _trying("write", target):
            moved = os.lstat(source)

        def has_arrived() -> bool:
            with _trying("write", target):
                found = os.lstat(target)
            # Some mounts make their inode numbers up.
            return os.path.samestat(moved, found) and found.st_mtime_ns == moved.st_mtime_ns

        with unless_done(has_arrived), _trying("write", target):
            if not (exclusive and _hard_link(source, target)):  # unlike a rename, a link fails if the name is taken
                if exclusive and os.path.lexists(target):  # some mounts have no hard links, and no folder can have one
                    raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
                os.replace(source, target)
        if exclusive:
            self.remove(source)

    def clone(self, source: str, target: str, size: int) -> None:
        source = self.resolve(source)  # a second name for a symbolic link would still depend on the source
        self._make_parent(target)
        self.remove(target)  # a killed attempt may have left a link here, which must not be written to
        with unless_done(lambda: os.path.samefile(source, target)), _trying("link", f"{source} to {target}"):
            if not _reflink(source, target) and not _hard_link(source, target):
                raise CannotCopyError(f"{source} cannot be linked to {target}.")

    def can_clone(self, source: str, folder: str) -> bool:
        with _trying("look at", source):
            return os.stat(source).st_dev == os.stat(_nearest_folder(folder)).st_dev

    def check_destination(self, folder: str) -> None:
        existing = _nearest_folder(folder)
        if linux.mount_source(os.stat(existing).st_dev) == _MOUNTPOINT_S3 or not _can_rename(existing):
            raise StorageError(
                f"Cannot write to {folder}: a commit renames files and writes them out of order, which this file "
                f"system does not allow. Nothing has been written. {_USE_THE_URL}"
            )

    def free_bytes(self, path: str) -> int | None:
        try:
            status = os.statvfs(_nearest_folder(path))
        except OSError:
            return None
        return status.f_bavail * status.f_frsize if status.f_blocks else None  # some mounts report zeros

    def exchange(self, first: str, second: str) -> bool:
        try:
            linux.exchange(first, second)
        except OSError as error:
            if error.errno in _NOT_ALLOWED:
                return False
            raise _failure("swap", f"{first} with {second}", error) from error
        return True

    def is_link(self, path: str) -> bool:
        return os.path.islink(path)

    def sync_folder(self, path: str) -> None:
        with _trying("flush", path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # some mounts cannot flush a folder
                    raise
            finally:
                os.close(descriptor)

    def _make_parent(self, path: str) -> None:
        folder = os.path.dirname(path)
        if not os.path.isdir(folder):
            self._make_parent(folder)
            with _trying("create", folder):
                os.makedirs(folder, exist_ok=True)
            self.sync_folder(os.path.dirname(folder))


LOCAL = LocalStore()
