"""Hosts with their own disks: four ranks with a folder each, on loopback. So the bytes tell more than the times."""

import json
import os

from benchmarks.buckets import server
from benchmarks.harness import Bench, Measurement, MiB, run, script

HOSTS = 4


def hosts(bench: Bench) -> None:
    """1 GiB, or `CKPT_BENCH_MIB`. Times are those of the call, on the slowest rank."""
    mib = int(os.environ.get("CKPT_BENCH_MIB", "1024"))
    with server():
        output = run(script("hosts_job", bench.folder, bench.repeats, HOSTS, mib)).output
    figures = json.loads(next(line for line in output.splitlines() if line.startswith('{"calls"')))
    got = {name: bench.record(name, Measurement(*pair)) for name, pair in figures["calls"].items()}
    moved = figures["bytes"]
    for name, nbytes in moved.items():
        bench.note(f"{name}, MiB", nbytes / MiB)

    step = moved["a step"]
    pause = got["copies=2: async_save, the pause"].seconds / got["shared disk: async_save, the pause"].seconds
    bench.target("the pause, times that with a shared disk", pause, at_most=1.1)
    sent = moved["copies=2: save, on the disks"] / step - 1
    bench.target("a save's copies, times the step's bytes", sent, at_most=1.01)  # every host has the metadata
    from_afar = moved["copies=2: restart, from peer"] + moved["copies=2: restart, from mirror"]
    bench.target("a restart's bytes from other hosts, times the step's", from_afar / step, at_most=0.001)
    from_peers = moved["copies=2: restart after a loss, from peer"]
    bench.target("after a loss, bytes from peers, times a host's share", from_peers * HOSTS / step, at_most=1.1)
