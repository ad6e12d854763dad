#!/usr/bin/env bash
# Usage: sbatch --nodes 2 --gpus-per-node 8 scripts/train_slurm.sh CARDS [ARGUMENTS OF swin train...]
#
# Runs train_multinode.sh on every node of a Slurm job. Two minutes before the time limit it saves
# and requeues the job, which then goes on from there. So does a pre-empted job.
#
# It takes whole nodes, for their cores. For a part of one, give sbatch --oversubscribe and
# --cpus-per-task. If an update and a save take longer than two minutes, give it
# --signal=B:USR1@SECONDS.
#SBATCH --exclusive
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

# Since Slurm 22.05, srun does not inherit sbatch's --cpus-per-task.
if [ -n "${SLURM_CPUS_PER_TASK:-}" ]; then
  export SRUN_CPUS_PER_TASK=${SRUN_CPUS_PER_TASK:-$SLURM_CPUS_PER_TASK}
fi
export SLURM_EXPORT_ENV=ALL # or sbatch's --export would keep our variables from the nodes
# srun returns its tasks' highest code, and no rank reports a stop until the save is done.
export SWIN_SAVED_CODE=243

# Whether it was Slurm that stopped the run, and Slurm will not requeue the job by itself.
wants_requeue() {
  local job
  job=$(scontrol show job "$SLURM_JOB_ID" || true)
  if [ -n "$ending" ]; then
    [[ $job == *Reason=TimeLimit* ]] # else cancelled, or pre-empted with no time left
  else
    [[ -n $warned || $job == *PreemptTime=[0-9]* ]] # in a grace time, only the tasks are told
  fi
}

# srun answers SIGTERM by killing its tasks, so the signal goes to them through scancel.
# shellcheck disable=SC2317,SC2329 # the traps call it
stop_tasks() {
  interrupted=1
  [ -n "$asked" ] || { scancel --signal=TERM --quiet "$SLURM_JOB_ID" && asked=1; } || true
}

warned='' ending='' asked=''
trap 'warned=1; stop_tasks' USR1
trap 'ending=1; stop_tasks' TERM HUP INT
# shellcheck disable=SC2016 # each node expands its own number
srun bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' bash "$root/scripts/train_multinode.sh" "$@" &
wait_for $!
asked=1 # there are no tasks left to stop

if [ "$status" -eq "$SWIN_SAVED_CODE" ]; then
  status=143
  if wants_requeue; then
    echo "The run is saved. Requeueing job $SLURM_JOB_ID." >&2
    scontrol requeue "$SLURM_JOB_ID"
  fi
elif [ -n "$warned" ] && [ "$status" -ne 0 ]; then
  echo "error: the run failed, or had not begun to train by the time limit's notice." \
    "The job is not requeued." >&2
fi
exit "$status"
