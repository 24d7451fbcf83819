"""The releases of TorchRec that live models can be on, and the check that one of them is here and imports."""

import importlib
import importlib.metadata
import importlib.util
import re

from ckpt.core.errors import CheckpointError

# Each release of TorchRec, and that of torch which it was made for. FBGEMM has TorchRec's number.
TORCH_OF = {"1.3": "2.8", "1.4": "2.9", "1.5": "2.10", "1.6": "2.11", "1.7": "2.12", "1.8": "2.13", "1.9": "2.14"}

_SUPPORTED = "TorchRec 1.3 to 1.9, each with its own torch (2.8 to 2.14) and FBGEMM"
_OFFLINE = "The `ckpt` command and the offline calls work regardless."
_FBGEMM_BUILDS = ("fbgemm-gpu", "fbgemm-gpu-cpu", "fbgemm-gpu-nightly", "fbgemm-gpu-nightly-cpu")


class NotInstalledError(CheckpointError, ModuleNotFoundError):
    """torch or TorchRec is absent. A program that treats them as optional catches this as an ImportError."""


def require_torchrec() -> None:
    """Imports TorchRec, or raises a CheckpointError that says what to install.

    A torch or an FBGEMM of another release is no error as long as TorchRec imports, since containers and builds from
    source often pair them so.
    """
    for package in ("torch", "torchrec"):
        if importlib.util.find_spec(package) is None:
            message = f"Live models need {_SUPPORTED}, and {package} is not installed. {_OFFLINE}"
            raise NotInstalledError(message, name=package)
    release = installed_release()
    try:
        importlib.import_module("torchrec")
    except Exception as error:  # FBGEMM's libraries fail in many ways: OSError, AttributeError, RuntimeError
        raise CheckpointError(_import_failure(release, error)) from error


def installed_release() -> str:
    """Returns the installed release of TorchRec, such as "1.8", or raises a CheckpointError if it is not supported.

    This goes by the package's metadata, since an unsupported release may not import at all.
    """
    version = _version("torchrec") or _version("torchrec-nightly")
    release = _release(version)
    if release is None:
        return _release_by_torch(version)
    if release not in TORCH_OF:
        raise CheckpointError(
            f"TorchRec {version} is not supported. Live models need {_SUPPORTED}: install one of those. {_OFFLINE}"
        )
    return release


def _release_by_torch(version: str | None) -> str:
    """Returns the release that a nightly or a source tree counts as: the one that goes with its torch."""
    torch_version = _version("torch") or str(importlib.import_module("torch").__version__)
    for release, torch_release in TORCH_OF.items():
        if _release(torch_version) == torch_release:
            return release
    raise CheckpointError(
        f"TorchRec {version or 'from source'} on torch {torch_version} is not supported. "
        f"Live models need {_SUPPORTED}: install one of those. {_OFFLINE}"
    )


def _import_failure(release: str, error: Exception) -> str:
    found = [f"{name} {_version(name)}" for name in ("torch", *_FBGEMM_BUILDS) if _version(name)]
    if not any(_version(name) for name in _FBGEMM_BUILDS):
        found.append("no FBGEMM")
    cause = str(error).strip().partition("\n")[0]
    return (
        f"TorchRec {release} does not import ({type(error).__name__}: {cause}). This environment has "
        f"{' and '.join(found)}. Beside TorchRec's other requirements, it needs torch=={TORCH_OF[release]}.* and one "
        f"build of FBGEMM: fbgemm-gpu=={release}.* with CUDA, or else fbgemm-gpu-cpu=={release}.*. {_OFFLINE}"
    )


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _release(version: str | None) -> str | None:
    """Returns "1.9" for "1.9.2+cu130" or "1.9.0a0", and None for a nightly's date, such as "2026.8.1"."""
    match = re.match(r"\d{1,3}\.\d+", version or "")
    return match.group() if match else None
