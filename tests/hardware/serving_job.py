"""Serves a model from the rank's device. The same model on the CPU is the reference."""

from contextlib import contextmanager

import torch
from torchrec.distributed import sharding_plan as sp
from torchrec.distributed.types import ShardingEnv

import ckpt
from samples import serve, toy
from tests.hardware.checks import rank_device


@contextmanager
def checks(folder, **options):
    yield ServingChecks(folder, **options)


class ServingChecks:
    """`place` is that of one table. The other is placed on the GPU."""

    NAMES = ("load_model", "update_model")

    def __init__(self, folder, *, place):
        self._folder = folder
        self._place = place
        self._device = rank_device()
        self._served = None
        for name in ("first", "second"):
            ckpt.save(folder / name, {"model": toy.Model("cpu")})

    def load_model(self):
        plan = serve.plan_for(toy.Model(), "cuda", user=sp.table_wise(0, self._place), item=sp.table_wise(0, "cuda"))
        env = {kind: ShardingEnv.from_local(1, 0) for kind in ("cpu", "cuda")}
        self._served = ckpt.serving.load_model(toy.Model(), self._folder / "first", plan=plan, env=env)
        self._expect("first")

    def update_model(self):
        ckpt.serving.update_model(self._served, self._folder / "second")
        self._expect("second")

    def _expect(self, name):
        got = self._served(toy.batch(0, self._device)).cpu()
        reference = ckpt.serving.load_model(toy.Model(), self._folder / name, device="cpu")
        torch.testing.assert_close(got, reference(toy.batch(0, "cpu")))
