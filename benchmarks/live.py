"""Saving and loading inside a training job."""

import json

from benchmarks.buckets import server
from benchmarks.harness import Bench, Measurement, run, script


def training(bench: Bench) -> None:
    """2 GiB on 2 CPU ranks. Times are those of the call, on the slower rank."""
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


def checks(bench: Bench) -> None:
    """The check for NaN in the save of `training`, and `should_save` while nothing is due."""
    figures = json.loads(run(script("checks_job", bench.folder, bench.repeats)).output.splitlines()[-1])
    for name in ("save", "save without the check"):
        bench.note(f"{name}, seconds", figures[name])
    share = 1 - figures["save without the check"] / figures["save"]
    bench.target("the check's share of a save's time", share, at_most=0.1)
    bench.target("should_save, microseconds", 1e6 * figures["should_save"], at_most=50)


def gpu(bench: Bench) -> None:
    """Ours, stock DCP and the bare loop on one rank: on a GPU if there is one, and otherwise on the CPU."""
    output = run(script("device_job", bench.folder, bench.repeats, sees_gpus=True)).output
    figures = json.loads(next(line for line in output.splitlines() if line.startswith('{"device"')))
    device = figures.pop("device")
    on_gpu = device == "cuda"
    for name, value in figures.items():
        if name.startswith("step"):
            bench.note(f"{device}: {name}, ms", 1000 * value)
        elif "calls" not in name:
            bench.note(f"{device}: {name}, seconds", value)
    for verb in ("save", "load"):
        ratio = figures[f"ckpt.{verb}"] / figures[f"bare loop, {verb}"]
        bench.target(f"{verb}, times the bare loop's time", ratio, at_most=1.5 if on_gpu else 1.2)
        bench.target(f"{verb}, reads and writes for each GiB", figures[f"ckpt.{verb}, calls for each GiB"], at_most=130)
    slowdown = figures["step during ckpt.async_save"] / figures["step"]
    bench.target("a step during async_save, times its own time", slowdown, at_most=1.1 if on_gpu else 1.35)
    write = figures["ckpt.async_save, the write"] / figures["bare loop, save on one thread"]
    bench.target("async_save's write, times that of one bare thread", write, at_most=2)


def _delta_job(bench: Bench, root: object, chain: int) -> tuple[dict[str, Measurement], dict[str, float]]:
    figures = json.loads(run(script("delta_job", root, chain)).output.splitlines()[-1])
    calls = figures.pop("calls")
    return {name: bench.record(name, Measurement(*pair)) for name, pair in calls.items()}, figures


def deltas(bench: Bench) -> None:
    """Deltas of 4% of the rows, beside our own whole saves. Memory is that above the model's own."""
    got, sizes = _delta_job(bench, bench.folder, 10)
    bench.target("a delta's bytes, times those of the changed rows", sizes["bytes"], at_most=1.1)
    bench.target("a whole save's bytes, times a delta's", sizes["saving"], at_least=20)
    bench.target(
        "a delta's time, times a whole save's", got["delta save"].seconds / got["whole save"].seconds, at_most=0.5
    )
    loads = got["load of 10 deltas"].seconds / got["whole load"].seconds
    bench.target("a load of 10 deltas, times a whole load's time", loads, at_most=1.4)


def chain(bench: Bench) -> None:
    """The 80th delta of a chain beside the 8th, with pruning and a mirror."""
    figures = json.loads(run(script("chain_job", bench.folder)).output.splitlines()[-1])
    for delta, costs in figures.items():
        for name, value in costs.items():
            bench.note(f"the {delta} delta, {name}", value)
    opened = figures["80th"]["files opened"] / figures["8th"]["files opened"]
    bench.target("files that the 80th delta opens, times those of the 8th", opened, at_most=1)


def deltas_s3(bench: Bench) -> None:
    """The same saves, to the S3 server."""
    with server():
        got, _ = _delta_job(bench, "s3://bucket/deltas", 3)
    bench.target(
        "a delta's time, times a whole save's", got["delta save"].seconds / got["whole save"].seconds, at_most=0.2
    )


def update(bench: Bench) -> None:
    """`update_model` with 1% of 2 GiB changed, while a thread sends requests."""
    seconds = json.loads(run(script("update_job", bench.folder, bench.repeats)).output.splitlines()[-1])
    for name, value in seconds.items():
        bench.note(f"{name}, ms", value * 1000)
    for kind in ("delta", "whole"):
        lock = seconds[f"{kind}: the lock"]
        bench.target(f"{kind}: the update's time, times the lock's", seconds[f"{kind}: the update"] / lock, at_least=10)
        bench.target(f"{kind}: load_model's time, times the lock's", seconds["load_model"] / lock, at_least=50)
