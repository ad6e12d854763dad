#!/usr/bin/env bash
# Usage: scripts/train_node.sh CARDS [ARGUMENTS OF swin train...]
#
# Trains with one rank for each of CARDS GPUs or NPUs on this machine, or with CARDS CPU ranks.
# Add --pipeline to split the model over them, or --shard to divide its weights and state.
#
#   MAX_RESTARTS   times to go on from the last checkpoint after a rank fails (default 0)
#   MASTER_PORT    default: a free one, on loopback
#   CANN_SET_ENV   CANN's set_env.sh, if it is not under /usr/local/Ascend
#   PYTHON         default: the active environment's, else the checkout's .venv
set -eu
# shellcheck source=scripts/lib/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/lib/common.sh"

take_count cards "$@"
NODES=1 NODE_RANK=0 launch "$1" train.py "${@:2}"
