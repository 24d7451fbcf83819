"""The order in which a load changes the job, once the tensors are filled."""

import enum


class Phase(enum.IntEnum):
    """One stage of the changes. Within a stage, they are made in the order of the state."""

    CONTAINERS = enum.auto()
    MODULES = enum.auto()
    OPTIMIZERS = enum.auto()
    SCHEDULERS = enum.auto()  # they look at their optimizers' groups
    STATEFULS = enum.auto()
    AFTER_STATEFULS = enum.auto()
    RATES = enum.auto()  # the load of a WarmupOptimizer sets them too
