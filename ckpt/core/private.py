"""Checks that another library still has the private attributes that a feature of ours is built on.

A release that we have not seen is judged by what it has, and not by its number.
"""

import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ckpt.core.errors import CheckpointError, UnsupportedError


class NotInstalledError(CheckpointError, ModuleNotFoundError):
    """torch or TorchRec is absent. A program that treats them as optional catches this as an ImportError."""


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
            raise lacking(library, f"{feature} needs {owner_name}.{name}") from None


@contextmanager
def importing_from(*libraries: str, feature: str) -> Iterator[None]:
    """Encloses imports of ours. If one fails for lack of these libraries, or of a name in them, it says so."""
    try:
        yield
    except NotInstalledError:
        raise
    except ImportError as error:
        library = (error.name or "").partition(".")[0]
        if library not in libraries:
            raise
        if isinstance(error, ModuleNotFoundError) and not sys.modules.get(library):
            message = f"{feature} needs {library}, and {library} is not installed. Offline work needs no {library}."
            raise NotInstalledError(message, name=library) from None
        raise lacking(library, f"{feature} needs a name that cannot be imported ({error})") from error


def lacking(library: str, need: str) -> UnsupportedError:
    """Returns the error for a library that lacks something. `need` says who needs what."""
    return UnsupportedError(
        f"{need}, which the installed {library} lacks. "
        f"Upgrade torchrec-ckpt, or install a release of {library} that docs/support.md lists."
    )
