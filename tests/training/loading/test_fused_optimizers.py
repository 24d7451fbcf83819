"""Fused Adam, partial row-wise Adam and LAMB, on TorchRec's real state.

FBGEMM refuses them on the CPU only through an `assert`, so the ranks run under `python -O`. They cannot train there,
and fill the state by hand. They also cannot assert, and leave what they have found in a file for the test to judge.
"""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ckpt
import converters
from tests import jobs
from tests.jobs import Spec

KINDS = ("adam", "partial_rowwise_adam", "lamb")
SAVING = Spec(2, sharding={"cw": (16, 16), "tiny": (8,)})
LOADING = Spec(3, sharding={"cw": (16, 16), "tiny": (8,), "rw": (16,), "tw": "row_wise"})


def kernels(model):
    lookups = model.module.sparse._lookups
    return [kernel.emb_module for lookup in lookups for kernel in getattr(lookup, "_emb_modules", [])]


def fused_kernels(model):
    return [kernel for kernel in kernels(model) if hasattr(kernel, "split_optimizer_states")]


def save(spec, folder):
    truths = {}
    for kind in KINDS:
        model, optimizer = jobs.build(replace(spec, fused=kind))
        torch.manual_seed(dist.get_rank())
        for kernel in fused_kernels(model):
            kernel.set_optimizer_step(7)
            for state in kernel.split_optimizer_states():
                for tensor in state:
                    tensor.uniform_()
        ckpt.save(folder / kind, {"model": model, "optim": optimizer})
        truths[kind] = jobs.truth(model, optimizer)
    return truths


def load(spec, folder):
    found = {}
    for kind in KINDS:
        model, optimizer = jobs.build(replace(spec, fused=kind), seed=1)
        ckpt.load(folder / kind, {"model": model, "optim": optimizer})
        found[kind, "ours"] = jobs.truth(model, optimizer)
        found[kind, "steps"] = {int(kernel.iter.item()) for kernel in fused_kernels(model)}

        if dist.get_rank() == 0:
            ckpt.save_plan(model, folder / "plan.json")
            converters.reshard(folder / kind, folder / f"{kind}-3", ckpt.Topology(3), plan=folder / "plan.json")
        dist.barrier()
        found[kind, "stock"] = jobs.stock_load(replace(spec, fused=kind), folder / f"{kind}-3")
    return found


@pytest.mark.slow
@pytest.mark.long
def test_their_state_moves_to_another_plan(tmp_path):
    script = f"from {__name__} import main; main({str(tmp_path)!r})"
    done = subprocess.run([sys.executable, "-O", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    saved, found = torch.load(tmp_path / "found.pt", weights_only=False)
    for kind in KINDS:
        assert saved[kind]["cw.momentum1"].all() and saved[kind]["cw.momentum2"].all()
        torch.testing.assert_close(found[kind, "ours"], saved[kind], rtol=0, atol=0)
        torch.testing.assert_close(found[kind, "stock"], saved[kind], rtol=0, atol=0)
        assert found[kind, "steps"] == {7}


def main(folder):
    folder = Path(folder)
    torch.save((SAVING.run(save, folder)[0], LOADING.run(load, folder)[0]), folder / "found.pt")
