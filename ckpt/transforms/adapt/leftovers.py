"""Judges the keys that are left over on either side once a checkpoint has been paired with a model."""

from collections.abc import Sequence

from ckpt.core.errors import some, suggestion


def leftover_problems(
    missing: Sequence[str], stray: Sequence[str], unused: Sequence[str], *, is_serving: bool = False
) -> list[str]:
    """Returns the reasons to refuse a strict load, in training as in serving.

    Args:
        missing: the model's keys that the checkpoint lacks.
        stray: the saved keys under the model's names that nothing takes.
        unused: the saved keys among which a missing one may have another spelling.
        is_serving: whether the model is served. It then needs all its keys, and only `load_model` takes `strict`.
    """
    problems = []
    if missing:
        fix = "" if is_serving else " (strict=False leaves them as they are)"
        nearest = suggestion(missing[0], unused) if unused else ""
        problems.append(f"it lacks {some(missing)}{fix}.{nearest}".rstrip("."))
    if stray:
        option = "load_model with strict=False" if is_serving else "strict=False"
        problems.append(f"nothing here takes {some(stray)} ({option} skips them)")
    return problems
