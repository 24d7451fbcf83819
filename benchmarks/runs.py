"""Runs of many steps. `python -m benchmarks.runs ROOT STEPS FULL_EVERY` writes one."""

import sys

from benchmarks.harness import Bench, ckpt, run, script


def prune(bench: Bench) -> None:
    """Half of the steps stay, so that both the old and the kept ones grow in number."""
    for kind, full_every in (("whole steps", 1), ("chains of 10", 10)):
        commands = {}
        for steps in (100, 1000):
            root = bench.folder / f"{full_every}-{steps}"
            run(script("runs", root, steps, full_every))
            commands[f"prune --dry-run, {kind}, {steps:,}"] = ckpt("prune", root, "--keep", steps // 2, "--dry-run")
        tenth, whole = bench.race(commands)
        bench.target(f"prune, {kind}, times as long for 10 times the steps", whole.seconds / tenth.seconds, at_most=12)


def sync(bench: Bench) -> None:
    """One chain of deltas that the destination has already, so that there is nothing to copy."""
    commands = {}
    for steps in (20, 200):
        root = bench.folder / str(steps)
        run(script("runs", root, steps, steps))
        command = ckpt("sync", root, bench.folder / f"copy-{steps}")
        run(command)
        commands[f"sync again, a chain of {steps}"] = command
    tenth, whole = bench.race(commands)
    bench.target("sync, times as long for 10 times the steps", whole.seconds / tenth.seconds, at_most=12)


def write_run(root: str, steps: int, full_every: int) -> None:
    import torch

    from ckpt import Checkpointer

    table = torch.zeros(256, 16)
    checkpointer = Checkpointer()
    for step in range(steps):
        table[step % len(table)] += 1
        parent = f"{root}/step-{step - 1}" if step % full_every else None
        checkpointer.save(f"{root}/step-{step}", {"table": table}, parent=parent)


if __name__ == "__main__":
    write_run(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
