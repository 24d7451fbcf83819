"""Judges the keys that are left over on either side once a checkpoint has been paired with a model."""

from collections.abc import Sequence

from ckpt.core.errors import some, suggestion


def leftover_problems(
    missing: Sequence[str], stray: Sequence[str], unused: Sequence[str], *, can_skip_missing: bool = True
) -> list[str]:
    """Returns the reasons to refuse a strict load, in training as in serving.

    Args:
        missing: the model's keys that the checkpoint lacks.
        stray: the saved keys under the model's names that nothing takes.
        unused: the saved keys among which a missing one may have another spelling.
        can_skip_missing: whether `strict=False` would accept the missing keys.
    """
    problems = []
    if missing:
        fix = " (strict=False leaves them as they are)" if can_skip_missing else ""
        nearest = suggestion(missing[0], unused) if unused else ""
        problems.append(f"it lacks {some(missing)}{fix}.{nearest}".rstrip("."))
    if stray:
        problems.append(f"nothing here takes {some(stray)} (strict=False skips them)")
    return problems
