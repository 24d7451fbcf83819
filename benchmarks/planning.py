"""Rank 0's work in the saves of a thousand ranks."""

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
