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
import converters

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

_SECTIONS = {
    "Offline": """converters.reshard ckpt.Topology converters.convert converters.export ckpt.open ckpt.inspect
        ckpt.verify ckpt.stats ckpt.diff ckpt.ls ckpt.follow ckpt.record ckpt.rollback ckpt.prune ckpt.sync""",
    "In a training job": """ckpt.save ckpt.async_save ckpt.load ckpt.PerRank ckpt.DataPosition ckpt.CheckpointManager
        ckpt.Checkpointer ckpt.detached ckpt.batches_in_flight ckpt.save_plan ckpt.load_plan ckpt.state_dict""",
    "Serving": "ckpt.serving.load_model ckpt.serving.update_model",
    "Modules": """ckpt.modules.get_default_sharders ckpt.modules.PooledEmbeddingArch
        ckpt.modules.VariableLengthEmbeddingArch ckpt.modules.EmbeddingBagCollectionSharder
        ckpt.modules.PooledEmbeddingArchSharder ckpt.modules.VariableLengthEmbeddingArchSharder
        ckpt.state.EmbeddingStateDictBase ckpt.state.ShardedTable ckpt.state.tables_of""",
    "Errors": "ckpt.CheckpointError ckpt.CheckpointWarning",
}
_WITH_METHODS = ("Checkpointer", "CheckpointManager", "EmbeddingStateDictBase")
_COMMON = ("memory", "workers", "progress", "allow", "storage_options")  # they are described once, as `verify` does
_INTRODUCTION = """\
# The Python API

The names on this page are the public ones, and a program that uses them keeps working in later releases. Anything else in `ckpt` and
`converters` may change. The offline calls need no torch. This page is made from the docstrings, which `help()` shows too.

| Type | Stands for |
|---|---|
| `PathLike` | A path or a [URL](stores.md), as `str` or `os.PathLike` |
| `Overrides`, `Renames`, `TablePaths` | What a repeatable flag takes: a list of texts such as `"user=int4"`, or a dict such as `{"user": "int4"}` |
| `Allow` | An iterable of classes or dotted names |
| `StorageOptions` | A dict, or None |
| `Progress` | A function of two integers |

Many calls take these arguments:
"""  # noqa: E501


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


def _definition(item: Any) -> Any:
    """Returns its syntax tree. That has the types as they are written, with their short names."""
    return ast.parse(textwrap.dedent(inspect.getsource(item))).body[0]


def _signature(name: str, item: Any) -> str:
    if dataclasses.is_dataclass(item):
        arguments = list(_fields_as_arguments(item))
        returns = ""
    else:
        function = _definition(item.__init__ if inspect.isclass(item) else item)
        arguments = list(_arguments(function.args, inspect.signature(item)))
        returns = "" if inspect.isclass(item) else f" -> {ast.unparse(function.returns)}"
    unbroken = [argument.replace(" ", "\0") for argument in arguments]
    lines = textwrap.wrap(
        f"{name}({', '.join(unbroken)}){returns}", 110, subsequent_indent="    ", break_long_words=False
    )
    return "\n".join(lines).replace("\0", " ")


def _arguments(arguments: ast.arguments, signature: inspect.Signature) -> Iterator[str]:
    for argument in [*arguments.args, *arguments.kwonlyargs]:
        if argument in arguments.kwonlyargs[:1]:
            yield "*"
        if argument.annotation:
            yield f"{argument.arg}: {ast.unparse(argument.annotation)}{_default(signature.parameters[argument.arg])}"


def _fields_as_arguments(item: Any) -> Iterator[str]:
    parameters = inspect.signature(item).parameters
    keywords = [name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]
    for name, annotation in _fields(item).items():
        if name in keywords[:1]:
            yield "*"
        yield f"{name}: {annotation}{_default(parameters[name])}"


def _default(parameter: inspect.Parameter) -> str:
    if parameter.default is parameter.empty:
        return ""
    return " = lambda: None" if inspect.isfunction(parameter.default) else f" = {parameter.default!r}"


def _fields(item: Any) -> dict[str, str]:
    """Returns the type of each field of a record."""
    fields = [node for node in _definition(item).body if isinstance(node, ast.AnnAssign)]
    types = {ast.unparse(field.target): ast.unparse(field.annotation) for field in fields}
    return {name: annotation for name, annotation in types.items() if not name.startswith("_")}


def _properties(item: Any) -> dict[str, Any]:
    return {name: own.fget for name, own in vars(item).items() if isinstance(own, property) and name[0] != "_"}


def _meanings(meanings: dict[str, str]) -> str:
    names_by_meaning: dict[str, list[str]] = {}
    for name, meaning in meanings.items():
        names_by_meaning.setdefault(meaning, []).append(f"`{name}`")
    return "\n".join(f"- {', '.join(names)}: {meaning}" for meaning, names in names_by_meaning.items())


def _entry(name: str, item: Any, heading: str = "###") -> Iterator[str]:
    docstring = _Docstring.of(item)
    yield f"{heading} {name}"
    if inspect.isfunction(item) or dataclasses.is_dataclass(item) or _has_own_arguments(item):
        yield textwrap.indent(_signature(name.rpartition(".")[2], item), "    ")
    yield docstring.text
    yield _meanings({own: meaning for own, meaning in docstring.meanings.items() if own not in _COMMON})
    if name.endswith(_WITH_METHODS):
        for own, method in vars(item).items():
            if inspect.isfunction(method) and not own.startswith("_") and own != "state_dict":
                yield from _entry(f"{item.__name__}.{own}", method, "####")
        for own, getter in _properties(item).items():
            yield from (f"#### {item.__name__}.{own}", _Docstring.of(getter).text)


def _has_own_arguments(item: type) -> bool:
    return "__init__" in vars(item) and "args" not in inspect.signature(item).parameters


def _record(item: Any) -> Iterator[str]:
    docstring = _Docstring.of(item)
    name = f"converters.{item.__name__}" if item.__name__ in converters.__all__ else item.__name__
    yield f"### {name}"
    yield docstring.text
    yield ", ".join(f"`{own}: {annotation}`" for own, annotation in _fields(item).items())
    derived = {own: _Docstring.of(getter).text for own, getter in _properties(item).items()}
    yield _meanings({**docstring.meanings, **derived})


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
    common = _Docstring.of(ckpt.verify).meanings
    paragraphs = [_INTRODUCTION.strip(), _meanings({name: common[name] for name in _COMMON})]
    for title, names in _SECTIONS.items():
        paragraphs.append(f"## {title}")
        for name in names.split():
            paragraphs += _entry(name, _lookup(name))

    records: list[Any] = []
    for name in [*_SECTIONS["Offline"].split(), "ckpt.load"]:
        _records_in(typing.get_type_hints(_lookup(name)).get("return"), records)
    paragraphs += ["## Results", "The calls return these. Read their fields, and do not import or build the classes."]
    for record in records:
        paragraphs += _record(record)
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
