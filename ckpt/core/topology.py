"""The ranks of a job, and how they are grouped."""

from dataclasses import KW_ONLY, dataclass

from ckpt.core.errors import UsageError, some

MAX_WORLD_SIZE = 1 << 17


@dataclass(frozen=True)
class Topology:
    """A 1D job (`DistributedModelParallel`), or with `sharding_group_size` a 2D one (`DMPCollection`).

    Attributes:
        sharding_group_size: in 2D, how many ranks hold one replica together.
        node_size: how many of a sharding group's ranks are on one host.
        inter_host: TorchRec's `use_inter_host_allreduce`.
    """

    world_size: int
    _: KW_ONLY
    sharding_group_size: int | None = None
    node_size: int | None = None
    inter_host: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.world_size <= MAX_WORLD_SIZE:
            raise UsageError(f"The world size must be between 1 and {MAX_WORLD_SIZE}, not {self.world_size}.")
        _check_divides("sharding group size", self.sharding_group_size, "world size", self.world_size)
        _check_divides("node size", self.node_size, "sharding group size", self.group_size)
        if self.inter_host and self.sharding_group_size is None:
            raise UsageError("The inter-host layout exists only in 2D. Give a sharding group size too.")

    @property
    def group_size(self) -> int:
        return self.sharding_group_size or self.world_size

    @property
    def ranks_per_node(self) -> int:
        return self.node_size or self.group_size

    @property
    def replicas(self) -> int:
        return self.world_size // self.group_size

    def global_rank(self, group_rank: int, replica: int = 0) -> int:
        """Returns the global rank of a member of one replica's sharding group."""
        if self.inter_host:
            return replica * self.group_size + group_rank
        return group_rank * self.replicas + replica

    def group_rank(self, global_rank: int) -> int:
        """Returns the place of a global rank in its sharding group."""
        if self.inter_host:
            return global_rank % self.group_size
        return global_rank // self.replicas

    def __str__(self) -> str:
        parts = ["1 rank" if self.world_size == 1 else f"{self.world_size} ranks"]
        if self.sharding_group_size is not None:
            parts.append(f"2D in groups of {self.group_size}")
        if self.inter_host:
            parts.append("inter-host")
        return ", ".join(parts)


def _check_divides(part_name: str, part: int | None, whole_name: str, whole: int) -> None:
    if part is not None and (part < 1 or whole % part):
        divisors = some((n for n in range(1, whole + 1) if whole % n == 0), limit=16)
        raise UsageError(f"The {part_name} {part} does not divide the {whole_name} {whole}. Use one of {divisors}.")
