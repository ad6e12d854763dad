# shellcheck shell=bash
# Sourced by the launch scripts.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

# $PYTHON, else that of the active environment, else the checkout's own.
if [ -z "${PYTHON:-}" ]; then
  PYTHON=python3
  if [ -z "${VIRTUAL_ENV:-}${CONDA_PREFIX:-}" ] && [ -x "$root/.venv/bin/python" ]; then
    PYTHON=$root/.venv/bin/python
  fi
fi

# Prints the comment at the top of the running script.
usage() { sed -n '2,/^[^#]/{/^#SBATCH/d;s/^# \{0,1\}//p;}' "$0"; }

# take_count WHAT ARGUMENTS...: answers --help, and checks that the first argument is a count.
take_count() {
  local what=$1 argument
  shift
  for argument; do
    case $argument in -h | --help) usage && exit 0 ;; esac
  done
  case ${1:-} in
    '' | 0* | *[!0-9]*)
      echo "error: the first argument is '${1:-}'; it must be the number of $what. See --help." >&2
      exit 2
      ;;
  esac
}

# Sources the first of a vendor's scripts that exists. They read unset variables, and our arguments.
source_first() {
  local script
  for script; do
    if [ -f "$script" ]; then
      set +eu --
      # shellcheck disable=SC1090
      . "$script"
      set -eu
      return
    fi
  done
}

free_port() {
  "$PYTHON" -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

# wait_for PID: sets $status. A trapped signal ends `wait` early, so it may take several.
wait_for() {
  while :; do
    interrupted='' status=0
    wait "$1" || status=$?
    [ -n "$interrupted" ] || return 0
  done
}

# What Ascend advises for training. Only torch_npu reads these, so they do no harm elsewhere.
advise_npu() {
  export TASK_QUEUE_ENABLE=${TASK_QUEUE_ENABLE-2} CPU_AFFINITY_CONF=${CPU_AFFINITY_CONF-2}
  if [ -z "${PYTORCH_ALLOC_CONF+set}" ]; then # torch_npu refuses to start with both
    export PYTORCH_NPU_ALLOC_CONF=${PYTORCH_NPU_ALLOC_CONF-expandable_segments:True}
  fi
}

# launch CARDS PROGRAM ARGUMENTS...: runs train.py or eval.py under torchrun, and exits as it did.
launch() {
  local cards=$1 program=$2 torchrun stopped_with='' ranks_code
  shift 2
  source_first "${CANN_SET_ENV:-}" /usr/local/Ascend/{cann,ascend-toolkit}/set_env.sh
  advise_npu
  export TORCH_DEVICE_BACKEND_AUTOLOAD=0 # torchrun imports torch too, and needs no NPU
  SWIN_EXIT_CODE_FILE=$(mktemp)
  export SWIN_EXIT_CODE_FILE
  trap 'rm -f "$SWIN_EXIT_CODE_FILE"' EXIT

  # In a process group of its own, torchrun gets each Ctrl-C once: from us.
  set -m
  (
    trap '' USR1 # it would kill torchrun; the ranks install their own handler
    exec "$PYTHON" "$root/scripts/lib/patient_torchrun.py" --nproc-per-node "$cards" \
      --nnodes "${NODES:-1}" --node-rank "${NODE_RANK:-0}" --max-restarts "${MAX_RESTARTS:-0}" \
      --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-$(free_port)}" \
      "$root/$program" "$@" </dev/null
  ) &
  torchrun=$!
  set +m

  trap 'interrupted=1; pkill -USR1 -P "$torchrun" || true' USR1
  trap 'interrupted=1 stopped_with=143; kill -TERM "$torchrun" 2>/dev/null || true' TERM HUP
  trap 'interrupted=1
    if [ -n "$stopped_with" ]; then pkill -KILL -P "$torchrun"; else kill -INT "$torchrun"; fi || true
    stopped_with=130' INT
  wait_for "$torchrun"

  [ "$status" -ne 0 ] || exit 0
  ranks_code=$(grep -v '^0$' "$SWIN_EXIT_CODE_FILE" | tail -n 1 || true)
  # train_slurm.sh must tell ranks that stopped in order from ones that the signal killed.
  [ "$ranks_code" != 143 ] || exit "${SWIN_SAVED_CODE:-143}"
  exit "${ranks_code:-${stopped_with:-1}}"
}
