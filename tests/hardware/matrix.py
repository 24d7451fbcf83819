"""The cases, and how one runs on its ranks."""

import importlib
import json
import time
import traceback
from dataclasses import dataclass, field

import torch.distributed as dist

from samples.local_ranks import RankError, run_ranks


@dataclass(frozen=True)
class Case:
    """`job` names a module of this folder. Only the ranks import it, since it may need TorchRec."""

    job: str
    ranks: int
    options: dict = field(default_factory=dict)


def _torch(**options):
    return Case("torch_job", 2, options)


def _torchrec(**options):
    return Case("torchrec_job", 4 if "strategy" in options else 2, options)


CASES = {
    "ddp": _torch(),
    "fsdp2": _torch(sharded=True),
    "fsdp2-bf16": _torch(sharded=True, dtype="bfloat16"),
    "rowwise-adagrad": _torchrec(),
    "2d": _torchrec(strategy="DEFAULT"),
    "2d-fully-sharded": _torchrec(strategy="FULLY_SHARDED"),
    "2d-our-sharder": _torchrec(strategy="DEFAULT", our_sharder=True),  # DMPCollection takes only Adagrad's state
    "adam": _torchrec(optimizer="ADAM"),
    "partial-rowwise-adam": _torchrec(optimizer="PARTIAL_ROWWISE_ADAM"),
    "lamb": _torchrec(optimizer="LAMB"),
    "counter": _torchrec(counter=True),
    "fp16": _torchrec(data_type="FP16"),
    "uvm": _torchrec(kernel="fused_uvm"),
    "uvm-cache": _torchrec(kernel="fused_uvm_caching"),
    "uvm-cache-adam-our-sharder": _torchrec(kernel="fused_uvm_caching", optimizer="ADAM", our_sharder=True),
    "serving": Case("serving_job", 1, {"place": "cuda"}),
    "serving-host-table": Case("serving_job", 1, {"place": "cpu"}),
}


@dataclass
class Outcome:
    """`failures` has a traceback for each check that has failed, and one under "ranks" if those have."""

    passed: list
    failures: dict
    seconds: float


def run_case(case, folder, *, timeout):
    started = time.monotonic()
    folder.mkdir()
    failures = {}
    try:
        run_ranks(case.ranks, _run_checks, case, folder, timeout=timeout, share_gpu=True)
    except RankError as error:
        is_late = time.monotonic() - started >= timeout
        failures["ranks"] = f"{error}\nThey were stopped after {timeout:.0f} s." if is_late else str(error)
    lines = [line for file in sorted(folder.glob("verdicts-*")) for line in file.read_text().splitlines()]
    verdicts = [json.loads(line) for line in lines]
    for check, error in verdicts:
        if error:
            failures.setdefault(check, error)
    passed = [check for check in dict(verdicts) if check not in failures]
    return Outcome(passed, failures, time.monotonic() - started)


def _run_checks(case, folder):
    """Writes each verdict at once, so that it outlives a later crash or hang."""
    job = importlib.import_module(f"{__package__}.{case.job}")
    file = folder / f"verdicts-{dist.get_rank()}"
    with job.checks(folder, **case.options) as checks, file.open("w", buffering=1) as verdicts:
        for name in checks.NAMES:
            error = None
            try:
                getattr(checks, name)()
            except Exception:
                error = traceback.format_exc()
            print(json.dumps([name, error]), file=verdicts)
