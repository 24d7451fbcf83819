"""Saving and loading 2 GiB inside a job of 2 ranks. Times are those of the call, on the slower rank."""

import json

from benchmarks.harness import Bench, Measurement, run, script


def training(bench: Bench) -> None:
    lines = run(script("live_job", bench.folder, bench.repeats)).output.splitlines()
    figures = json.loads(lines[-1])
    got = {
        name: bench.record(f"{name} (memory above the model's)", Measurement(*pair)) for name, pair in figures.items()
    }
    for verb, factor in (("save", 1.5), ("load", 2)):
        ours = got[f"ckpt.{verb}"]
        bench.target(f"{verb}, times as fast as stock", got[f"dcp.{verb}"].seconds / ours.seconds, at_least=factor)
        bench.target(f"{verb}, MiB above the model's own", ours.peak_mib, at_most=256)
    pause = got["ckpt.async_save, the pause"].seconds / got["memory copy"].seconds
    bench.target("async_save's pause, times a memory copy", pause, at_most=1.3)
