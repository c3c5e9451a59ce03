#!/usr/bin/env bash
# Watches and tunes a job on several nodes:  sbatch examples/train.slurm train.py --epochs 90
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
set -euo pipefail

first_node="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"

# `ddp-bench run` goes inside srun, so that each node has one.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" ddp-bench run --tune -- \
    torchrun --nnodes="$SLURM_NNODES" --nproc-per-node="$SLURM_GPUS_PER_NODE" \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
    "$@"
