"""S3, through s3fs's client. Its own files upload one part at a time, and leave uploads open when they fail."""

from __future__ import annotations

import base64
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from ckpt.core import background
from ckpt.core.errors import ExistsError, MissingFileError, StorageError
from ckpt.core.text import GiB, MiB, format_size
from ckpt.storage.buckets import BucketStore
from ckpt.storage.remote import MAX_PARTS, part_bytes
from ckpt.storage.store import Info, Upload

MAX_FILE_BYTES = MAX_PARTS * 5 * GiB
_PARTS_UNDER_WAY = 2
_COPY_PART_BYTES = 256 * MiB
Reply = dict[str, Any]


def s3_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options for s3fs, with ours where the user has given none."""
    config = {"max_pool_connections": 128, "retries": {"mode": "standard", "total_max_attempts": 2}}
    return {"skip_instance_cache": True, **options, "config_kwargs": {**config, **options.get("config_kwargs", {})}}


def _code(error: BaseException) -> str:
    """Returns S3's own name for an error that s3fs has translated, or an empty text."""
    response = getattr(error.__cause__, "response", None) or {}
    return str(response.get("Error", {}).get("Code", ""))


class S3Store(BucketStore):
    """S3, or a server that speaks its protocol. A path is the bucket, a slash and the key."""

    copies = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.fs.retries = 1  # or its attempts would multiply with ours

    def call(self, verb: str, method: str, path: str, **arguments: Any) -> Reply:
        """Makes one request about a path, with retries. `method` is its name in boto."""
        bucket, _, key = path.partition("/")
        arguments["Bucket"] = bucket
        if not method.startswith("list"):
            arguments["Key"] = key
        reply: Reply = self.attempt(verb, path, lambda: self.fs.call_s3(method, **arguments))
        return reply

    def is_transient(self, error: Exception) -> bool:
        return _code(error) in ("RequestTimeout", "ConditionalRequestConflict") or super().is_transient(error)

    def failure(self, verb: str, path: str, error: Exception) -> StorageError:
        if _code(error) == "NoSuchBucket":
            bucket = path.partition("/")[0]
            return StorageError(
                f"Cannot {verb} {self.url(path)}: there is no bucket {bucket!r}. "
                "Create it, or check its name and the endpoint."
            )
        if _code(error) == "InvalidRange":
            return _PastTheEndError()
        if _code(error) == "PreconditionFailed":
            error = FileExistsError()
        return super().failure(verb, path, error)

    def info(self, path: str) -> Info | None:
        prefix = _prefix(path)
        is_bucket = not prefix
        if not is_bucket:
            with suppress(MissingFileError):
                head = self.call("look at", "head_object", path)
                marks_folder = not head["ContentLength"] and "directory" in head.get("ContentType", "")
                if not marks_folder:
                    return Info(False, head["ContentLength"], head["ETag"], int(head["LastModified"].timestamp()))
        page = self.call("look at", "list_objects_v2", path, Prefix=prefix, Delimiter="/", MaxKeys=1)
        if is_bucket or page.get("Contents") or page.get("CommonPrefixes"):
            return Info(True)
        return None

    def list(self, path: str) -> dict[str, Info]:
        prefix = _prefix(path)
        children = {}
        token: dict[str, str] = {}
        while True:
            page = self.call("list", "list_objects_v2", path, Prefix=prefix, Delimiter="/", **token)
            for entry in page.get("CommonPrefixes", ()):
                children[entry["Prefix"].removeprefix(prefix).removesuffix("/")] = Info(True)
            for entry in page.get("Contents", ()):
                modified = int(entry["LastModified"].timestamp())
                children[entry["Key"].removeprefix(prefix)] = Info(False, entry["Size"], entry["ETag"], modified)
            if not page.get("IsTruncated"):
                return {name: info for name, info in sorted(children.items()) if name}
            token = {"ContinuationToken": page["NextContinuationToken"]}

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        try:
            return super().read_range(path, start, stop)
        except _PastTheEndError:
            return b""

    def create(self, path: str, size: int, exclusive: bool) -> Upload:
        if size > MAX_FILE_BYTES:
            raise StorageError(
                f"{self.url(path)} would have {format_size(size)}, past S3's limit. Write shards or DCP."
            )
        return _Upload(self, path, size, exclusive)

    def upload_memory(self, size: int) -> int:
        return min(size, (1 + _PARTS_UNDER_WAY) * part_bytes(size))

    def copy(self, source: str, target: str, size: int, exclusive: bool) -> int | None:
        bucket, _, key = source.partition("/")
        origin = {"Bucket": bucket, "Key": key}
        if size <= _COPY_PART_BYTES:
            if exclusive:  # not every server takes a condition on a copy
                self.refuse_taken(target)
            reply = self.call("write", "copy_object", target, CopySource=origin)
            crc = reply["CopyObjectResult"].get("ChecksumCRC32")
            if not crc or "-" in crc:  # a dash marks a checksum of the parts' checksums
                return None
            return int.from_bytes(base64.b64decode(crc), "big")
        step = max(_COPY_PART_BYTES, part_bytes(size))
        with _Upload(self, target, size, exclusive).published() as upload:
            for start in range(0, size, step):
                upload.add_part(
                    "upload_part_copy",
                    CopySource=origin,
                    CopySourceRange=f"bytes={start}-{min(start + step, size) - 1}",
                )
        return None

    def remove(self, path: str) -> None:
        with suppress(MissingFileError):
            self.call("remove", "delete_object", path)

    def remove_folder(self, path: str) -> None:
        for name in (f"{path}/", path):  # some tools mark a folder with an empty object
            self.remove(name)

    def abort_uploads(self, folder: str, chosen: Callable[[str], bool]) -> None:
        bucket = folder.partition("/")[0]
        prefix = _prefix(folder)
        for upload in self.call("list", "list_multipart_uploads", folder, Prefix=prefix).get("Uploads", ()):
            if chosen(upload["Key"].removeprefix(prefix)):
                self.call("remove", "abort_multipart_upload", f"{bucket}/{upload['Key']}", UploadId=upload["UploadId"])


class _PastTheEndError(StorageError):
    """A range starts after the end of its object."""


def _prefix(path: str) -> str:
    """Returns how the keys in this folder begin."""
    key = path.partition("/")[2]
    return f"{key}/" if key else ""


class _Upload(Upload):
    """One request for a file that fits a part, and otherwise a multipart upload whose parts overlap in time."""

    def __init__(self, store: S3Store, path: str, size: int, exclusive: bool) -> None:
        self._store = store
        self._path = path
        self._size = size
        self._condition = {"IfNoneMatch": "*"} if exclusive else {}
        self._part_bytes = part_bytes(size)
        self._buffer = bytearray()
        self._filled = 0
        self._id = ""
        self._parts: list[Future[Reply]] = []
        self._under_way: deque[Future[Reply]] = deque()

    def write(self, offset: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            if not self._buffer:
                unsent = self._size - len(self._parts) * self._part_bytes
                self._buffer = bytearray(min(self._part_bytes, unsent))
            count = min(len(rest), len(self._buffer) - self._filled)
            assert count, "more is written than was announced"
            memoryview(self._buffer)[self._filled : self._filled + count] = rest[:count]
            rest = rest[count:]
            self._filled += count
            if self._filled == len(self._buffer) and self._size > self._part_bytes:
                self.add_part("upload_part", Body=self._buffer)
                self._buffer = bytearray()
                self._filled = 0

    def add_part(self, method: str, **arguments: Any) -> None:
        """Starts to send the next part, once fewer than _PARTS_UNDER_WAY are under way."""
        if not self._id:
            self._id = self._store.call("write", "create_multipart_upload", self._path)["UploadId"]
        if len(self._under_way) >= _PARTS_UNDER_WAY:
            self._under_way.popleft().result()
        number = len(self._parts) + 1

        def send() -> Reply:
            reply = self._store.call("write", method, self._path, UploadId=self._id, PartNumber=number, **arguments)
            return {"PartNumber": number, "ETag": reply.get("CopyPartResult", reply)["ETag"]}

        part = background.start(send)
        self._parts.append(part)
        self._under_way.append(part)

    def publish(self) -> None:
        if not self._id:
            self._store.call("write", "put_object", self._path, Body=self._buffer, **self._condition)
            self._buffer = bytearray()
            return
        parts = {"Parts": [part.result() for part in self._parts]}
        self._store.call(
            "write",
            "complete_multipart_upload",
            self._path,
            UploadId=self._id,
            MultipartUpload=parts,
            **self._condition,
        )
        self._id = ""

    def abort(self) -> None:
        wait(self._parts)
        if self._id:
            with suppress(MissingFileError, ExistsError):
                self._store.call("remove", "abort_multipart_upload", self._path, UploadId=self._id)
