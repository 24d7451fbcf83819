"""`ckpt export` and `ckpt stats`. As a script with the arguments NPY PARQUET SETTINGS, it is the peer for Parquet."""

import sys
import time
from dataclasses import replace

from benchmarks.harness import Bench, GiB, MiB, ckpt, durable_copy, remove, run, script
from benchmarks.offline import two_gib

_MAX_MIB = 300
_PYARROW_SETTINGS = {"its defaults": {}, "our settings": {"compression": "none", "use_dictionary": False}}


def tables_out(bench: Bench) -> None:
    _two_gib(bench)
    _raw_ids(bench)
    _ten_times_the_rows(bench)


def stats(bench: Bench) -> None:
    """Ten times the rows are narrower, so that they fit where the data lies."""
    source = bench.folder / "table"
    for rows, dim in ((2 * GiB // 512, 128), (20 * GiB // 512, 12)):
        run(script("stock", "make", source, rows, dim))
        name = f"{rows:,} rows of {dim}"
        verify, ours = bench.race({f"{name}: verify": ckpt("verify", source), f"{name}: stats": ckpt("stats", source)})
        if dim == 128:
            bench.target(f"{name}, times verify's time", ours.seconds / verify.seconds, at_most=2)
        bench.target(f"{name}, peak MiB", ours.peak_mib, at_most=_MAX_MIB)
        remove(source)


def _two_gib(bench: Bench) -> None:
    source = two_gib(bench)
    copied = bench.folder / "copy"
    npy = bench.folder / "t.npy"
    parquet = bench.folder / "t.parquet"
    commands = {"durable copy": durable_copy(source, copied), "export to .npy": ckpt("export", source, "t", npy)}
    copy, to_npy = bench.race(commands, copied, npy, warm_bytes=3 * GiB)
    bench.target(".npy, times the copy's time", to_npy.seconds / copy.seconds, at_most=1.3)
    bench.target(".npy, peak MiB", to_npy.peak_mib, at_most=_MAX_MIB)

    peers = {}
    for settings in _PYARROW_SETTINGS:
        whole = run(script("tables_out", npy, parquet, settings))
        writing = replace(whole, seconds=float(whole.output))
        peers[settings] = bench.record(f"pyarrow's write_table alone, with {settings}", writing)
        remove(parquet)
    remove(npy)
    commands = {"export to Parquet": ckpt("export", source, "t", parquet)}
    (ours,) = bench.race(commands, parquet, warm_bytes=3 * GiB)
    bench.target("Parquet, times pyarrow's time", ours.seconds / peers["its defaults"].seconds, at_most=1)
    bench.note("the same, against pyarrow with our settings", ours.seconds / peers["our settings"].seconds)
    bench.target("Parquet, peak MiB", ours.peak_mib, at_most=_MAX_MIB)
    remove(parquet)
    remove(source)


def _raw_ids(bench: Bench) -> None:
    """2 GiB behind an MCH module on 4 ranks. Its index is not taken off the peak."""
    source = bench.folder / "mapped"
    run(script("stock", "collisions", source, 2 * GiB // 512, 128))
    _check_memory(bench, "managed collision", "mapped")


def _ten_times_the_rows(bench: Bench) -> None:
    """42 million rows. They have 16 columns, so that the source and the export fit into memory together."""
    run(script("stock", "make", bench.folder / "tall", 10 * 2 * GiB // 512, 16))
    _check_memory(bench, "ten times the rows", "tall")
    slots = 10 * 2 * GiB // 512
    run(script("stock", "collisions", bench.folder / "tall", slots, 16))
    _check_memory(bench, "ten times the slots", "tall", index_bytes=24 * slots)


def _check_memory(bench: Bench, case: str, folder: str, index_bytes: int = 0) -> None:
    source = bench.folder / folder
    out = bench.folder / "out"
    for suffix in (".npy", ".parquet"):
        command = ckpt("export", source, "t", out / f"t{suffix}")
        (ours,) = bench.race({f"{case}, to {suffix}": command}, out, repeats=1, warm_bytes=0)
        beside = " beside the index" if index_bytes else ""
        bench.target(f"{case}, {suffix}, peak MiB{beside}", ours.peak_mib - index_bytes / MiB, at_most=_MAX_MIB)
    remove(out)
    remove(source)


def _write_with_pyarrow(npy: str, parquet: str, settings: str) -> None:
    """Prints the seconds of the write alone, without the imports and without getting the table into memory."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    vectors = np.load(npy)
    embeddings = pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1])
    table = pa.table({"id": np.arange(len(vectors)), "embedding": embeddings})
    started = time.perf_counter()
    pq.write_table(table, parquet, **_PYARROW_SETTINGS[settings])
    print(time.perf_counter() - started)


if __name__ == "__main__":
    _write_with_pyarrow(*sys.argv[1:])
