"""Azure's blobs, through the client that adlfs has signed in.

adlfs itself cannot turn off that client's retries, takes a missing container for an empty one, and reads `#` and `?` in
a name as it would in a URL. A copy on the server reports no checksum and must be waited for, so only `clone` makes one.
"""

from __future__ import annotations

import re
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from fsspec.asyn import sync

from ckpt.core.errors import CannotCopyError, MissingFileError, StorageError, UsageError
from ckpt.storage.remote.buckets import TOKEN, BucketStore, Page, bucket_of, key_of
from ckpt.storage.remote.parts import PartBuffer, PartUpload, parts_memory
from ckpt.storage.store import Info, Upload, part_bytes

T = TypeVar("T")
_COPY_POLL_SECONDS = 0.5
_WITH_ACCOUNT = re.compile(r"(?P<container>[^/@]+)@(?P<host>[^/]+)(?P<key>/.*)?", re.DOTALL)


def split_account(rest: str) -> tuple[str, str]:
    """Returns the host and the path in `container@account.dfs.core.windows.net/key`. A URL need not have a host."""
    match = _WITH_ACCOUNT.fullmatch(rest)
    if match is None:
        return "", rest
    return match["host"].lower(), match["container"] + (match["key"] or "")


class AzureStore(BucketStore):
    """The containers of one storage account.

    Args:
        host: that of the account, if its URLs name it.
    """

    library = "adlfs"
    needs = ("service_client", "_timeout_kwargs", "loop")

    def __init__(self, connect: Callable[[], Any], prefix: str, secrets: Collection[str], host: str = "") -> None:
        super().__init__(connect, prefix, secrets)
        self.host = host

    @staticmethod
    def client_options(options: dict[str, Any]) -> dict[str, Any]:
        return {"skip_instance_cache": True, **options}

    @property
    def _account(self) -> str:
        return self.host.partition(".")[0] or str(self.fs.service_client.account_name)

    def url(self, path: str) -> str:
        if not self.host:
            return super().url(path)
        return f"abfs://{bucket_of(path)}@{self.host}/{key_of(path)}".removesuffix("/")

    def canonical(self, path: str) -> str:
        return f"az://{self._account}/{path}"

    def _container(self, path: str) -> Any:
        signed_in = self.fs.service_client.account_name
        if signed_in and signed_in != self._account:  # adlfs lets a connection string win over the URL
            raise UsageError(
                f"{self.url(path)} is in the account {self._account!r}, but the connection string or the options are "
                f"for {signed_in!r}. Give the credentials of that account, or name another in the URL."
            )
        return self.fs.service_client.get_container_client(bucket_of(path))

    @property
    def _options(self) -> dict[str, Any]:
        """What each request is told: not to retry, and the user's timeouts."""
        return {"retry_total": 0, **self.fs._timeout_kwargs}

    def call(self, verb: str, method: str, path: str, *args: Any, **options: Any) -> Any:
        """Makes one request about a blob, with retries. `method` is its name in Azure's BlobClient."""

        async def request() -> Any:
            blob = self._container(path).get_blob_client(key_of(path))
            if "data" in options:
                options["data"].seek(0)
            return await getattr(blob, method)(*args, **options, **self._options)

        return self.attempt(verb, path, lambda: self._run(request))

    def _run(self, request: Callable[[], Awaitable[T]]) -> T:
        result: T = sync(self.fs.loop, request)
        return result

    def status_of(self, error: BaseException) -> int | None:
        status: int | None = getattr(error, "status_code", None)
        return status

    def failure(self, verb: str, path: str, error: Exception) -> StorageError:
        code = getattr(error, "error_code", None)
        if code == "ContainerNotFound":
            return self.no_bucket(verb, path, "container")
        return super().failure(verb, path, FileExistsError() if code == "BlobAlreadyExists" else error)

    def head(self, path: str) -> tuple[Info, str | None]:
        blob = self.call("look at", "get_blob_properties", path)
        return _info(blob), (blob.metadata or {}).get(TOKEN)

    def pages(self, path: str, prefix: str, page_size: int | None = None) -> Iterator[Page]:
        marker = None

        async def request() -> tuple[Page, str | None]:
            options = {"include": ["metadata"], "results_per_page": page_size, **self._options}
            pages = self._container(path).walk_blobs(prefix or None, **options).by_page(marker)
            entries = [entry async for entry in await anext(pages)]
            return {entry.name: _info(entry) for entry in entries}, pages.continuation_token

        while True:
            page, marker = self.attempt("list", path, lambda: self._run(request))
            yield page
            if not marker:
                return

    def fetch(self, path: str, start: int, stop: int) -> bytes:
        async def request() -> bytes:
            blob = self._container(path).get_blob_client(key_of(path))
            download = await blob.download_blob(start, stop - start, decompress=False, **self._options)
            return bytes(await download.readall())

        return self._run(request)

    def start_upload(self, path: str, size: int, exclusive: bool, token: str) -> Upload:
        return _BlockUpload(self, path, size, exclusive, token)

    def can_rewrite_head(self, size: int, head_bytes: int) -> bool:
        return head_bytes <= part_bytes(size)

    def upload_memory(self, size: int) -> int:
        return parts_memory(size)

    def clone(self, source: str, target: str, size: int) -> None:
        url = self._container(source).get_blob_client(key_of(source)).url
        try:
            status = self.call("write", "start_copy_from_url", target, url)["copy_status"]
        except StorageError as error:  # a signature may allow no copy. If the cause is another, a write shows it.
            raise CannotCopyError(str(error)) from None
        while status == "pending":
            time.sleep(_COPY_POLL_SECONDS)
            status = self.call("look at", "get_blob_properties", target).copy.status
        if status != "success":
            raise CannotCopyError(f"The copy of {self.url(source)} on its server has ended as {status}.")

    def remove(self, path: str) -> None:
        with suppress(MissingFileError):
            self.call("remove", "delete_blob", path)


def _info(entry: Any) -> Info:
    if not hasattr(entry, "size"):  # a prefix
        return Info(True)
    metadata = {name.lower(): value for name, value in (entry.metadata or {}).items()}
    if "true" in (metadata.get("hdi_isfolder"), metadata.get("is_directory")):
        return Info(True)
    # A listing gives an ETag without its quotes.
    return Info(False, entry.size, entry.etag.strip('"'), entry.last_modified.timestamp())


class _BlockUpload(PartUpload):
    """Blocks that are never committed cannot be removed. Nobody sees them, and Azure drops them after a week."""

    def __init__(self, store: AzureStore, path: str, size: int, exclusive: bool, token: str) -> None:
        super().__init__(size)
        self._store = store
        self._path = path
        self._exclusive = exclusive
        self._token = token

    def send_whole(self, data: PartBuffer) -> None:
        metadata = {TOKEN: self._token}
        self._store.call(
            "write", "upload_blob", self._path, data.getvalue(), metadata=metadata, overwrite=not self._exclusive
        )

    def send_part(self, number: int, data: PartBuffer) -> str:
        block = f"{self._token}{number:05}"  # no other upload to this name can replace it
        self._store.call("write", "stage_block", self._path, block, data=data, length=data.size)
        return block

    def join(self, parts: list[str]) -> None:
        from azure.core import MatchConditions

        condition = {"match_condition": MatchConditions.IfMissing} if self._exclusive else {}
        try:
            self._store.call(
                "write", "commit_block_list", self._path, parts, metadata={TOKEN: self._token}, **condition
            )
        except StorageError:
            if self._exclusive:  # whoever has taken the name has thereby dropped our blocks
                self._store.refuse_taken(self._path)
            raise
