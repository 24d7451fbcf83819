"""Single files on an HTTP server, such as those behind a signed link."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from fsspec.asyn import sync

from ckpt.core.errors import DeniedError, MissingFileError, StorageError, UnsupportedError
from ckpt.core.text import MiB
from ckpt.storage.remote.base import RemoteStore
from ckpt.storage.remote.retries import silence_timeout
from ckpt.storage.store import Info, Upload

# Without ranges, each read fetches the file from its first byte. That is bearable only for a small one.
_MAX_BYTES_WITHOUT_RANGES = 8 * MiB


class WebStore(RemoteStore):
    """One server, as one URL gives access to it. Its paths have neither that URL's password nor its query.

    Args:
        url: as the user has given it.
    """

    def __init__(self, connect: Callable[[], Any], prefix: str, secrets: Collection[str], url: str) -> None:
        super().__init__(connect, prefix, secrets)
        self._given = urlsplit(url)

    @staticmethod
    def client_options(options: dict[str, Any]) -> dict[str, Any]:
        return {**options, "client_kwargs": {"timeout": silence_timeout(), **options.get("client_kwargs", {})}}

    def status_of(self, error: BaseException) -> int | None:
        status: int | None = getattr(error, "status", None)
        return status

    async def _request(self, method: str, path: str, headers: Mapping[str, str]) -> Any:
        """Returns the answer, whose body is still to be read. fsspec's own calls hide its status, and log the URL."""
        url = self.fs.encode_url(self._given._replace(path=path, fragment="").geturl())
        options = dict(self.fs.kwargs)
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity", **headers}
        session = await self.fs.set_session()
        return await session.request(method, url, **options)

    async def _headers(self, path: str) -> Any:
        async with await self._request("HEAD", path, {}) as reply:
            if reply.ok and "Content-Length" in reply.headers:
                return reply.headers
        async with await self._request("GET", path, {}) as reply:  # a signature may hold for GET alone
            reply.raise_for_status()
            return reply.headers

    def info(self, path: str) -> Info | None:
        # A signature for one file is denied every other name, whether that exists or not.
        is_unsigned = self._given.query and path != self._given.path.rstrip("/")
        absent = (MissingFileError, DeniedError) if is_unsigned else (MissingFileError,)
        with suppress(*absent):
            return self._info(path, self.attempt("look at", path, lambda: sync(self.fs.loop, self._headers, path)))
        return None

    def _info(self, path: str, headers: Mapping[str, str]) -> Info:
        if "Content-Length" not in headers or headers.get("Content-Encoding", "identity") != "identity":
            raise UnsupportedError(f"The server does not tell the size of {self.url(path)}. Download the file first.")
        # The query may choose the file, and it is no part of the path.
        version = f"{headers.get('Last-Modified')} {self._given.query}"
        stamp = headers.get("ETag") or hashlib.sha256(version.encode()).hexdigest()
        return Info(False, int(headers["Content-Length"]), stamp)

    def list(self, path: str) -> dict[str, Info]:
        """HTTP has no listings."""
        return {}

    def fetch(self, path: str, start: int, stop: int) -> bytes:
        async def get() -> bytes:
            async with await self._request("GET", path, {"Range": f"bytes={start}-{stop - 1}"}) as reply:
                reply.raise_for_status()
                is_whole_file = reply.status != 206
                if is_whole_file:
                    size = reply.content_length
                    is_usable = size is not None and size <= _MAX_BYTES_WITHOUT_RANGES
                else:
                    is_usable = reply.headers.get("Content-Range", f"bytes {start}-").startswith(f"bytes {start}-")
                if not is_usable:
                    raise UnsupportedError(
                        f"The server of {self.url(path)} ignores the Range header. Download the file first."
                    )
                body: bytes = await reply.read()
                return body[start:stop] if is_whole_file else body[: stop - start]

        return bytes(sync(self.fs.loop, get))

    def check_destination(self, folder: str) -> None:
        raise self._read_only(folder)

    def create(self, path: str, size: int, exclusive: bool) -> Upload:
        raise self._read_only(path)

    def _read_only(self, path: str) -> StorageError:
        return StorageError(f"Cannot write {self.url(path)}: HTTP is only read. Write to a disk, or to a bucket's URL.")
