"""`reshard --link`, from one sharding group of four ranks to two."""

import os

from benchmarks.harness import Bench, MiB, ckpt, durable_copy, on_disk, run, script

_ROW_BYTES = 512


def link(bench: Bench) -> None:
    """20 GiB on the disk, or `CKPT_BENCH_MIB`. It needs room for twice that."""
    mib = int(os.environ.get("CKPT_BENCH_MIB", "20480"))
    with on_disk() as folder:
        source = folder / "source"
        out = folder / "out"
        run(script("stock", "make", folder / "seed", 1024))
        run(ckpt("convert", folder / "seed", source, "--resize", f"t={mib * MiB // _ROW_BYTES}"))
        commands = {
            "link: durable copy": durable_copy(source, out),
            "link: ckpt": ckpt("reshard", source, out, "--world-size", 8, "--sharding-group-size", 4, "--link"),
        }
        copy, ours = bench.race(commands, out, warm_bytes=0)
        run(ckpt("diff", source, out))
    bench.target("link, percent of the bytes written", 100 * ours.written_mib / mib, at_most=2)
    bench.target("link, percent of the copy's time", 100 * ours.seconds / copy.seconds, at_most=5)
