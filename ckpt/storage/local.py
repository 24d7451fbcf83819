"""Local and mounted file systems, through positional reads and writes."""

from __future__ import annotations

import errno
import os
import resource
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckpt.core.arrays import Array
from ckpt.core.blobs import Handle
from ckpt.core.errors import ExistsError, MissingFileError, StorageError
from ckpt.storage.store import Info, Staged, Store, Upload

_ADVICE = {
    errno.ENOSPC: "Free some space or choose another destination.",
    errno.EDQUOT: "Free some quota or choose another destination.",
    errno.EACCES: "Check its permissions.",
    errno.ENOENT: "Check the path.",
}

# A job may touch thousands of files at once. Those that get no permit are reopened for each access.
_permits = threading.Semaphore(min(512, abs(resource.getrlimit(resource.RLIMIT_NOFILE)[0]) // 2))


def _failure(verb: str, path: str, error: OSError) -> StorageError:
    kind = {errno.ENOENT: MissingFileError, errno.EEXIST: ExistsError}.get(error.errno or 0, StorageError)
    return kind(f"Cannot {verb} {path}: {error.strerror or error}. {_ADVICE.get(error.errno or 0, '')}".rstrip())


@contextmanager
def _trying(verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _failure(verb, path, error) from error


class _File:
    def __init__(self, path: str, flags: int) -> None:
        self.path, self._flags = path, flags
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
            descriptor, self._kept = self._kept, None
            _permits.release()
            os.close(descriptor)


class _Handle(_File, Handle):
    def read_into(self, offset: int, out: Array) -> int:
        try:
            descriptor, done = self._acquire(), 0
            try:
                while done < len(out) and (count := os.preadv(descriptor, [out.data[done:]], offset + done)):
                    done += count
            finally:
                self._release(descriptor)
        except OSError as error:
            raise _failure("read", self.path, error) from error
        return done


class InPlace(_File, Upload):
    """Writes parts of a file that other workers write too."""

    def __init__(self, path: str, shown: str | None = None) -> None:
        super().__init__(path, os.O_WRONLY | os.O_CREAT)
        self._shown = shown or path

    def write(self, offset: int, data: bytes | memoryview) -> None:
        try:
            descriptor, done = self._acquire(), 0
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
    is_local = True

    def url(self, path: str) -> str:
        return path

    def canonical(self, path: str) -> str:
        return os.path.realpath(path)

    def info(self, path: str) -> Info | None:
        with _trying("look at", path):
            try:
                status = os.stat(path)
            except (FileNotFoundError, NotADirectoryError):
                return None
        if stat.S_ISDIR(status.st_mode):
            return Info(True)
        return Info(False, status.st_size, str(status.st_mtime_ns), status.st_mtime)

    def list(self, path: str) -> dict[str, Info]:
        with _trying("list", path):
            try:
                names = sorted(os.listdir(path))
            except (FileNotFoundError, NotADirectoryError):
                return {}
        return {name: info for name in names if (info := self.info(os.path.join(path, name)))}

    def open(self, path: str) -> _Handle:
        return _Handle(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO in a file's place must not hang

    def create(self, path: str, size: int, exclusive: bool) -> Upload:
        self._make_parent(path)
        return Staged(self, path, exclusive, lambda scratch: InPlace(scratch, shown=path))

    def remove(self, path: str) -> None:
        with _trying("remove", path), suppress(FileNotFoundError):
            (os.rmdir if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)

    def move(self, source: str, target: str, exclusive: bool) -> None:
        self._make_parent(target)
        with _trying("write", target):
            if not exclusive:
                os.replace(source, target)
                return
            try:
                os.link(source, target)  # unlike a rename, this fails if the name is taken
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
                    raise
                if os.path.lexists(target):  # some mounts have no hard links
                    raise FileExistsError(errno.EEXIST, "File exists") from None
                os.replace(source, target)
        self.remove(source)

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
