"""Times whole processes and records their peak memory. It imports nothing heavy: a child's peak starts at ours."""

import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

MiB = 1 << 20
GiB = 1 << 30
Command = Sequence[object]


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_mib: float
    output: str = ""
    read_mib: float = 0
    user_seconds: float = 0
    written_mib: float = 0

    def __str__(self) -> str:
        return f"{self.seconds:6.2f} s {self.peak_mib:6.0f} MiB"


def ckpt(*args: object) -> Command:
    return [sys.executable, "-m", "ckpt", *args]


def script(module: str, *args: object, sees_gpus: bool = False) -> Command:
    command = [sys.executable, "-W", "ignore", "-m", f"benchmarks.{module}", *args]
    # The jobs for the CPU fork their ranks after the imports, which must therefore not initialize CUDA.
    return command if sees_gpus else ["env", "CUDA_VISIBLE_DEVICES=", *command]


def durable_copy(source: Path, target: Path) -> Command:
    return ["sh", "-c", 'cp -r --reflink=never "$0" "$1" && find "$1" -exec sync {} +', source, target]


def run(command: Command) -> Measurement:
    """The peak is that of the largest process, so for a job of several ranks it is one rank's."""
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.stdout
    output = process.stdout.read()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # its counters go when it is reaped
    seconds = time.perf_counter() - started
    read = bytes_read(process.pid)
    written = _bytes_written(process.pid)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed:\n{output[-3000:]}")
    return Measurement(seconds, usage.ru_maxrss / 1024, output, read / MiB, usage.ru_utime, written / MiB)


def warm_memory(nbytes: int) -> None:
    """A virtual machine hands idle pages back to its host, and whoever touches them next runs up to 5 times as long."""
    touch = f"import mmap; mmap.mmap(-1, {nbytes}, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)"
    run([sys.executable, "-S", "-c", touch])


def bytes_read(process: int | str = "self") -> int:
    return int(Path(f"/proc/{process}/io").read_text().split()[1])


def _bytes_written(process: int) -> int:
    return int(Path(f"/proc/{process}/io").read_text().split()[3])


@contextmanager
def on_disk() -> Iterator[Path]:
    """For data that would not fit into memory."""
    with tempfile.TemporaryDirectory(dir=Path.cwd(), prefix=".bench-") as name:
        yield Path(name)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


@dataclass
class Bench:
    folder: Path
    repeats: int
    figures: dict[str, dict[str, object]] = field(default_factory=dict)
    missed: list[str] = field(default_factory=list)

    def race(
        self,
        commands: dict[str, Command],
        *outputs: Path,
        repeats: int | None = None,
        before: Callable[[], object] = list,
        warm_bytes: int = 6 * GiB,
    ) -> list[Measurement]:
        """Takes turns, so that a slow moment hits all alike. Gives the median time and the largest peak of each."""
        runs: dict[str, list[Measurement]] = {name: [] for name in commands}
        for _ in range(repeats or self.repeats):
            for name, command in commands.items():
                for output in outputs:
                    remove(output)
                before()
                if outputs and warm_bytes:
                    warm_memory(warm_bytes)
                runs[name].append(run(command))
        results = []
        for name, all_runs in runs.items():
            seconds = statistics.median(one.seconds for one in all_runs)
            peak = max(one.peak_mib for one in all_runs)
            results.append(self.record(name, replace(all_runs[-1], seconds=seconds, peak_mib=peak)))
        return results

    def record(self, name: str, measurement: Measurement) -> Measurement:
        self.figures[name] = {"seconds": round(measurement.seconds, 3), "peak_mib": round(measurement.peak_mib)}
        print(f"  {name:<62}{measurement}", flush=True)
        return measurement

    def note(self, name: str, value: float) -> None:
        self.figures[name] = {"value": round(value, 3)}
        print(f"         {name}: {value:.2f}", flush=True)

    def target(self, name: str, value: float, *, at_least: float = -math.inf, at_most: float = math.inf) -> None:
        met = at_least <= value <= at_most
        goal = f">= {at_least:g}" if at_most == math.inf else f"<= {at_most:g}"
        self.figures[name] = {"value": round(value, 3), "target": goal, "met": met}
        if not met:
            self.missed.append(name)
        print(f"  {'met   ' if met else 'MISSED'} {name}: {value:.2f} (target {goal})", flush=True)
