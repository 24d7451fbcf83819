"""`python -m benchmarks [NAME...] [--dir FOLDER] [--repeats N] [--json FILE]`"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import buckets, hosts, link, live, offline, planning, runs, scale, tables_in, tables_out
from benchmarks.harness import Bench

BENCHMARKS: dict[str, Callable[[Bench], None]] = {
    "reshard": offline.reshard,
    "link": link.link,
    "convert": offline.convert,
    "export": offline.export,
    "tables_out": tables_out.tables_out,
    "tables_in": tables_in.remap,
    "stats": tables_out.stats,
    "collisions": offline.collisions,
    "dynamic": offline.dynamic,
    "tables": scale.tables,
    "plans": scale.plans,
    "planning": planning.planning,
    "ranks": scale.ranks,
    "size": scale.size,
    "shapes": scale.shapes,
    "small": scale.small,
    "startup": scale.startup,
    "prune": runs.prune,
    "sync": runs.sync,
    "s3": buckets.s3,
    "azure": buckets.azure,
    "latency": buckets.latency,
    "training": live.training,
    "checks": live.checks,
    "gpu": live.gpu,
    "deltas": live.deltas,
    "chain": live.chain,
    "deltas_s3": live.deltas_s3,
    "update": live.update,
    "hosts": hosts.hosts,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; default: all")
    # Memory-backed files measure the software. A disk mostly measures the disk.
    parser.add_argument("--dir", default="/dev/shm" if os.path.isdir("/dev/shm") else None, help="for the data")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="a file of figures to update")
    args = parser.parse_args()
    unknown = set(args.names) - set(BENCHMARKS)
    if unknown:
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    missed = []
    for name in args.names or BENCHMARKS:
        print(name, flush=True)
        with tempfile.TemporaryDirectory(dir=args.dir) as folder:
            bench = Bench(Path(folder), args.repeats)
            BENCHMARKS[name](bench)
        missed += bench.missed
        if args.json:
            known = json.loads(args.json.read_text()) if args.json.exists() else {}
            args.json.write_text(json.dumps({**known, name: bench.figures}, indent=1) + "\n")
    print(f"missed: {'; '.join(missed)}" if missed else "every target is met")


if __name__ == "__main__":
    main()
