#!/usr/bin/env bash
# Usage: scripts/eval_node.sh CARDS --checkpoint FILE [ARGUMENTS OF swin eval...]
#
# Shares an evaluation among CARDS GPUs, NPUs or CPU ranks on this machine.
# It reads MASTER_PORT, CANN_SET_ENV and PYTHON as train_node.sh does.
set -eu
# shellcheck source=scripts/lib/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/lib/common.sh"

take_count cards "$@"
NODES=1 NODE_RANK=0 launch "$1" eval.py "${@:2}"
