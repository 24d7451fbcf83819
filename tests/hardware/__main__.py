"""Runs the cases and the `gpu` benchmark in under 10 minutes, and prints a summary to paste into a report."""

import argparse
import multiprocessing
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from tests.hardware.matrix import CASES, Outcome, run_case

BENCHMARK = "benchmark"
_SECONDS_IN_ALL = 570
_SECONDS_FOR_CASES = 330
_SECONDS_FOR_A_CASE = 150
_SECONDS_WITHOUT_A_GPU = 3600  # CPU ranks take turns on a busy machine, where only a hang should fail
_ROOT = Path(__file__).parents[2]


def main():
    started = time.monotonic()
    names = _chosen_names()
    gpus = torch.cuda.device_count()
    torchrec, has_torchrec = _torchrec()
    skipped = {name: reason for name in names if (reason := _reason_to_skip(name, gpus, has_torchrec))}
    to_run = [name for name in names if name not in skipped]

    # CPU ranks fork once these are imported. The default list needs TorchRec.
    jobs = {f"{__package__}.{CASES[name].job}" for name in to_run if name in CASES}
    multiprocessing.set_forkserver_preload([*jobs, "ckpt.training.calls", "ckpt.training.managing.manager"])

    for_cases, in_all = (_SECONDS_FOR_CASES, _SECONDS_IN_ALL) if gpus else (_SECONDS_WITHOUT_A_GPU,) * 2
    outcomes = _run_cases([name for name in to_run if name != BENCHMARK], gpus, started + for_cases)
    failed = [name for name, outcome in outcomes.items() if outcome.failures]
    lines = [_machine(gpus), f"Python {platform.python_version()}, torch {torch.__version__}, {torchrec}"]
    for name, outcome in outcomes.items():
        lines += _case_lines(name, outcome)
    for reason in dict.fromkeys(skipped.values()):
        lines.append(f"skipped {', '.join(name for name in skipped if skipped[name] == reason)}: {reason}")
    if BENCHMARK in to_run:
        has_finished, figures = _run_benchmark(started + in_all)
        lines += [f"{'ok    ' if has_finished else 'FAILED'} {BENCHMARK}", *figures]
        if not has_finished:
            failed.append(BENCHMARK)
    counts = f"{len(to_run) - len(failed)} passed, {len(failed)} failed, {len(skipped)} skipped"
    print("\n---- summary ----", *lines, f"{counts}, in {time.monotonic() - started:.0f} s", sep="\n")
    return 1 if failed or not to_run else 0


def _chosen_names():
    known = [*CASES, BENCHMARK]
    parser = argparse.ArgumentParser(prog="python -m tests.hardware", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"globs of {', '.join(known)}; default: all")
    parser.add_argument("--skip", action="append", default=[], metavar="NAME", help="a glob to leave out")
    parser.add_argument("--cpu", action="store_true", help="run on CPU ranks")
    args = parser.parse_args()
    for pattern in (*args.names, *args.skip):
        if not any(fnmatchcase(name, pattern) for name in known):
            parser.error(f"there is no case {pattern!r}. Choose from {', '.join(known)}.")
    if args.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. Give --cpu to run the same cases on CPU ranks.")

    def matches(name, patterns):
        return any(fnmatchcase(name, pattern) for pattern in patterns)

    return [name for name in known if matches(name, args.names or ["*"]) and not matches(name, args.skip)]


def _torchrec():
    """Returns TorchRec's and FBGEMM's releases or why they do not import, and whether they do."""
    try:
        import fbgemm_gpu
        import torchrec
    except Exception as error:  # FBGEMM's libraries fail in many ways
        return f"no TorchRec ({_shortened(repr(error))})", False
    releases = [getattr(package, "__version__", "from source") for package in (torchrec, fbgemm_gpu)]
    return "TorchRec {}, FBGEMM {}".format(*releases), True


def _reason_to_skip(name, gpus, has_torchrec):
    case = CASES.get(name)
    if case and case.job == "torch_job":
        return None
    if not has_torchrec:
        return "TorchRec does not import"
    options = case.options if case else {}
    if "optimizer" in options and not gpus and not sys.flags.optimize:
        return "on the CPU, FBGEMM builds that optimizer only under `python -O`"
    if options.get("strategy") == "FULLY_SHARDED":
        from torchrec.distributed import types

        return None if hasattr(types, "ShardingStrategy") else "this TorchRec lacks it"
    return None


def _machine(gpus):
    cores = f"{len(os.sched_getaffinity(0))} cores"
    if not gpus:
        return f"NO GPU: gloo ranks on {cores}"
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return f"{gpus} x {torch.cuda.get_device_name(0)}, {cores}, NCCL {nccl}"


def _run_cases(names, gpus, deadline):
    def run(name):
        seconds_left = deadline - time.monotonic()
        if seconds_left <= 0:
            return Outcome([], {"ranks": "No time was left. Run this case by its name."}, 0)
        outcome = run_case(CASES[name], Path(folder, name), timeout=min(seconds_left, _SECONDS_FOR_A_CASE))
        tracebacks = [f"{name}, {check}: {error}" for check, error in outcome.failures.items()]
        print("\n".join([*tracebacks, _case_lines(name, outcome)[0]]), flush=True)
        return outcome

    # On a GPU, most of a case's time goes into its ranks' imports and connections, so cases run side by side.
    at_once = min(6, max(1, len(os.sched_getaffinity(0)) // 3)) if gpus else 1
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(at_once) as pool:
        return dict(zip(names, pool.map(run, names)))


def _case_lines(name, outcome):
    verdict = "FAILED" if outcome.failures else "ok"
    lines = [f"{verdict:<6} {name:<28}{len(outcome.passed)} checks passed, {outcome.seconds:.0f} s"]
    for check, error in outcome.failures.items():
        lines.append(f"         {check}: {_shortened(error.strip().splitlines()[-1])}")
    return lines


def _run_benchmark(deadline):
    """Returns whether it has finished, and its lines for the summary. A missed target is no failure."""
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))  # a user's job does not have the tests' policy
    has_room = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 10 << 30
    with tempfile.TemporaryDirectory(dir="/dev/shm" if has_room else None) as folder:
        command = [sys.executable, "-m", "benchmarks", "gpu", "--repeats", "1", "--dir", folder]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=_ROOT, start_new_session=True, **pipes) as process:
            try:
                output, _ = process.communicate(timeout=deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                output = "No time was left. Run `make bench ONLY=gpu`."
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)  # with its rank
    print(output, flush=True)
    lines = output.strip().splitlines()
    if process.returncode:
        return False, [f"         {_shortened(line)}" for line in lines[-1:]]
    figures = [line for line in lines if "(target" in line or "save, seconds" in line or "load, seconds" in line]
    return True, [f"         files {'in memory' if has_room else 'on a disk'}", *figures]


def _shortened(text):
    return textwrap.shorten(text, 200)


if __name__ == "__main__":
    sys.exit(main())
