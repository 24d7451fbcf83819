"""The one printable form of a URL: without its user's password, and without the query that signs it."""

import re

_URL_IN_TEXT = re.compile(r"(?<!\S)\S*?://\S*?(?=[.,:;)'\"]*(?:\s|$))")  # the punctuation after it is the sentence's
# A password may hold a slash, as Amazon's secret keys do. Digits before that slash are a port, but a bucket has none.
_PASSWORD = re.compile(
    r"(?:(?<=s3://)|(?<=s3a://)|(?<=gs://)|(?<=az://)|(?<=://)(?![^/:]*:\d*[/?#]))"
    r"[^/:?#\[]*:(?!:)(?P<password>[^@]*(?:@[^/?#]*)?)@",
    re.IGNORECASE,
)
_TOKEN_AS_USER = re.compile(r"\b((?:https?|s3a?|gc?s)://)[^/?#]*@", re.IGNORECASE)
_WEB_QUERY = re.compile(r"(https?://[^?#]*)[?#].*", re.IGNORECASE | re.DOTALL)
# Elsewhere `?` may be part of a name, so only a query that names a credential is one.
_SIGNED_QUERY = re.compile(
    r"\?(?:.*&)?[\w-]*(?:sig|signature|token|secret|password|credential|delegation)=.*", re.IGNORECASE | re.DOTALL
)


def printable_url(url: str) -> str:
    """Returns a URL as it may be shown and stored."""
    url = _PASSWORD.sub("", url)
    url = _TOKEN_AS_USER.sub(r"\1", url)
    url = _WEB_QUERY.sub(r"\1", url)
    return _SIGNED_QUERY.sub("", url)


def passwords_in(url: str) -> list[str]:
    return [password for password in _PASSWORD.findall(url) if password]


def without_credentials(text: str) -> str:
    """Returns a text with each URL in its printable form. It is for words that others have written."""
    if "://" not in text:
        return text
    return _URL_IN_TEXT.sub(lambda match: printable_url(match[0]), text)
