"""The offline jobs on 2 GiB: one fp32 table of 128 columns, saved by stock DCP in 4 row shards."""

from pathlib import Path

from benchmarks.harness import Bench, GiB, MiB, ckpt, durable_copy, remove, run, script

TO_COLUMNS = ("--world-size", 2, "--sharding", "column_wise:2")


def two_gib(bench: Bench) -> Path:
    source = bench.folder / "rows"
    if not source.exists():
        run(script("stock", "make", source, 2 * GiB // 512))
    return source


def reshard(bench: Bench) -> None:
    source = two_gib(bench)
    out = bench.folder / "out"
    commands = {
        "reshard: dcp.load + dcp.save on 2 ranks": script("stock", "reshard", source, out),
        "reshard: durable copy": durable_copy(source, out),
        "reshard: ckpt": ckpt("reshard", source, out, *TO_COLUMNS),
    }
    stock, copy, ours = bench.race(commands, out)
    run(ckpt("diff", source, out))
    bench.target("reshard, times as fast as stock", stock.seconds / ours.seconds, at_least=4)
    bench.target("reshard, times the copy's time", ours.seconds / copy.seconds, at_most=1.2)
    bench.target("reshard, peak MiB", ours.peak_mib, at_most=100)
    (start,) = bench.race({"ckpt --help": ckpt("--help")})
    bench.target("ckpt --help, seconds", start.seconds, at_most=0.5)


def convert(bench: Bench) -> None:
    source = two_gib(bench)
    out = bench.folder / "out.pt"
    commands = {
        "convert: dcp_to_torch_save": script("stock", "consolidate", source, out),
        "convert: ckpt": ckpt("convert", source, out),
    }
    stock, ours = bench.race(commands, out)
    run(ckpt("diff", source, out))
    bench.target("convert, times as fast as stock", stock.seconds / ours.seconds, at_least=4)
    bench.target("convert, peak MiB", ours.peak_mib, at_most=256)


def collisions(bench: Bench) -> None:
    """10 million slots from 4 ranks to 8. The index is the same work at any width."""
    slots = 10_000_000
    mapped = bench.folder / "mapped"
    plain = bench.folder / "plain"
    out = bench.folder / "out"
    for dim in (64, 16):
        run(script("stock", "collisions", mapped, slots, dim))
        run(script("stock", "make", plain, slots * (4 * dim + 24) // (4 * dim), dim))
        commands = {
            f"{dim} columns: a plain table of the same bytes": ckpt("reshard", plain, out, "--world-size", 8),
            f"{dim} columns: managed collision": ckpt(
                "reshard", mapped, out, "--world-size", 8, "--input-hash-size", 2**40
            ),
        }
        peer, ours = bench.race(commands, out)
        run(ckpt("diff", mapped, out))
        bench.target(f"{dim} columns, times the plain table's time", ours.seconds / peer.seconds, at_most=3)
        bench.target(f"{dim} columns, bytes for each slot", (ours.peak_mib - peer.peak_mib) * MiB / slots, at_most=80)
        remove(mapped)
        remove(plain)


def dynamic(bench: Bench) -> None:
    """20 million keys with scores and row-wise Adagrad, from 8 ranks to 6. Narrow rows are the hard case."""
    source = bench.folder / "dump"
    out = bench.folder / "out"
    for dim in (16, 32):
        run(script("dumps", source, 20_000_000, dim))
        name = f"{dim} columns"
        commands = {
            f"{name}: durable copy": durable_copy(source, out),
            f"{name}: reshard": ckpt("reshard", source, out, "--world-size", 6),
        }
        copy, ours = bench.race(commands, out, warm_bytes=4 * GiB)
        checks = bench.race({f"{name}: verify": ckpt("verify", out), f"{name}: diff": ckpt("diff", source, out)})
        bench.target(f"{name}, times the copy's time", ours.seconds / copy.seconds, at_most=3)
        bench.target(f"{name}, peak MiB", max(one.peak_mib for one in (ours, *checks)), at_most=256 + 64)
        remove(source)


def export(bench: Bench) -> None:
    source = two_gib(bench)
    theirs = bench.folder / "stock.pt"
    out = bench.folder / "out.pt"
    commands = {
        "export: consolidate, load, quantize, save": script("stock", "export", source, theirs),
        "export: ckpt": ckpt("convert", source, out, "--quantize", "int8"),
    }
    stock, ours = bench.race(commands, out)
    run(ckpt("diff", theirs, out))
    bench.target("export, times as fast as stock", stock.seconds / ours.seconds, at_least=3)
    bench.target("export, peak MiB", ours.peak_mib, at_most=256)
