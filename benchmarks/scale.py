"""Many tables, many ranks and many bytes."""

import json
import os
import statistics
from pathlib import Path

from benchmarks.harness import Bench, Command, GiB, MiB, ckpt, durable_copy, on_disk, remove, run, script
from benchmarks.offline import TO_COLUMNS, two_gib


def tables(bench: Bench) -> None:
    """1,000 tables with Adagrad state, each in 50 row shards of 16 x 64: 100,000 chunks, 391 MiB."""
    source = bench.folder / "many"
    out = bench.folder / "out"
    run(script("stock", "many", source, 1000, 50, 16, 64, "with state"))
    commands = {"import DCP and read the metadata": script("metadata", source), "ckpt inspect": ckpt("inspect", source)}
    stock, ours = bench.race(commands)
    bench.target("inspect, times stock's time", ours.seconds / stock.seconds, at_most=0.5)
    commands = {
        "dcp.load + dcp.save on 2 ranks": script("stock", "reshard", source, out),
        "ckpt reshard": ckpt("reshard", source, out, *TO_COLUMNS),
    }
    stock, ours = bench.race(commands, out, warm_bytes=2 * GiB)
    run(ckpt("diff", source, out))
    bench.target("reshard, times as fast as stock", stock.seconds / ours.seconds, at_least=5)
    bench.target("reshard, ms for each chunk", 1000 * ours.seconds / 100_000, at_most=0.05)


def plans(bench: Bench) -> None:
    """Row-wise tables on 4,096 ranks, which is the most shards that a plan can have for them."""
    sources = {count: bench.folder / str(count) for count in (100, 1000)}
    for count, source in sources.items():
        run(script("stock", "many", source, count, 2, 4096, 4, "with state"))
    for layout, flags in (("1D", []), ("groups of 256", ["--sharding-group-size", 256])):
        for name, more in (("plan", []), ("reshard", [bench.folder / "out", "--dry-run"])):
            what = f"{' '.join([name, *map(str, more[1:])])}, {layout}"
            tenth, whole = bench.race(
                {
                    f"{what}, {n:,} tables": ckpt(name, s, *more, "--world-size", 4096, *flags)
                    for n, s in sources.items()
                }
            )
            bench.target(f"{what}, seconds", whole.seconds, at_most=10)
            bench.target(f"{what}, times the time for a tenth", whole.seconds / tenth.seconds, at_most=12)


def ranks(bench: Bench) -> None:
    """100 row-wise tables with state, 1.6 GiB, from 256 ranks to 1,024 with 256 file descriptors."""
    seed, source, out = (bench.folder / name for name in ("seed", "256", "out"))
    run(script("stock", "many", seed, 100, 2, 16384, 64, "with state"))
    run(ckpt("reshard", seed, source, "--world-size", 256))
    limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *ckpt("reshard", source, out, "--world-size", 1024)]
    bench.race({"ckpt reshard, 204,800 chunks out": limited}, out, warm_bytes=2 * GiB)
    run(ckpt("diff", seed, out))
    bench.target("files for each rank", len(list(out.iterdir())) / 1024, at_most=3)


def _evict(folder: Path) -> None:
    for file in folder.rglob("*.distcp"):
        with file.open() as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def size(bench: Bench) -> None:
    """Four tables, each stored as one item. On disk and with a cold cache, since 20 GiB twice fits no memory here."""
    with on_disk() as folder:
        commands: dict[str, Command] = {}
        for gib in (2, 20):
            run(script("stock", "four_items", folder / str(gib), gib * GiB // 4 // 512))
            commands[f"{gib} GiB: durable copy"] = durable_copy(folder / str(gib), folder / "out")
            commands[f"{gib} GiB: ckpt reshard"] = ckpt("reshard", folder / str(gib), folder / "out", *TO_COLUMNS)
        small_copy, small, large_copy, large = bench.race(
            commands, folder / "out", repeats=1, warm_bytes=0, before=lambda: _evict(folder)
        )
        run(script("stock", "check_four_items", folder / "out"))
    bench.target("20 GiB, times the peak memory of 2 GiB", large.peak_mib / small.peak_mib, at_most=1.1)
    bench.target("20 GiB, times the time of 2 GiB", large.seconds / small.seconds, at_most=11)
    bench.note("the same for the copy", large_copy.seconds / small_copy.seconds)
    bench.note("20 GiB, times the user CPU time of 2 GiB", large.user_seconds / small.user_seconds)


# Columns, dtype, and the shards of the row-wise and the column-wise form. A column block has at least 4 columns.
_TABLES = [(16, "float16", 64, 4), (16, "float32", 2, 2), (128, "float32", 8, 8), (512, "float16", 2, 64)]
_TABLES += [(128, "float16", 16, 2), (512, "float32", 64, 64)]


def shapes(bench: Bench) -> None:
    """2 GiB between each two of row-, column- and table-wise, all written by stock DCP."""
    source = bench.folder / "source"
    out = bench.folder / "out"
    ratios = []
    reads = []
    for dim, dtype, by_rows, by_columns in _TABLES:
        forms = {"row": (0, by_rows, "row_wise"), "column": (1, by_columns, f"column_wise:{by_columns}")}
        forms["table"] = (0, 1, "table_wise")
        for before, (cut, count, _) in forms.items():
            run(script("stock", "make", source, 2 * GiB // dim // (int(dtype[-2:]) // 8), dim, cut, count, dtype))
            commands = {f"{dim} x {dtype}, {count} {before}: durable copy": durable_copy(source, out)}
            for after, (_, world, sharding) in forms.items():
                if after != before:
                    reshard = ckpt("reshard", source, out, "--world-size", world, "--sharding", sharding)
                    commands[f"{dim} x {dtype}, {count} {before} -> {world} {after}"] = reshard
            copy, *ours = bench.race(commands, out, warm_bytes=5 * GiB // 2)
            ratios += [measurement.seconds / copy.seconds for measurement in ours]
            reads += [measurement.read_mib / copy.read_mib for measurement in ours]
            remove(source)
    bench.target("most bytes read, times the copy's", max(reads), at_most=1.01)
    bench.target("slowest, times the copy's time", max(ratios), at_most=2)
    bench.target("median, times the copy's time", statistics.median(ratios), at_most=1.1)


def small(bench: Bench) -> None:
    """A load of 3,000 small parameters with Adam, which are 12,000 tensors. Times are the call's, on all threads."""
    seconds = json.loads(run(script("small_job", bench.folder / "small", bench.repeats)).output.splitlines()[-1])
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        bench.note(f"{name}, CPU seconds", median)
    bench.target("times stock's CPU time", medians["ckpt.load"] / medians["dcp.load"], at_most=0.5)


def startup(bench: Bench) -> None:
    """What resharding first saves a column-wise job of 2 ranks that loads with stock DCP. Times are the call's."""
    run(ckpt("reshard", two_gib(bench), bench.folder / "columns", *TO_COLUMNS))
    for name, path in (("before", two_gib(bench)), ("after", bench.folder / "columns")):
        runs = [json.loads(run(script("stock", "load", path)).output.splitlines()[-1]) for _ in range(bench.repeats)]
        bench.note(f"dcp.load {name} reshard, seconds", statistics.median(seconds for seconds, _ in runs))
        bench.note(f"dcp.load {name} reshard, MiB read by all ranks", runs[0][1] / MiB)
