"""From a URL and its options to a store."""

import functools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import fsspec

from ckpt.core.credentials import passwords_in, printable_url
from ckpt.core.errors import StorageError, UnsupportedError, UsageError
from ckpt.storage.remote.azure import AzureStore, split_account
from ckpt.storage.remote.base import RemoteStore, hidden
from ckpt.storage.remote.google import GoogleStore
from ckpt.storage.remote.s3 import S3Store
from ckpt.storage.remote.web import WebStore


class _Kind(NamedTuple):
    """A kind of store.

    Attributes:
        store_type: the class that speaks to it.
        scheme: how its URLs are shown.
        extra: the extra of this package that installs it. Only the three large object stores have one.
    """

    store_type: type[RemoteStore]
    scheme: str
    extra: str = ""


_S3 = _Kind(S3Store, "s3", "s3")
_GOOGLE = _Kind(GoogleStore, "gs", "gcs")
_AZURE = _Kind(AzureStore, "az", "azure")
_KINDS = {"s3": _S3, "s3a": _S3, "gs": _GOOGLE, "gcs": _GOOGLE, "az": _AZURE, "abfs": _AZURE, "abfss": _AZURE}

_PUBLIC_OPTIONS = re.compile("endpoint|region|profile|project|account_name|host")
_IN_CONNECTION_STRING = re.compile(r"(?:AccountKey=|sig=)([^;&]+)")
_CREDENTIALS_AS_OPTIONS = (
    "Give them in the store's usual environment variables, or with --storage-option (storage_options=), "
    "such as key= and secret= for S3, or sas_token= for Azure."
)

# There is one store for one place, so that its locations are equal and a copy can stay on the server.
_stores: dict[str, RemoteStore] = {}


def _disown_clients() -> None:
    for store in _stores.values():
        store.disown_clients()


os.register_at_fork(after_in_child=_disown_clients)


def open_url(url: str, options: Mapping[str, Any]) -> tuple[RemoteStore, str]:
    """Returns the store that a URL names, and the path in it."""
    protocol, _, rest = url.partition("://")
    protocol = protocol.lower()
    shown = printable_url(url)
    if "::" in protocol:
        raise UsageError(f"{shown} is a chain of URLs, and these are not supported. Give the last URL alone.")
    kind = _KINDS.get(protocol) or _Kind(WebStore if protocol in ("http", "https") else RemoteStore, protocol)
    has_credentials = shown != url
    if has_credentials and kind.extra:
        raise _takes_no_credentials(shown)
    if any(character in password for password in passwords_in(url) for character in "/?#"):
        raise UsageError(f"The password for {shown} holds /, ? or #. Write those as %2F, %3F and %23.")
    own_options = _options_for(protocol, kind, options)
    secrets = [*_secrets(own_options), *passwords_in(url)]
    url = f"{protocol}://{rest}"
    try:
        fs_type = fsspec.get_filesystem_class(kind.scheme)
        path, prefix, arguments, url_options = _parse(kind, fs_type, url)
        path_as_url = f"{protocol}://{path.lstrip('/')}"
        if has_credentials and kind.store_type is RemoteStore and printable_url(path_as_url) != path_as_url:
            raise _takes_no_credentials(shown)  # the file system would take them for a name
        own_options = {**url_options, **own_options}
        identity = ascii([prefix, arguments, fs_type, sorted(own_options.items()), _environment()])
        if identity not in _stores:
            connect = functools.partial(fs_type, **kind.store_type.client_options(own_options))
            _stores[identity] = kind.store_type(connect, prefix, secrets, **arguments)
    except (UnsupportedError, UsageError):
        raise
    except ImportError as error:
        fix = f"Install it with `pip install 'torchrec-ckpt[{kind.extra}]'`." if kind.extra else f"{error}."
        raise StorageError(f"{shown} needs a package that is not installed. {fix}") from None
    except Exception as error:
        cause = hidden(str(error), secrets).rstrip(".")
        raise UsageError(f"Cannot open {shown}: {cause}. Check the URL and --storage-option.") from None
    if kind.extra and not path:
        raise UsageError(f"{shown} names no bucket. Write it as {kind.scheme}://BUCKET/PATH.")
    return _stores[identity], path


def _takes_no_credentials(shown: str) -> UsageError:
    return UsageError(f"{shown} was given with credentials in its URL, where it takes none. {_CREDENTIALS_AS_OPTIONS}")


class _Parsed(NamedTuple):
    """The parts of a URL.

    Attributes:
        prefix: what makes a URL of a path again.
        arguments: those that only this kind of store takes.
        options: those for the file system that the URL implies.
    """

    path: str
    prefix: str
    arguments: dict[str, str]
    options: dict[str, Any]


def _parse(kind: _Kind, fs_type: Any, url: str) -> _Parsed:
    if kind.store_type is WebStore:
        shown = urlsplit(printable_url(url))
        return _Parsed(shown.path.rstrip("/"), f"{shown.scheme}://{shown.netloc}/", {"url": url}, {})
    if not kind.extra:
        path = fs_type._strip_protocol(url).rstrip("/")
        prefix = printable_url(url).rstrip("/").removesuffix(path.lstrip("/"))
        return _Parsed(path, prefix, {}, fs_type._get_kwargs_from_urls(url))
    # A key is taken as it stands. The file systems would find versions and fragments in it.
    path = url.partition("://")[2].strip("/")
    host, path = split_account(path) if kind is _AZURE else ("", path)
    if not host:
        return _Parsed(path, f"{kind.scheme}://", {}, {})
    options = {"account_name": host.partition(".")[0], "account_host": host.replace(".dfs.", ".blob.", 1)}
    return _Parsed(path, f"{kind.scheme}://", {"host": host}, options)


def _options_for(protocol: str, kind: _Kind, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options of one store. Those under a protocol's name apply to it alone, for a job between two."""
    protocols = {*_KINDS, *fsspec.available_protocols(), protocol}
    own = {key: value for key, value in options.items() if key not in protocols}
    for name in (kind.scheme, protocol):
        scoped = options.get(name, {})
        if not isinstance(scoped, Mapping):
            raise UsageError(f"The storage option {name!r} names a store. Give its options as {name}.KEY=VALUE.")
        own.update(scoped)
    return own


def _environment() -> list[tuple[str, str]]:
    """Returns the variables from which a client may take its endpoint and credentials."""
    prefixes = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_")
    return sorted(item for item in os.environ.items() if item[0].startswith(prefixes))


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    """Yields the values that no message may show."""
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and not _PUBLIC_OPTIONS.search(name):
            yield value
            yield from _IN_CONNECTION_STRING.findall(value)
