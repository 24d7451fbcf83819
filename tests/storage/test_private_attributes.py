"""A release of s3fs, gcsfs or adlfs is judged by the attributes that it has. No test here makes a request."""

import inspect
import re

import fsspec
import pytest

from ckpt.core.errors import UnsupportedError
from ckpt.storage.remote.azure import AzureStore
from ckpt.storage.remote.google import GoogleStore
from ckpt.storage.remote.s3 import S3Store
from ckpt.storage.remote.urls import open_url

STORES = {"s3": S3Store, "gs": GoogleStore, "az": AzureStore}
OPTIONS = {"s3": {"anon": True}, "gs": {"token": "anon"}, "az": {"account_name": "account", "account_key": "a2V5"}}


def without(fs_type, name):
    """Returns a file system's class whose objects lose an attribute once they are made."""

    class Lacking(fs_type):
        hidden = name

        def __init__(self, **options):
            super().__init__(**options)
            self.is_made = True

        def __getattribute__(self, wanted):
            if wanted == Lacking.hidden and "is_made" in object.__getattribute__(self, "__dict__"):
                raise AttributeError(wanted)
            return super().__getattribute__(wanted)

    return Lacking


@pytest.mark.parametrize(("scheme", "name"), [(scheme, name) for scheme in STORES for name in STORES[scheme].needs])
def test_a_missing_attribute_is_refused_by_name(scheme, name, monkeypatch):
    library = STORES[scheme].library
    pytest.importorskip(library)
    store, _ = open_url(f"{scheme}://bucket/step", OPTIONS[scheme])
    assert isinstance(store, STORES[scheme])

    lacking = without(type(store.fs), name)
    lacking.__qualname__ += name  # a store is remembered by the name of its file system's class
    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda protocol: lacking)
    with pytest.raises(UnsupportedError, match=rf"{scheme}:// needs \w+\.{name}, .* {library} lacks\. Upgrade"):
        open_url(f"{scheme}://bucket/step", OPTIONS[scheme])
    lacking.hidden = None  # the library closes its client at the end


@pytest.mark.parametrize("store_type", STORES.values())
def test_a_store_lists_each_private_attribute_that_it_uses(store_type):
    source = inspect.getsource(inspect.getmodule(store_type))
    used = set(re.findall(r"\bfs\)?\.(_\w+)", source))
    assert used and used <= set(store_type.needs)
