"""What a save sees in the live modules and optimizers, and the keys do not show."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import msgspec


class ParameterRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the manifest keeps about parameters. None stands for something that nobody has looked for.

    Attributes:
        embeddings: The weights of `nn.Embedding` and `nn.EmbeddingBag` modules that are not TorchRec's tables.
        ties: The groups of keys that were one tensor.
        states: The weight that each key of a matrix's optimizer state is kept for. A position has several if it means
            another parameter on each pipeline stage.
    """

    embeddings: tuple[str, ...] | None = None
    ties: tuple[tuple[str, ...], ...] | None = None
    states: dict[str, tuple[str, ...]] = {}

    def tied_to(self, key: str) -> list[str]:
        """Returns the other keys of the same parameter."""
        groups = (group for group in self.ties or () if key in group)
        return list(dict.fromkeys(other for group in groups for other in group if other != key))

    def with_keys(self, new_keys: Mapping[str, str]) -> ParameterRecord:
        """Returns the record after keys were renamed. Those that have no new key were left out."""

        def moved(keys: Iterable[str]) -> tuple[str, ...]:
            return tuple(new_keys[key] for key in keys if key in new_keys)

        embeddings = None if self.embeddings is None else moved(self.embeddings)
        ties = None if self.ties is None else tuple(group for group in map(moved, self.ties) if len(group) > 1)
        states = {}
        for state, weights in self.states.items():
            if state in new_keys:
                # A weight that is gone stays named, so that its state is not taken for a namesake's.
                states[new_keys[state]] = tuple(new_keys.get(key, key) for key in weights)
        return ParameterRecord(embeddings, ties, states)

    @staticmethod
    def joined(records: Iterable[ParameterRecord]) -> ParameterRecord:
        """Returns what the ranks of a save have seen between them."""
        embeddings: dict[str, None] = {}
        has_all_embeddings = True
        ties: dict[tuple[str, ...], None] = {}
        states: dict[str, tuple[str, ...]] = {}
        for record in records:
            embeddings.update(dict.fromkeys(record.embeddings or ()))
            has_all_embeddings &= record.embeddings is not None
            ties.update(dict.fromkeys(record.ties or ()))
            for state, weights in record.states.items():
                states[state] = tuple(dict.fromkeys((*states.get(state, ()), *weights)))
        return ParameterRecord(tuple(embeddings) if has_all_embeddings else None, tuple(ties), states)
