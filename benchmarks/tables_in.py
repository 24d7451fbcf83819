"""`convert --remap` and `--set` on 2 GiB, and on ten times the rows. As a script, it writes their inputs."""

import sys
from pathlib import Path

from benchmarks.harness import Bench, GiB, MiB, ckpt, durable_copy, remove, run, script

_INDEX_BYTES = 9  # for each row of a map


def remap(bench: Bench) -> None:
    """Ten times the rows are narrower, so that they fit where the data lies."""
    source = bench.folder / "table"
    inputs = bench.folder / "inputs"
    out = bench.folder / "out"
    for rows, dim in ((2 * GiB // 512, 128), (20 * GiB // 512, 12)):
        run(script("stock", "make", source, rows, dim))
        run(script("tables_in", inputs, rows, dim))
        name = f"{rows:,} rows of {dim}"
        commands = {
            f"{name}: durable copy": durable_copy(source, out),
            f"{name}: random remap": ckpt("convert", source, out, "--remap", f"t={inputs / 'map.npy'}"),
            f"{name}: shuffled Parquet": ckpt("convert", source, out, "--set", f"t={inputs / 'rows.parquet'}"),
        }
        copy, remapped, from_parquet = bench.race(commands, out)
        ratio = remapped.seconds / copy.seconds
        if dim == 128:
            bench.target(f"{name}, remap, times the copy's time", ratio, at_most=5)
        else:
            bench.note(f"{name}, remap, times the copy's time", ratio)
        beside_index = remapped.peak_mib - rows * _INDEX_BYTES / MiB
        bench.target(f"{name}, remap, peak MiB beside the index", beside_index, at_most=300)
        bench.target(f"{name}, Parquet, peak MiB beside the index", from_parquet.peak_mib - rows / MiB, at_most=300)
        for folder in (source, inputs, out):
            remove(folder)


def _write_inputs(folder: Path, rows: int, dim: int) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    random = np.random.default_rng(0)
    order = random.permutation(rows)
    np.save(folder / "map.npy", order)
    schema = pa.schema({"id": pa.int64(), "embedding": pa.list_(pa.float32(), dim)})
    with pq.ParquetWriter(folder / "rows.parquet", schema, use_dictionary=False, compression="none") as writer:
        for ids in np.array_split(order, 8):
            vectors = pa.FixedSizeListArray.from_arrays(random.random(len(ids) * dim, np.float32), dim)
            writer.write_table(pa.table([ids, vectors], schema=schema))


if __name__ == "__main__":
    _write_inputs(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
