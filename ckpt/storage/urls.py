"""From a URL and its options to a store."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec

from ckpt.core.errors import StorageError, UsageError
from ckpt.storage.buckets import BucketStore, GoogleStore
from ckpt.storage.remote import RemoteStore, hidden
from ckpt.storage.s3 import S3Store, s3_defaults

_STORES: dict[str, tuple[type[RemoteStore], str, str]] = {  # the class, the name to show, the extra
    **dict.fromkeys(("s3", "s3a"), (S3Store, "s3", "s3")),
    **dict.fromkeys(("gs", "gcs"), (GoogleStore, "gs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), (BucketStore, "az", "azure")),
}
_PUBLIC_OPTIONS = re.compile("endpoint|region|profile|project|account_name|host")
_PASSWORD = re.compile(r"(?<=://)[^/@:]*:([^/]*)@")
_open: dict[str, RemoteStore] = {}


def open_url(url: str, options: Mapping[str, Any]) -> tuple[RemoteStore, str]:
    """Options under a protocol's name apply to it alone, for a job between two stores."""
    protocol, shown = url.partition("://")[0].lower(), _PASSWORD.sub("", url)
    kind, name, extra = _STORES.get(protocol, (RemoteStore, protocol, ""))
    scopes = {*_STORES, *fsspec.available_protocols(), protocol}
    own = {key: value for key, value in options.items() if key not in scopes}
    own.update({k: v for scope in dict.fromkeys((name, protocol)) for k, v in options.get(scope, {}).items()})
    secrets = [*_secrets(own), *filter(None, _PASSWORD.findall(url))]
    try:
        cls = fsspec.get_filesystem_class(protocol)
        url = protocol + url[len(protocol) :]
        path, own = cls._strip_protocol(url).rstrip("/"), {**cls._get_kwargs_from_urls(url), **own}
        prefix = f"{name}://" if extra else shown.rstrip("/").removesuffix(path.lstrip("/"))
        # One store for one place, so that its locations are equal and a copy can stay on the server.
        identity = ascii([os.getpid(), prefix, cls, sorted(own.items()), _environment()])
        if identity not in _open:
            _open[identity] = kind(cls(**(s3_defaults(own) if kind is S3Store else own)), prefix, secrets)
    except ImportError as error:
        fix = f"Install it with `pip install 'torchrec-ckpt[{extra}]'`." if extra else f"{error}."
        raise StorageError(f"{shown} needs a package that is not installed. {fix}") from None
    except Exception as error:
        cause = hidden(str(error), secrets).rstrip(".")
        raise UsageError(f"Cannot open {shown}: {cause}. Check the URL and --storage-option.") from None
    if extra and not path:
        raise UsageError(f"{shown} names no bucket. Write it as {name}://BUCKET/PATH.")
    return _open[identity], path


def _environment() -> list[tuple[str, str]]:
    return sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "AZURE_", "GOOGLE_")))


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and not _PUBLIC_OPTIONS.search(name):
            yield value
