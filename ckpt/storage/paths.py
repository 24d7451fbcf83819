"""Turns what a user types for a local file into an absolute path."""

import os
import re
from urllib.parse import unquote_to_bytes

from ckpt.core.credentials import printable_url
from ckpt.core.errors import UsageError

_LOCAL_URL = re.compile(r"(file|local):(/.*)", re.IGNORECASE | re.DOTALL)
_ANY_URL = re.compile(r"[^/]+://")
_URL_AS_PATH = re.compile(r"(s3a?|gc?s|az|abfss?|https?|s?ftp|hdfs):/(?!/)", re.IGNORECASE)


def local_path(text: str) -> str | None:
    """Returns the absolute path that `text` names, or None if it is the URL of another store."""
    if "\0" in text:
        raise UsageError(f"The path {text!r} holds a NUL character. No file can have such a name.")
    url = _LOCAL_URL.fullmatch(text)
    if url:
        path = _path_of_url(text, scheme=url[1].lower(), rest=url[2])
        return _absolute(path, is_escaped=True)
    if _URL_AS_PATH.match(text):  # it would make a local folder `s3:`, and the bucket would stay empty
        raise UsageError(
            f"The URL {printable_url(text.replace(':/', '://', 1))} has come with one slash after its colon, as "
            "pathlib.Path leaves it. Give it as a string with two, or put ./ before a local folder of that name."
        )
    if _ANY_URL.match(text):
        return None
    return _absolute(text, is_escaped=False)


def _path_of_url(url: str, scheme: str, rest: str) -> str:
    if not rest.startswith("//"):
        return rest
    rest = rest.removeprefix("//")
    host, slash, path = rest.partition("/")
    if slash and host.lower() in ("", "localhost"):
        return f"/{path}"
    # fsspec's `local://` has no host, so that what follows is a relative path.
    if scheme == "local" or host in ("", ".", "..") or host.startswith("~"):
        return rest
    if slash and host.lower() == os.uname().nodename.lower():
        return f"/{path}"
    url = printable_url(url)
    rest = url.partition("://")[2]
    host = rest.partition("/")[0]
    raise UsageError(
        f"{url} names the host {host!r}, but only files of this machine can be reached. "
        f"Write file:///PATH with three slashes for an absolute path, or ./{rest} for a relative one."
    )


def _absolute(path: str, is_escaped: bool) -> str:
    """Like `os.path.abspath`, but `..` leads where the system would lead. No other link is followed."""
    if not path:
        raise UsageError("The path is empty. Name a file or a folder.")
    path = os.path.expanduser(path)
    current = "/" if os.path.isabs(path) else _working_folder()
    for name in path.split("/"):
        if is_escaped:
            name = _unescaped(current, name)
        if name == "..":
            if os.path.islink(current):
                current = os.path.realpath(current)
            current = os.path.dirname(current)
        elif name not in ("", "."):
            current = os.path.join(current, name)
    return current


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise UsageError("The current folder has been removed. Change to another, or give an absolute path.") from None


def _unescaped(folder: str, name: str) -> str:
    """Decodes percent-escapes, unless a file has this very name: many URLs are just "file://" and a path."""
    decoded = os.fsdecode(unquote_to_bytes(os.fsencode(name)))
    if decoded == name or "/" in decoded or "\0" in decoded or os.path.lexists(os.path.join(folder, name)):
        return name
    return decoded
