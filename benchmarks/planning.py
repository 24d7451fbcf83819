"""Rank 0's work in the saves of a thousand ranks, and each rank's in a load."""

import json

from benchmarks.harness import Bench, run, script


def planning(bench: Bench) -> None:
    """200 row-wise tables with state on simulated ranks. The times are rank 0's CPU time, without the network's."""
    times = {}
    for name, writer, ranks, tables in (
        ("ckpt", "ours", 1024, 200),
        ("stock DCP with its plan cache", "stock", 1024, 200),
        ("ckpt, a tenth of the tables", "ours", 1024, 20),
    ):
        result = run(script("planning_job", writer, bench.folder / f"{writer}-{tables}", ranks, tables))
        bench.record(name, result)
        first, *later = json.loads(result.output.splitlines()[-1])
        times[name] = first, {phase: max(save[phase] for save in later) for phase in first}
        for label, save in zip(("first save", "slowest later save"), times[name]):
            for phase, seconds in save.items():
                bench.note(f"{name}, {label}, {phase}, seconds", seconds)
    (first, later), (_, stock), (_, tenth) = times.values()
    bench.target("later pause, ms more than with a tenth", 1000 * (later["pause"] - tenth["pause"]), at_most=10)
    bench.target("later save, times the first", sum(later.values()) / sum(first.values()), at_most=1 / 3)
    bench.target("later save, times stock's", sum(later.values()) / sum(stock.values()), at_most=1)
    _load(bench)


def _load(bench: Bench) -> None:
    """What one rank spends on the metadata of the last of those saves, before it reads."""
    step = max((bench.folder / "ours-200").glob("step-*"))
    costs = {}
    for role, name in (
        ("stock", "stock DCP, each rank"),
        ("alone", "a rank that reads the metadata itself"),
        ("first", "rank 0"),
        ("last", "any other rank"),
    ):
        result = run(script("opening_job", role, step, 1024, bench.folder / "messages"))
        costs[role] = json.loads(result.output.splitlines()[-1])
        for unit, value in costs[role].items():
            bench.note(f"load, {name}, {unit}", value)
    for unit, value in costs["last"].items():
        bench.target(f"load, any other rank, times stock's {unit}", value / costs["stock"][unit], at_most=0.1)
