"""Writes docs/api.md from the signatures and the docstrings: `python -m scripts.api_reference`."""

import ast
import dataclasses
import inspect
import operator
import re
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ckpt
import ckpt.integrations.lightning
import ckpt.integrations.torchtnt
import converters

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

_SECTIONS = {
    "Offline": """converters.reshard ckpt.Topology converters.convert converters.export ckpt.open ckpt.inspect
        ckpt.verify ckpt.stats ckpt.diff ckpt.ls ckpt.follow ckpt.record ckpt.rollback ckpt.prune ckpt.sync""",
    "In a training job": """ckpt.save ckpt.async_save ckpt.load ckpt.PerRank ckpt.DataPosition ckpt.CheckpointManager
        ckpt.Checkpointer ckpt.detached ckpt.batches_in_flight ckpt.save_plan ckpt.load_plan ckpt.state_dict""",
    "Lightning and torchtnt": """ckpt.integrations.lightning.TorchRecStrategy ckpt.integrations.lightning.TorchRecModule
        ckpt.integrations.torchtnt.TorchRecSaver""",
    "Serving": "ckpt.serving.load_model ckpt.serving.update_model",
    "Modules": """ckpt.modules.get_default_sharders ckpt.modules.PooledEmbeddingArch
        ckpt.modules.VariableLengthEmbeddingArch ckpt.modules.EmbeddingBagCollectionSharder
        ckpt.modules.PooledEmbeddingArchSharder ckpt.modules.VariableLengthEmbeddingArchSharder
        ckpt.state.EmbeddingStateDictBase ckpt.state.ShardedTable ckpt.state.tables_of""",
    "Errors": "ckpt.CheckpointError ckpt.CheckpointWarning",
}
_WITH_METHODS = ("Checkpointer", "CheckpointManager", "EmbeddingStateDictBase")
_ONLY_REFERS = re.compile(r"As for `ckpt\.\w+`\.")
_NO_BREAK = "\0"
_INTRODUCTION = """\
# The Python API

These names are public: a program that uses them keeps working in later releases. Anything else
may change. The offline calls need no torch. `help()` shows these texts with the types.

A path is a `str`, an `os.PathLike` or a [URL](stores.md). For a repeatable flag, a call takes a list such as
`["user=int4"]`, or a dict such as `{"user": "int4"}`.

An argument is explained where it first appears. Many calls take these:
"""
_RESULTS = """\
Do not import or build these classes. All their fields are public; print a result to see the self-explanatory ones.\
"""
# Each docstring explains these for `help()`. The page does so once.
_COMMON = {
    "overwrite": "Whether to replace what is at the destination.",
    "dry_run": "Whether to only check and report, and change nothing.",
    "resume": "Whether to continue the same job where it was interrupted.",
    "engine": '"threads", or "torchrun" to share the work among that launcher\'s ranks.',
    "memory": 'Each process\'s budget for buffers, in bytes or as "512MiB".',
    "workers": "Each process's number of threads.",
    "progress": "Called with the bytes done and the bytes in all.",
    "allow": "Classes, or their dotted names, that pickles may use beyond the built-in list.",
    "storage_options": "A dict for fsspec, if a path is a URL.",
    "include": "The only keys to take: each a key, its leading segments, a glob or a table's name.",
    "pattern": 'The steps\' names, as "model.ckpt-{step}". None means `step-N`, or else the names of known trainers.',
    "keep_every": "Each step that is a multiple of this is kept too.",
    "keep_best": '"max:METRIC" or "min:METRIC". The step with that value is kept too.',
    "source_blocks": '`[TABLE=]WIDTHS`, for column blocks that are not recorded: "8+24", or a count of equal blocks.',
    "input_hash_size": "`[TABLE=]N`, for a managed-collision table that does not record it.",
    "drop_overflow": "Whether a managed-collision table may lose the ids that do not fit their new shard.",
    "collective": "False to work on this rank alone, although a process group exists.",
}


class _Docstring(NamedTuple):
    """Its paragraphs, and what its `Args` and `Attributes` say of each name."""

    text: str
    meanings: dict[str, str]

    @staticmethod
    def of(item: Any) -> "_Docstring":
        text, *sections = re.split(r"(?m)^(Args|Attributes|Returns|Raises):\n", inspect.cleandoc(item.__doc__))
        meanings = {}
        for title, body in zip(sections[::2], sections[1::2]):
            if title in ("Args", "Attributes"):
                for names, meaning in re.findall(r"(?m)^    (\w[\w, ]*): (.*(?:\n {8}.*)*)", body):
                    meaning = " ".join(meaning.split())
                    meanings.update(dict.fromkeys(names.split(", "), meaning[0].upper() + meaning[1:]))
        return _Docstring(text.strip(), meanings)


def _signature(name: str, item: Any) -> str:
    """Returns it with the type of the result as that is written in the source, and without those of the arguments."""
    arguments = list(_arguments(inspect.signature(item)))
    returns = ""
    if inspect.isfunction(item) and item.__annotations__["return"] not in (None, "None", Any, "Any"):
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(item))).body[0]
        returns = f" -> {ast.unparse(definition.returns)}"
    line = f"{name}({', '.join(arguments)}){returns.replace(' ', _NO_BREAK)}"
    lines = textwrap.wrap(line, 110, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(lines).replace(_NO_BREAK, " ")


def _arguments(signature: inspect.Signature) -> Iterator[str]:
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    keywords = [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    for parameter in parameters:
        if parameter in keywords[:1]:
            yield "*"
        stars = "**" if parameter.kind is parameter.VAR_KEYWORD else ""
        yield stars + parameter.name + _default(parameter)


def _default(parameter: inspect.Parameter) -> str:
    if parameter.default is parameter.empty:
        return ""
    return "=..." if inspect.isfunction(parameter.default) else f"={parameter.default!r}"


def _properties(item: Any) -> dict[str, Any]:
    return {name: own.fget for name, own in vars(item).items() if isinstance(own, property) and name[0] != "_"}


def _meanings(meanings: dict[str, str]) -> str:
    names_by_meaning: dict[str, list[str]] = {}
    for name, meaning in meanings.items():
        names_by_meaning.setdefault(meaning, []).append(f"`{name}`")
    return "\n".join(f"- {', '.join(names)}: {meaning}" for meaning, names in names_by_meaning.items())


def _entry(name: str, item: Any, said: set[tuple[str, str]], heading: str = "###") -> Iterator[str]:
    """Leaves out the arguments that the page has `said` the same of, and adds its own to those."""
    docstring = _Docstring.of(item)
    yield f"{heading} {name}"
    is_callable = inspect.isfunction(item) or dataclasses.is_dataclass(item) or _has_own_arguments(item)
    if is_callable and not docstring.text.startswith("Does what"):  # such a call has the other's arguments
        yield textwrap.indent(_signature(name.rpartition(".")[2], item), "    ")
    yield docstring.text
    unsaid = [pair for pair in docstring.meanings.items() if pair not in said]
    own_words = {own: meaning for own, meaning in unsaid if not _ONLY_REFERS.fullmatch(meaning)}
    yield _meanings({own: meaning for own, meaning in own_words.items() if own not in _COMMON})
    said.update(unsaid)
    if name.endswith(_WITH_METHODS):
        for own, method in vars(item).items():
            if inspect.isfunction(method) and not own.startswith("_") and own != "state_dict":
                yield from _entry(f"{item.__name__}.{own}", method, said, "####")
        for own, getter in _properties(item).items():
            yield from (f"#### {item.__name__}.{own}", _Docstring.of(getter).text)


def _has_own_arguments(item: type) -> bool:
    return "__init__" in vars(item) and "args" not in inspect.signature(item).parameters


def _record(item: Any) -> Iterator[str]:
    """Yields nothing for a record whose fields explain themselves."""
    docstring = _Docstring.of(item)
    derived = {own: _Docstring.of(getter).text for own, getter in _properties(item).items()}
    meanings = {**docstring.meanings, **derived}
    if meanings:
        name = f"converters.{item.__name__}" if item.__name__ in converters.__all__ else item.__name__
        yield from (f"### {name}", _meanings(meanings))


def _records_in(annotation: Any, found: list[Any]) -> None:
    """Adds the records that a type is made of, each before those of its fields."""
    for inner in typing.get_args(annotation):
        _records_in(inner, found)
    is_record = dataclasses.is_dataclass(annotation) or hasattr(annotation, "__struct_fields__")
    if is_record and annotation not in (*found, ckpt.Topology):
        found.append(annotation)
        for field in typing.get_type_hints(annotation).values():
            _records_in(field, found)


def _lookup(name: str) -> Any:
    package, _, rest = name.partition(".")
    return operator.attrgetter(rest)({"ckpt": ckpt, "converters": converters}[package])


def page() -> str:
    paragraphs = [_INTRODUCTION.strip(), _meanings(_COMMON)]
    said: set[tuple[str, str]] = set()
    for title, names in _SECTIONS.items():
        paragraphs.append(f"## {title}")
        for name in names.split():
            paragraphs += _entry(name, _lookup(name), said)

    records: list[Any] = []
    for name in [*_SECTIONS["Offline"].split(), "ckpt.load"]:
        _records_in(typing.get_type_hints(_lookup(name)).get("return"), records)
    paragraphs += ["## Results", _RESULTS]
    for record in records:
        paragraphs += _record(record)
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
