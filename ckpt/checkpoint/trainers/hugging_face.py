"""A step of Hugging Face's `Trainer`: a model among the files of its optimizer, its scheduler and its generators.

Several of those files are checkpoints by themselves, so only their names tell which is the model.
"""

from collections.abc import Collection

TRAINER_STATE = "trainer_state.json"  # the Trainer writes it after the model and the optimizer
_ARGUMENTS = "training_args.bin"
_SHARDED_MODEL = "pytorch_model_fsdp_0"
_MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "pytorch_model.bin",
    "adapter_model.bin",
    "pytorch_model_fsdp.bin",
)


def is_step(names: Collection[str]) -> bool:
    """Whether a folder with these names in it is a step that the Trainer has finished."""
    return TRAINER_STATE in names


def is_begun(names: Collection[str]) -> bool:
    """Whether the Trainer has written a model to a folder with these names in it, and not yet all that follows."""
    tops = {name.partition("/")[0] for name in names}
    return not is_step(names) and not tops.isdisjoint({_ARGUMENTS, _SHARDED_MODEL})


def model_file(names: Collection[str]) -> str | None:
    """Returns the file that has the model of a finished step, if one has."""
    return next((name for name in _MODEL_FILES if name in names), None) if is_step(names) else None
