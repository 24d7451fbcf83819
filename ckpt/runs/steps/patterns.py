"""What the steps of a run are called: the names that known trainers give them, and the patterns that users type."""

import operator
import re
import reprlib
import string
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, SupportsIndex

from ckpt.core.errors import UsageError
from ckpt.formats.names import is_scratch

_METRIC = r"-?(?:[0-9]+(?:\.[0-9]*)?(?:e[+-]?[0-9]+)?|nan|inf)"
_PADDING = re.compile(r"(?:0>?(?P<width>[1-9][0-9]?))?d?")


class Position(NamedTuple):
    """Where a name lies in its run. The epoch comes first, because some trainers count steps anew in each."""

    epoch: int
    step: int
    eval_step: int


@dataclass(frozen=True)
class StepPattern:
    """One family of names.

    Attributes:
        text: how `--pattern` asks for it.
        regex: matches a whole name. Its groups are named as the fields of `Position`, and only `step` is required.
        takes_files: whether a step may be a single file, as well as a folder.
        run_files: the files beside the steps that the trainer needs to use them.
    """

    text: str
    regex: re.Pattern[str]
    takes_files: bool = False
    run_files: tuple[str, ...] = ()

    def position(self, name: str) -> Position | None:
        """Returns None if the name is not of this family."""
        match = self.regex.fullmatch(name)
        if match is None:
            return None
        groups = match.groupdict()
        return Position(*(int(groups.get(field) or 0) for field in Position._fields))

    def name_of(self, step: int) -> str:
        """Returns the name for a new step. The pattern must come from `writable_pattern`."""
        return self.text.format(step=step_number(step))


def step_number(step: SupportsIndex) -> int:
    """Returns a step as Python's own integer. It may be given as numpy's, or as a tensor."""
    with suppress(TypeError):
        if not isinstance(step, bool) and operator.index(step) >= 0:
            return operator.index(step)
    raise UsageError(f"The step comes first, and is a whole number from 0, not {reprlib.repr(step)}.")


def _fields(text: str) -> list[tuple[str, str | None, str]]:
    """Returns each stretch of plain text, with the name and the format of the field that follows it."""
    try:
        pieces = list(string.Formatter().parse(text))
    except ValueError as error:
        raise _bad_pattern(text, "has a brace without its partner; a brace in a name is written twice") from error
    fields = []
    plain = ""
    for stretch, field, spec, conversion in pieces:
        if conversion:
            raise _bad_pattern(text, "has a field with a conversion")
        plain += stretch  # a doubled brace ends a piece too
        if field is not None:
            fields.append((plain, field, spec or ""))
            plain = ""
    return [*fields, (plain, None, "")]


def _regex_of(text: str) -> re.Pattern[str]:
    """All text stands for itself. `{step}` and `{epoch}` are whole numbers, and any other field is a metric."""
    pieces = _fields(text)
    names = [field for _, field, _ in pieces]
    if names.count("step") != 1 or names.count("epoch") > 1:
        raise _bad_pattern(text, "must have {step} once, and {epoch} at most once")
    regex = ""
    for index, (plain, field, spec) in enumerate(pieces):
        if index and field is not None and not plain.strip(string.digits):
            raise _bad_pattern(text, "has two numbers with no text between them")
        regex += re.escape(plain)
        if field in ("step", "epoch"):
            regex += f"(?P<{field}>{_digits(text, spec)})"
        elif field is not None:
            regex += _METRIC
    return re.compile(regex)


def _digits(text: str, spec: str) -> str:
    """Without a width, any number of leading zeros matches. With one, only what that format would write."""
    padding = _PADDING.fullmatch(spec)
    if padding is None:
        raise _bad_pattern(text, f"has the format {spec!r}, and only zero padding such as {{step:08d}} is known")
    width = padding["width"]
    return f"[0-9]{{{width}}}|[1-9][0-9]{{{width},}}" if width else "[0-9]+"


def _bad_pattern(text: object, problem: str) -> UsageError:
    return UsageError(f"The pattern {text!r} {problem}. Write a step's name like this: 'model.ckpt-{{step}}'.")


def _folders(text: str, run_files: tuple[str, ...] = ()) -> StepPattern:
    return StepPattern(text, _regex_of(text), run_files=run_files)


EVAL_RESULTS = "train_eval_result_v2.txt"  # TorchEasyRec's metrics, by which its exporter chooses the best step

STEP_N = _folders("step-{step}")
BARE_NUMBERS = _folders("{step}")
TORCHEASYREC = _folders("model.ckpt-{step}", run_files=("pipeline.config", "version", EVAL_RESULTS))
_TORCHTNT = StepPattern(
    "torchtnt",
    re.compile(
        r"epoch_(?P<epoch>[0-9]+)(?:_train)?_step_(?P<step>[0-9]+)"
        rf"(?:_eval_step_(?P<eval_step>[0-9]+))?(?:_predict_step_[0-9]+)?(?P<metrics>_\w+={_METRIC})?"
    ),
)
LIGHTNING = StepPattern(
    "lightning",
    re.compile(rf"epoch=(?P<epoch>[0-9]+)-step=(?P<step>[0-9]+)(?P<metrics>(?:-\w+={_METRIC})*)(?:-v[0-9]+)?\.ckpt"),
    takes_files=True,
)
OTHER_TRAINERS = (TORCHEASYREC, _folders("iter{step}"), _folders("checkpoint-{step}"), _TORCHTNT, LIGHTNING)


def metrics_in_name(name: str) -> dict[str, float]:
    """Returns the metrics that torchtnt or Lightning has put into a step's name."""
    match = _TORCHTNT.regex.fullmatch(name) or LIGHTNING.regex.fullmatch(name)
    text = (match["metrics"] or "") if match else ""
    return {metric: float(value) for metric, value in re.findall(rf"[-_](\w+)=({_METRIC})", text)}


def parse_pattern(text: str) -> StepPattern:
    """Returns the pattern that a user has given: a name with `{step}` in it, "torchtnt" or "lightning"."""
    if not isinstance(text, str):
        raise _bad_pattern(text, "is not text")
    text = text.removesuffix("/")  # as a shell completes a folder's name
    for known in (STEP_N, _TORCHTNT, LIGHTNING):
        if text == known.text:
            return known
    if "/" in text or "\0" in text:
        raise _bad_pattern(text, "is a path; the folder that holds the steps belongs in the root")
    if is_scratch(text):
        raise _bad_pattern(text, "starts as the names of scratch files do")
    run_files = TORCHEASYREC.run_files if text == TORCHEASYREC.text else ()
    return StepPattern(text, _regex_of(text), takes_files=True, run_files=run_files)


def writable_pattern(text: str) -> StepPattern:
    """Returns a pattern that gives a name to each step, from its number alone."""
    pattern = parse_pattern(text)
    if [field for _, field, _ in _fields(pattern.text) if field is not None] != ["step"]:
        raise _bad_pattern(text, "must have {step} as its only field, since the manager knows nothing else of a save")
    return pattern
