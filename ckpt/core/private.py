"""Checks that another library still has the private attributes that a feature of ours is built on.

A release that we have not seen is judged by what it has, and not by its number.
"""

import operator

from ckpt.core.errors import UnsupportedError


def require_attributes(owner: object, *names: str, feature: str, library: str) -> None:
    """Refuses a feature if an object, a class or a module of another library lacks one of these attributes.

    Args:
        owner: what should have them.
        names: their names, which may be dotted.
        feature: what cannot be done without them, as the start of a sentence.
        library: the name of the package that `owner` comes from.
    """
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            owner_name = getattr(owner, "__name__", type(owner).__name__)
            raise missing_attribute(f"{owner_name}.{name}", feature=feature, library=library) from None


def missing_attribute(name: str, *, feature: str, library: str) -> UnsupportedError:
    """Returns the error for a feature whose private attribute, given by its full name, is gone."""
    return UnsupportedError(
        f"{feature} needs {name}, which the installed {library} lacks. "
        f"Upgrade torchrec-ckpt, or install a release of {library} that docs/support.md lists."
    )
