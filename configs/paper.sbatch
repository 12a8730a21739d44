#!/usr/bin/env bash
# The paper's recipe on 4 nodes of 8 GPUs. From the checkout, on a file system that all the nodes share:
#   sbatch configs/paper.sbatch generator.model=SFT_FOLDER
#SBATCH --job-name=tango
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@900
# That signal comes 15 minutes before the limit, and torchrun waits as long, so the last 170 GiB can be saved.
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_ON_NODE" .venv/bin/torchrun \
  --nnodes="$SLURM_NNODES" --nproc-per-node=gpu --shutdown-timeout=840 \
  --rdzv-backend=c10d --rdzv-endpoint="$first:29400" --rdzv-id="$SLURM_JOB_ID" \
  -m tango_fast train configs/paper.toml "$@"
