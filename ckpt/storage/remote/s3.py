"""S3, through s3fs's client. Its own files upload one part at a time, and leave uploads open when they fail."""

from __future__ import annotations

import base64
import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from fsspec.asyn import sync

from ckpt.core.errors import CannotCopyError, ExistsError, MissingFileError, StorageError, UploadConflictError
from ckpt.core.text import GiB, MiB, format_size
from ckpt.storage.remote.buckets import TOKEN, BucketStore, Page, bucket_of, key_of, prefix_of
from ckpt.storage.remote.parts import PartBuffer, PartUpload, parts_memory
from ckpt.storage.store import MAX_PARTS, Info, Upload, part_bytes, with_new_uploads

MAX_FILE_BYTES = MAX_PARTS * 5 * GiB
_COPY_PART_BYTES = 256 * MiB
# These come with a status that would otherwise be final.
_TRANSIENT_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest", "SlowDown", "InternalError", "OperationAborted")
_CONFLICT = "ConditionalRequestConflict"
_NO_TRAILERS = (
    "If this service rejects checksum trailers, give "
    "--storage-option config_kwargs.request_checksum_calculation=when_required."
)
Reply = dict[str, Any]

_log = logging.getLogger("ckpt")


class _NotImplementedError(StorageError):
    """The service lacks a feature of S3."""


class S3Store(BucketStore):
    """S3, or a server that speaks its protocol."""

    library = "s3fs"
    needs = ("retries", "call_s3", "_call_s3", "s3_additional_kwargs", "loop")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._takes_conditions = True

    def new_client(self) -> Any:
        fs = super().new_client()
        fs.retries = 1
        return fs

    @staticmethod
    def client_options(options: dict[str, Any]) -> dict[str, Any]:
        given = options.get("config_kwargs", {})
        config = {"max_pool_connections": 128, "retries": {"mode": "standard", "total_max_attempts": 1}, **given}
        # Without TLS, boto would add a SHA-256 to each body's CRC, on the one thread that makes all requests.
        config["s3"] = {"payload_signing_enabled": False, **given.get("s3", {})}
        return {"skip_instance_cache": True, **options, "config_kwargs": config}

    def call(self, verb: str, method: str, path: str, **arguments: Any) -> Reply:
        """Makes one request about a path, with retries. `method` is its name in boto."""
        arguments["Bucket"] = bucket_of(path)
        if not method.startswith("list"):
            arguments["Key"] = key_of(path)

        def request() -> Any:
            if "Body" in arguments:
                arguments["Body"].seek(0)
            return self.fs.call_s3(method, **arguments)

        reply: Reply = self.attempt(verb, path, request)
        return reply

    def call_exclusively(self, method: str, path: str, **arguments: Any) -> None:
        """Makes a request that writes an object, unless its name is taken."""
        if self._takes_conditions:
            with suppress(_NotImplementedError):
                self.call("write", method, path, IfNoneMatch="*", **arguments)
                return
        self.refuse_taken(path)
        self.call("write", method, path, **arguments)
        if self._takes_conditions:  # only now is it clear that the condition was what it lacked
            self._takes_conditions = False
            _log.warning(
                "%s has no conditional writes, so two jobs that commit to one place at once are not told apart.",
                self.url(bucket_of(path)),
            )

    def status_of(self, error: BaseException) -> int | None:
        status: int | None = _response(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status

    def is_transient(self, error: Exception) -> bool:
        if _code(error) == _CONFLICT:
            return _operation(error) != "CompleteMultipartUpload"
        return _code(error) in _TRANSIENT_CODES or super().is_transient(error)

    def failure(self, verb: str, path: str, error: Exception) -> StorageError:
        code = _code(error)
        if code == "NoSuchBucket":
            return self.no_bucket(verb, path)
        failure = super().failure(verb, path, error)
        if code == _CONFLICT:
            return UploadConflictError(str(failure))
        message = str(failure)
        if _operation(error) in ("PutObject", "UploadPart") and self.status_of(error) in (400, 411, 501):
            message = f"{message} {_NO_TRAILERS}"
        if code == "NotImplemented" or self.status_of(error) == 501:
            return _NotImplementedError(message)
        return type(failure)(message)

    def head(self, path: str) -> tuple[Info, str | None]:
        head = self.call("look at", "head_object", path)
        if not head["ContentLength"] and "directory" in head.get("ContentType", ""):
            return Info(True), None
        metadata = {name.lower(): value for name, value in head.get("Metadata", {}).items()}
        return _info(head, head["ContentLength"]), metadata.get(TOKEN)

    def pages(self, path: str, prefix: str, page_size: int | None = None) -> Iterator[Page]:
        arguments: dict[str, Any] = {"MaxKeys": page_size} if page_size else {}
        while True:
            reply = self.call("list", "list_objects_v2", path, Prefix=prefix, Delimiter="/", **arguments)
            folders = {entry["Prefix"]: Info(True) for entry in reply.get("CommonPrefixes", ())}
            yield {**folders, **{entry["Key"]: _info(entry, entry["Size"]) for entry in reply.get("Contents", ())}}
            if not reply.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = reply["NextContinuationToken"]

    def fetch(self, path: str, start: int, stop: int) -> bytes:
        """s3fs's own read would take `?versionId=` in a key for a version."""

        async def get() -> bytes:
            byte_range = f"bytes={start}-{stop - 1}"
            reply = await self.fs._call_s3("get_object", Bucket=bucket_of(path), Key=key_of(path), Range=byte_range)
            try:
                return bytes(await reply["Body"].read())
            finally:
                reply["Body"].close()

        return bytes(sync(self.fs.loop, get))

    def start_upload(self, path: str, size: int, exclusive: bool, token: str) -> _Upload:
        if size > MAX_FILE_BYTES:
            raise StorageError(
                f"{self.url(path)} would have {format_size(size)}, past S3's limit. Write shards or DCP."
            )
        return _Upload(self, path, size, exclusive, token)

    def can_rewrite_head(self, size: int, head_bytes: int) -> bool:
        return head_bytes <= part_bytes(size)

    def upload_memory(self, size: int) -> int:
        return parts_memory(size)

    def copy(self, source: str, target: str, size: int, exclusive: bool) -> int | None:
        origin = {"Bucket": bucket_of(source), "Key": key_of(source)}
        try:
            if size <= _COPY_PART_BYTES:
                return self._copy_whole(origin, target, exclusive)
            with_new_uploads(lambda: self._copy_in_parts(origin, target, size, exclusive))
        except _NotImplementedError as error:
            raise CannotCopyError(str(error)) from None
        return None

    def _copy_whole(self, origin: dict[str, str], target: str, exclusive: bool) -> int | None:
        if exclusive:  # not every server takes a condition on a copy
            self.refuse_taken(target)
        reply = self.call("write", "copy_object", target, CopySource=origin)
        crc = reply["CopyObjectResult"].get("ChecksumCRC32")
        if not crc or "-" in crc:  # a dash marks a checksum of the parts' checksums
            return None
        return int.from_bytes(base64.b64decode(crc), "big")

    def _copy_in_parts(self, origin: dict[str, str], target: str, size: int, exclusive: bool) -> None:
        def start(token: str) -> Upload:
            return _Copy(self, target, size, exclusive, token, origin)

        with self.recognized(target, start).published():
            pass

    def remove(self, path: str) -> None:
        with suppress(MissingFileError):
            self.call("remove", "delete_object", path)

    def abort_uploads(self, folder: str, chosen: Callable[[str], bool]) -> None:
        prefix = prefix_of(folder)
        markers: dict[str, str] = {}
        uploads = []
        while True:
            reply = self.call("list", "list_multipart_uploads", folder, Prefix=prefix, **markers)
            uploads += [upload for upload in reply.get("Uploads", ()) if chosen(upload["Key"].removeprefix(prefix))]
            if not reply.get("IsTruncated"):
                break
            markers = {name: reply[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker") if f"Next{name}" in reply}
        for upload in uploads:
            path = f"{bucket_of(folder)}/{upload['Key']}"
            with suppress(MissingFileError):
                self.call("remove", "abort_multipart_upload", path, UploadId=upload["UploadId"])


def _from_boto(error: BaseException) -> BaseException:
    """Returns boto's own error, which s3fs translates into an OSError."""
    return error.__cause__ or error


def _response(error: BaseException) -> Reply:
    response = getattr(_from_boto(error), "response", None)
    return response if isinstance(response, dict) else {}


def _code(error: BaseException) -> str:
    return str(_response(error).get("Error", {}).get("Code", ""))


def _operation(error: BaseException) -> str:
    return getattr(_from_boto(error), "operation_name", "")


def _info(entry: Reply, size: int) -> Info:
    return Info(False, size, entry["ETag"], int(entry["LastModified"].timestamp()))


class _Upload(PartUpload):
    def __init__(self, store: S3Store, path: str, size: int, exclusive: bool, token: str) -> None:
        super().__init__(size)
        self._store = store
        self._path = path
        self._exclusive = exclusive
        self._metadata = {**store.fs.s3_additional_kwargs.get("Metadata", {}), TOKEN: token}
        self._id = ""

    def _call(self, method: str, **arguments: Any) -> Reply:
        return self._store.call("write", method, self._path, **arguments)

    def _finish(self, method: str, **arguments: Any) -> None:
        if self._exclusive:
            self._store.call_exclusively(method, self._path, **arguments)
        else:
            self._call(method, **arguments)

    def send_whole(self, data: PartBuffer) -> None:
        self._finish("put_object", Body=data, Metadata=self._metadata)

    def begin(self) -> None:
        self._id = self._call("create_multipart_upload", Metadata=self._metadata)["UploadId"]

    def send_part(self, number: int, data: PartBuffer) -> str:
        return str(self._call("upload_part", UploadId=self._id, PartNumber=number, Body=data)["ETag"])

    def join(self, parts: list[str]) -> None:
        numbered = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(parts, 1)]
        self._finish("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": numbered})
        self._id = ""

    def abort(self) -> None:
        super().abort()
        if self._id:
            with suppress(MissingFileError, ExistsError):
                self._store.call("remove", "abort_multipart_upload", self._path, UploadId=self._id)


class _Copy(_Upload):
    """An upload whose parts the server takes from another object, when it is published."""

    def __init__(
        self, store: S3Store, path: str, size: int, exclusive: bool, token: str, origin: dict[str, str]
    ) -> None:
        super().__init__(store, path, size, exclusive, token)
        self._origin = origin

    def publish(self) -> None:
        step = max(_COPY_PART_BYTES, self._part_bytes)
        for start in range(0, self._size, step):
            self.add_part(functools.partial(self._copy_part, f"bytes={start}-{min(start + step, self._size) - 1}"))
        super().publish()

    def _copy_part(self, byte_range: str, number: int) -> str:
        reply = self._call(
            "upload_part_copy",
            UploadId=self._id,
            PartNumber=number,
            CopySource=self._origin,
            CopySourceRange=byte_range,
        )
        return str(reply["CopyPartResult"]["ETag"])
