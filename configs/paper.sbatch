#!/usr/bin/env bash
# The paper's recipe on 4 nodes of 8 GPUs. Submit it from the checkout, on a file system that all the nodes share:
#   sbatch configs/paper.sbatch generator.model=SFT_FOLDER
#   sbatch --nodes=2 configs/paper.sbatch paper_fast generator.model=SFT_FOLDER   # another size, and another config
# After a failure, preemption or the time limit, the job requeues itself and resumes. docs/cluster.md has the rules.
#SBATCH --job-name=tango
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@900
set -euo pipefail

warning_seconds=900 # As in --signal above. The ranks have this long before the time limit to save 170 GiB.
max_requeues=${TANGO_MAX_REQUEUES:-5}
requeues=${SLURM_RESTART_COUNT:-0}
if [[ $# -eq 0 || $1 == *=* || $1 == -* ]]; then
  set -- configs/paper.toml "$@"
fi

job_field() {
  scontrol show job "$SLURM_JOB_ID" | sed -n "s/^\(.* \)\?$1=\([^ ]*\).*/\2/p" | sed -n 1p
}

is_out_of_time() {
  local end
  [[ $(job_field PreemptTime) == [0-9]* ]] && return
  end=$(date -d "$(job_field EndTime)" +%s 2>/dev/null) || return # A job without a time limit has no end.
  ((end - $(date +%s) <= warning_seconds + 60))                   # Slurm may send its signal a minute early.
}

may_requeue() {
  # A job that was cancelled is no longer running, and neither is one that Slurm is requeueing by itself.
  [[ $(job_field JobState) == RUNNING && ! -e $TANGO_REQUEUE_DIR/stop ]] || return
  case $1 in
  0 | 2 | 129 | 130) false ;;
  143) [[ -e $TANGO_REQUEUE_DIR/restart ]] || is_out_of_time ;;
  *) true ;;
  esac
}

echo "attempt $((requeues + 1)) of at most $((max_requeues + 1)), on $SLURM_JOB_NODELIST, at $(date -Iseconds)"
if ((requeues >= max_requeues)); then
  scontrol update JobId="$SLURM_JOB_ID" Requeue=0 # The limit also covers Slurm's own requeues.
fi

# A rank leaves a file named `stop` here when another attempt would only fail in the same way.
TANGO_REQUEUE_DIR=$(mktemp -d "$PWD/.tango-job-$SLURM_JOB_ID-XXXX")
trap 'rm -rf "$TANGO_REQUEUE_DIR"' EXIT
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_ADDR=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
export TANGO_REQUEUE_DIR MASTER_ADDR MASTER_PORT=${MASTER_PORT:-29400}

# srun starts the ranks itself, since torchrun would report every exit status as 1. When one rank fails, the others
# need a moment to name it, and then exit by themselves; --wait ends any that cannot.
status=0
trap : TERM # Slurm would take this script's death for the end of the job, while the ranks are still saving.
# shellcheck disable=SC2016
srun --kill-on-bad-exit=0 --wait=75 --cpu-bind=none bash -c '
  export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID
  export LOCAL_WORLD_SIZE=$((SLURM_NTASKS / SLURM_NNODES))
  exec "$@"' rank "${TANGO_PYTHON:-.venv/bin/python}" -m tango_fast train "$@" || status=$?

if may_requeue "$status"; then
  if ((requeues < max_requeues)); then
    echo "the ranks exited with status $status, so the job is requeued"
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "the ranks exited with status $status, but the job has been requeued $requeues times: submit it again to go on"
  fi
fi
exit "$status"
