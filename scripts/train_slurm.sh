#!/usr/bin/env bash
# Usage: sbatch --nodes 2 --gpus-per-node 8 scripts/train_slurm.sh CARDS [ARGUMENTS OF swin train...]
#
# Runs train_multinode.sh on every node of a Slurm job. Two minutes before the time limit it saves
# and requeues the job, which then goes on from there. So does a pre-empted job.
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -eu
scripts=$(dirname "${BASH_SOURCE[0]}")
if [ ! -e "$scripts/lib/common.sh" ]; then # sbatch runs a copy
  scripts=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's|^ *Command=\(.*\)/train_slurm\.sh.*|\1|p')
fi
# shellcheck source=scripts/lib/common.sh
. "$scripts/lib/common.sh"

take_count "cards on each node" "$@"
if [ -z "${SLURM_JOB_ID:-}" ]; then
  echo "error: this is not a Slurm job. Submit the script with sbatch; see --help." >&2
  exit 2
fi
export NODES=$SLURM_JOB_NUM_NODES
if [ "$NODES" != 1 ]; then
  MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
  export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$(free_port)} # this script runs on that first node
fi

# srun answers SIGTERM by killing its tasks, so the signal goes to them through scancel.
requeues=''
trap 'interrupted=1 requeues=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap 'interrupted=1; scancel --signal=TERM "$SLURM_JOB_ID"' TERM INT
# shellcheck disable=SC2016 # each node expands its own number
srun bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' bash "$root/scripts/train_multinode.sh" "$@" &
wait_for $!
if [ -n "$requeues" ] && [ "$status" -ne 0 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
