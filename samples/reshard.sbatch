#!/bin/bash
# Reshards on a Slurm cluster:
#   sbatch samples/reshard.sbatch s3://bucket/step-100 s3://bucket/for-512 --world-size 512
# A worker that dies is restarted by torchrun, and a preempted job is requeued. Both go on from the finished units.
#SBATCH --job-name=ckpt-reshard
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --requeue
set -euo pipefail

head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${WORKERS_PER_NODE:-8}" --max-restarts 3 \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head_node:${RDZV_PORT:-29500}" \
  -m ckpt reshard "$@" --engine torchrun --resume
