"""The check that TorchRec is here and imports. A release that is newer than those below is judged by what it has."""

import importlib
import importlib.metadata
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ckpt.core.errors import CheckpointError
from ckpt.core.private import NotInstalledError, importing_from

# The known releases of TorchRec, and that of torch which each was made for. FBGEMM has TorchRec's number.
TORCH_OF = {"1.3": "2.8", "1.4": "2.9", "1.5": "2.10", "1.6": "2.11", "1.7": "2.12", "1.8": "2.13", "1.9": "2.14"}

_OLDEST = (1, 3)
_FEATURE = "Working with TorchRec's modules"
_OFFLINE = "The `ckpt` command and the offline calls work regardless."
_FBGEMM_BUILDS = ("fbgemm-gpu", "fbgemm-gpu-cpu", "fbgemm-gpu-nightly", "fbgemm-gpu-nightly-cpu")


@contextmanager
def importing_torchrec() -> Iterator[None]:
    """Encloses the imports of a package that needs TorchRec, and raises a CheckpointError that says what to install.

    A torch or an FBGEMM of another release is no error as long as TorchRec imports, since containers and builds from
    source often pair them so.
    """
    release = installed_release()
    if release and release < _OLDEST:  # by the metadata, since such a release may not import at all
        raise CheckpointError(
            f"TorchRec {_version('torchrec')} is not supported. Install TorchRec 1.3 or later, with its own torch "
            f"and FBGEMM. {_OFFLINE}"
        )
    try:
        with importing_from("torch", "torchrec", feature=_FEATURE):
            importlib.import_module("torch")
            importlib.import_module("torchrec")
    except NotInstalledError:
        raise
    except Exception as error:  # FBGEMM's libraries fail in many ways: OSError, AttributeError, RuntimeError
        raise CheckpointError(_import_failure(release, error)) from error
    with importing_from("torch", "torchrec", "fbgemm_gpu", feature=_FEATURE):
        yield


def installed_release() -> tuple[int, int] | None:
    """Returns (1, 9) for "1.9.2+cu130" or "1.9.0a0". None for a source tree, and for a nightly's "2026.8.1"."""
    match = re.match(r"(\d{1,3})\.(\d+)", _version("torchrec") or "")
    return (int(match[1]), int(match[2])) if match else None


def _import_failure(release: tuple[int, int] | None, error: Exception) -> str:
    found = [f"{name} {_version(name)}" for name in ("torchrec", "torch", *_FBGEMM_BUILDS) if _version(name)]
    if not any(_version(name) for name in _FBGEMM_BUILDS):
        found.append("no FBGEMM")
    number = ".".join(map(str, release or ()))
    needed = "the torch and the FBGEMM that it was made for"
    if number in TORCH_OF:
        needed = (
            f"torch=={TORCH_OF[number]}.* and one build of FBGEMM: fbgemm-gpu=={number}.* with CUDA, or else "
            f"fbgemm-gpu-cpu=={number}.*"
        )
    cause = str(error).strip().partition("\n")[0]
    return (
        f"TorchRec does not import ({type(error).__name__}: {cause}). This environment has {' and '.join(found)}. "
        f"Beside its other requirements, TorchRec needs {needed}. {_OFFLINE}"
    )


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
