"""Three hosts train with no shared disk. One dies and loses its disk, and the other two finish with the right values.

python -m samples.lost_host runs/hosts

Each host is a torchrun agent on this machine, with a folder of its own. On a cluster, run `agent_command` on each.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import ckpt
from samples.local_stores import free_ports

ROWS = 30_000
STEPS = 40
BATCH_SIZE = 96  # of all ranks together, so that the result does not depend on their number
HOSTS = 3


def ids_of(step: int) -> Any:
    return np.random.default_rng(step).integers(ROWS, size=BATCH_SIZE)


def build() -> Any:
    """Returns a row-wise table that starts at zero, and in which each lookup takes exactly 1 from its row."""
    # Only the workers need these, and they take seconds to import.
    import torch
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
    from torchrec.distributed import DistributedModelParallel, comm_ops, sharding_plan
    from torchrec.distributed.types import ShardingPlan

    comm_ops.set_gradient_division(False)
    table = EmbeddingBagConfig(ROWS, 16, "item", feature_names=["item"], init_fn=torch.nn.init.zeros_)
    bags = EmbeddingBagCollection([table], device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.SGD, bags.parameters(), {"lr": 1})
    plan = sharding_plan.construct_module_sharding_plan(bags, {"item": sharding_plan.row_wise()}, device_type="cpu")
    return DistributedModelParallel(bags, device=torch.device("cpu"), plan=ShardingPlan({"": plan}))


def train(root: Path, die_at: int | None) -> None:
    """One worker. torchrun starts it afresh whenever a host comes or goes."""
    import torch
    import torch.distributed as dist
    from torchrec import KeyedJaggedTensor

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    model = build()
    state = {"model": model, "optim": model.fused_optimizer}
    with ckpt.CheckpointManager(root, copies=2, max_to_keep=2, save_every=10) as manager:
        done = manager.load(state) or 0
        if rank == 0:
            origins = f", with these bytes: {manager.report.bytes_from}" if done and manager.report else ""
            print(f"starting after step {done} on {world_size} hosts{origins}", flush=True)
        for step in range(done + 1, STEPS + 1):
            ids = torch.from_numpy(ids_of(step)[rank::world_size].copy())
            model(KeyedJaggedTensor(["item"], ids, lengths=torch.ones_like(ids))).values().sum().backward()
            if manager.should_save(step):
                manager.async_save(step, state)
            if step == die_at:  # as in a power cut: the agent first, so that it tells nobody
                os.kill(os.getppid(), signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


def agent_command(root: Path, port: int, is_first: bool) -> list[str]:
    """The first agent holds the rendezvous. A job that must outlive any host keeps that elsewhere."""
    options = f"--nnodes 2:{HOSTS} --nproc-per-node 1 --max-restarts 3 --local-addr 127.0.0.1"
    rendezvous = f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --rdzv-id sample"
    patience = f"--rdzv-conf is_host={int(is_first)},last_call_timeout=8,keep_alive_interval=2"
    torchrun = [sys.executable, "-m", "torch.distributed.run", *f"{options} {rendezvous} {patience}".split()]
    return [*torchrun, "-m", "samples.lost_host", str(root), "--worker"]


def run_job(roots: list[Path]) -> None:
    """Runs an agent for each root. The last one dies in step 25, and its root is deleted."""
    (port,) = free_ports(1)
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        # Otherwise restarted workers may find the addresses of the earlier ones in the agents' store.
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    with ExitStack() as stack:
        agents = []
        for root in roots:
            command = agent_command(root, port, is_first=root == roots[0])
            if root == roots[-1]:
                command += ["--die-at", "25"]
            log = stack.enter_context(root.with_suffix(".log").open("w"))
            agents.append(stack.enter_context(subprocess.Popen(command, env=environment, stderr=log)))
            stack.callback(agents[-1].terminate)
        *survivors, lost = agents
        if lost.wait(timeout=300) == -signal.SIGKILL:
            shutil.rmtree(roots[-1])
            print(f"{roots[-1].name} is dead, and its disk is gone", flush=True)
            if not any(agent.wait(timeout=300) for agent in survivors):
                return
    sys.exit(f"The job has failed. See the logs in {roots[0].parent}.")


def check(roots: list[Path], joined: Path) -> None:
    """Joins the hosts' parts, as `ckpt sync ROOT DST` on each would, and compares the table with a count of the ids."""
    for root in roots:
        ckpt.sync(root, joined)
    table = ckpt.open(joined / f"step-{STEPS}")["item"][:]
    lookups = np.bincount(np.concatenate([ids_of(step) for step in range(1, STEPS + 1)]), minlength=ROWS)
    if not (table == -lookups[:, None]).all():
        sys.exit("The table is wrong.")
    print(f"step {STEPS} has each of the {lookups.sum():,} lookups exactly once")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--worker", action="store_true", help="be one host's worker, with the folder as its root")
    parser.add_argument("--die-at", type=int, metavar="STEP", help="kill the worker and its agent in this step")
    args = parser.parse_args()
    if args.worker:
        train(args.folder, args.die_at)
        return
    if args.folder.exists():
        parser.error(f"{args.folder} exists. Give a new folder.")
    args.folder.mkdir(parents=True)
    roots = [args.folder / f"host-{host}" for host in range(HOSTS)]
    run_job(roots)
    check(roots[:-1], args.folder / "joined")


if __name__ == "__main__":
    main()
