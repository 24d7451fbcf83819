"""Calls that a pickle asks for, written down instead of made.

An allowed class expects real tensors and arrays, so it must not be given stand-ins. What a pickle would do with it is
recorded instead. That is enough to find the tensors inside an instance, and to pickle it again.
"""

import copyreg
from typing import Any, ClassVar

from ckpt.core.tensors.catalog import Globals


class Call:
    """The result of calling a class or a function. Each callable has a subclass, which `deferred` makes.

    Attributes:
        name: The dotted name of the callable.
        arguments: What it is called with.
        keywords: Likewise, which only `__getnewargs_ex__` gives.
        is_called: False if only the class's `__new__` is.
        appended: The items that are then appended to the result.
        assigned: The keys and values that are then set in it.
        states: What is then given to its `__setstate__`, if anything.
    """

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    is_called: bool
    appended: list[Any]
    assigned: list[tuple[Any, Any]]
    states: list[Any]

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> "Call":
        call = super().__new__(cls)
        call.arguments = arguments
        call.keywords = keywords
        call.is_called = False
        call.appended = []
        call.assigned = []
        call.states = []
        return call

    def __init__(self, /, *_: Any, **__: Any) -> None:
        self.is_called = True

    def append(self, item: Any) -> None:
        self.appended.append(item)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.assigned.append((key, value))

    def __setstate__(self, state: Any) -> None:
        self.states.append(state)

    @staticmethod
    def of_dict(mapping: dict[Any, Any]) -> "Call":
        """Returns the call that makes this instance of a subclass of dict."""
        reduced: Any = (*mapping.__reduce_ex__(2), None, None, None)
        function, arguments, state, _, items = reduced[:5]
        if function is copyreg.__newobj__:  # type: ignore[attr-defined]
            kind = deferred(f"{arguments[0].__module__}.{arguments[0].__qualname__}")
            call = kind.__new__(kind, *arguments[1:])
        else:
            call = deferred(f"{function.__module__}.{function.__qualname__}")(*arguments)
        call.assigned = list(items or ())
        if state is not None:
            call.states.append(state)
        return call


def deferred(name: str) -> type[Call]:
    """Returns what stands in for the class or function of this dotted name."""
    return type(name.rpartition(".")[2], (Call,), {"name": name})


def is_deferred(item: Any) -> bool:
    """Returns whether something stands in for a class or a function, as opposed to the result of calling one."""
    return isinstance(item, type) and issubclass(item, Call)


def deferred_globals(allow: Globals) -> dict[str, Any]:
    """Returns a stand-in for each of the user's additions to the allow-list."""
    return {name: deferred(name) for name in allow}
