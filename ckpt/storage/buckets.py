"""Object stores, where a file appears only when its upload ends, and folders are only prefixes."""

from ckpt.storage.remote import PART_BYTES, RemoteStore, Streamed
from ckpt.storage.store import Upload


class BucketStore(RemoteStore):
    """Any object store. Azure uses this class, since its copy on the server returns before it has finished."""

    def create(self, path: str, size: int, exclusive: bool) -> Upload:
        return Streamed(self, path, size, "xb" if exclusive else "wb")

    def remove_folder(self, path: str) -> None:
        self.remove(path)

    def move(self, source: str, target: str, exclusive: bool) -> None:
        info = self.info(source)
        if info is None:
            raise self.failure("move", source, FileNotFoundError())
        if self.copies:
            self.copy(source, target, info.size, exclusive)
        else:
            with self.create(target, info.size, exclusive).published() as upload:
                for start in range(0, info.size, PART_BYTES):
                    upload.write(start, self.read_range(source, start, start + PART_BYTES))
        self.remove(source)


class GoogleStore(BucketStore):
    """Google Cloud Storage, which can copy on the server."""

    copies = True

    def copy(self, source: str, target: str, size: int, exclusive: bool) -> int | None:
        if exclusive:
            self.refuse_taken(target)
        self.attempt("write", target, lambda: self.fs.cp_file(source, target))
        return None
