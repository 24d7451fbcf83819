"""Tells a `torch.save` zip from the other zips that lie beside checkpoints."""

from ckpt.core.errors import NotACheckpointError, some
from ckpt.formats.codecs.zip_reader import Archive

_TORCH_MEMBERS = {"data.pkl", "version", "byteorder", "data/0", ".data/serialization_id"}


def check_is_torch_save(archive: Archive) -> None:
    """Raises NotACheckpointError, saying what the zip is, unless `torch.save` wrote it."""
    description = _other_kind(archive)
    if description:
        raise NotACheckpointError(f"{archive.extent.blob} is {description}")


def _other_kind(archive: Archive) -> str | None:
    names = archive.names
    if "constants.pkl" in archive.members:
        return "a TorchScript program. Load it, and save its state_dict()."
    if "archive_format" in archive.members or "serialized_exported_program.json" in names:
        return "a torch.export program. Load it, and save its state_dict."
    if ".data/extern_modules" in archive.members:
        return "a torch.package archive. Load its model, and save the state_dict()."
    # One name could be chance. With two, a zip that lacks the others is a damaged file of torch's.
    if len(_TORCH_MEMBERS.intersection(name.partition("/")[2] for name in names)) >= 2:
        return None
    if names and all(name.endswith(".npy") for name in names):
        return "a numpy .npz archive, not a checkpoint. Load it with numpy, and save its arrays as tensors."
    if "config.json" in names and any(name.startswith("model.weights.") for name in names):
        return "a Keras model, not a PyTorch checkpoint. Load it with Keras, and save its weights as tensors."
    return f"a zip archive that torch.save did not write: it holds {some(names, 3)}. Unpack any checkpoint in it first."
