"""What a job tells its user beside the result."""

from dataclasses import dataclass

# These kinds change or lose information, so the manifest passes them on from one checkpoint to the next.
INEXACT = frozenset({"merged", "split", "invented", "dropped", "cast", "resized", "rerouted", "quantized", "diverged"})


@dataclass(frozen=True)
class Note:
    """`kind` is one of INEXACT, or `inferred`, `changed`, `unconverted`, `unchecked` or `skipped`."""

    kind: str
    key: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.key}: {self.message}" if self.key else f"{self.kind}: {self.message}"
