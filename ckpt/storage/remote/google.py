"""Google Cloud Storage. Data moves through gcsfs's own calls, since only they know the protocol of zonal buckets."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from ckpt.core.errors import CannotCopyError, StorageError
from ckpt.storage.remote.buckets import TOKEN, BucketStore, Page, bucket_of, key_of
from ckpt.storage.remote.retries import Retries, silence_timeout
from ckpt.storage.remote.streamed import Streamed
from ckpt.storage.store import Info, Upload, part_bytes


class GoogleStore(BucketStore):
    """gcsfs's requests are retried one by one, since a file of gcsfs cannot go on once its write has failed."""

    library = "gcsfs"
    needs = ("_request", "call")

    def new_client(self) -> Any:
        fs = super().new_client()
        self._request_once = inspect.unwrap(type(fs)._request)  # without the retries of gcsfs
        fs._request = self._request
        return fs

    @staticmethod
    def client_options(options: dict[str, Any]) -> dict[str, Any]:
        timeout = options.get("session_kwargs", {}).get("timeout") or silence_timeout()  # older releases have none
        return {"requests_timeout": timeout, **options, "skip_instance_cache": True, "use_listings_cache": False}

    async def _request(self, *args: Any, **options: Any) -> Any:
        retries = Retries(self.responsiveness)
        while True:
            try:
                return await self._request_once(self.fs, *args, **options)
            except Exception as error:
                pause = self.pause_after(error, retries)
                if pause is None:
                    raise
            await asyncio.sleep(pause)

    def status_of(self, error: BaseException) -> int | None:
        """gcsfs turns some statuses into errors that do not have them."""
        if str(error).startswith("Forbidden"):
            return 403
        if type(error).__name__ == "ProxyError":
            return 502
        code = getattr(error, "code", None)
        return int(code) if str(code).isdigit() else None  # type: ignore[arg-type]

    def is_transient(self, error: Exception) -> bool:
        has_expired = self.status_of(error) == 401 and self.has_succeeded  # the next request renews its token
        return has_expired or super().is_transient(error)

    def failure(self, verb: str, path: str, error: Exception) -> StorageError:
        if verb == "list" and isinstance(error, FileNotFoundError):
            return self.no_bucket(verb, path)
        return super().failure(verb, path, error)

    def _get(self, verb: str, path: str, resource: str, *names: str, **parameters: Any) -> Any:
        return self.attempt(verb, path, lambda: self.fs.call("GET", resource, *names, json_out=True, **parameters))

    def head(self, path: str) -> tuple[Info, str | None]:
        entry = self._get("look at", path, "b/{}/o/{}", bucket_of(path), key_of(path))
        return _info(entry), (entry.get("metadata") or {}).get(TOKEN)

    def pages(self, path: str, prefix: str, page_size: int | None = None) -> Iterator[Page]:
        parameters = {"prefix": prefix or None, "delimiter": "/", "maxResults": page_size}
        while True:
            reply = self._get("list", path, "b/{}/o", bucket_of(path), **parameters)
            folders = dict.fromkeys(reply.get("prefixes", ()), Info(True))
            yield {**folders, **{entry["name"]: _info(entry) for entry in reply.get("items", ())}}
            if not reply.get("nextPageToken"):
                return
            parameters["pageToken"] = reply["nextPageToken"]

    def start_upload(self, path: str, size: int, exclusive: bool, token: str) -> Upload:
        mode = "xb" if exclusive else "wb"
        # An object in a zonal bucket would otherwise stay open for appending.
        options = {"block_size": part_bytes(size), "metadata": {TOKEN: token}, "finalize_on_close": True}
        return Streamed(self.attempt, path, size, lambda: self.fs.open(path, mode, **options))

    def copy(self, source: str, target: str, size: int, exclusive: bool) -> int | None:
        if exclusive:
            self.refuse_taken(target)
        try:
            self.attempt("write", target, lambda: self.fs.cp_file(source, target))
        except StorageError as error:
            if type(error) is StorageError:  # a zonal bucket refuses it. If the cause is another, a write shows it.
                raise CannotCopyError(str(error)) from None
            raise
        return None


def _info(entry: dict[str, Any]) -> Info:
    modified = datetime.fromisoformat(entry["updated"][:19] + "+00:00")  # Python 3.10 reads no "Z"
    return Info(False, int(entry["size"]), str(entry["generation"]), modified.timestamp())
