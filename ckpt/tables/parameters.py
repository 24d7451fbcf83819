"""Finds the optimizer state of parameters that are not tables."""

from collections.abc import Iterator, Mapping, Sequence

from ckpt.tables.classify import is_numbered_state, likeliest_parameter
from ckpt.tables.keys import unwrapped
from ckpt.tables.table import TableCatalog

Names = Mapping[str, Mapping[str, Sequence[str]]]  # an optimizer's key -> a position, as text -> the names there


class StateOwners:
    """The parameters that each key of optimizer state is kept for, tables included.

    Args:
        listed_names: what the optimizers' own groups say about their positions.

    Attributes:
        parameters: by the state's key. A position has several if it means another parameter on each pipeline stage.
        unnamed: the state under a position that nothing gives a name.
    """

    def __init__(self, catalog: TableCatalog, listed_names: Names) -> None:
        self._names = {**listed_names, **_recorded_names(catalog)}
        self._by_ending: dict[str, list[str]] = {}
        for key in catalog.tensors():
            segments = unwrapped(key).split(".")
            for start in range(len(segments)):
                self._by_ending.setdefault(".".join(segments[start:]), []).append(key)

        self.parameters = {state.key: [key] for key, table in catalog.tables.items() for state in table.states}
        self.unnamed: list[str] = []
        for key in catalog.entries:
            if key in self.parameters:
                continue
            found = next(filter(None, self._candidates(key)), None)
            if found:
                self.parameters[key] = found
            elif is_numbered_state(key):
                self.unnamed.append(key)

    def _candidates(self, key: str) -> Iterator[list[str]]:
        """Yields the parameters for each way to read the key as `<optimizer>.state.<parameter>.<name>`."""
        segments = key.split(".")
        for index in (index for index, segment in enumerate(segments[:-2]) if segment == "state"):
            optimizer = ".".join(segments[:index])
            rest = segments[index + 1 :]
            at_position = self._names.get(optimizer, {}).get(rest[0], ())
            yield [parameter for name in at_position for parameter in self._named(name, optimizer)]
            for length in range(len(rest) - 1, 0, -1):
                name = ".".join(rest[:length])
                if not name.isdigit():
                    yield self._named(name, optimizer)

    def _named(self, name: str, optimizer: str) -> list[str]:
        keys = self._by_ending.get(unwrapped(name))
        return [likeliest_parameter(keys, optimizer, name)] if keys else []


def _recorded_names(catalog: TableCatalog) -> Names:
    names: dict[str, dict[str, list[str]]] = {}
    for optimizer, by_name in catalog.settings.items():
        for name, settings in by_name.items():
            for position, _ in settings.get("positions", ()):
                if isinstance(position, int):
                    names.setdefault(optimizer, {}).setdefault(str(position), []).append(name)
    return names
