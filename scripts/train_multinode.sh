#!/usr/bin/env bash
# Usage: NODES=2 NODE_RANK=0 MASTER_ADDR=HOST scripts/train_multinode.sh CARDS [ARGUMENTS OF swin train...]
#
# Run it on every node, with that node's NODE_RANK. Node 0 writes the run folder.
#
#   NODES          default 1
#   NODE_RANK      from 0 to NODES - 1 (default 0)
#   MASTER_ADDR    the address of node 0 (default: loopback)
#   MASTER_PORT    the same on every node (default 29500; with one node, a free one)
#
# It reads MAX_RESTARTS, CANN_SET_ENV and PYTHON as train_node.sh does.
set -eu
# shellcheck source=scripts/lib/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/lib/common.sh"

take_count "cards on each node" "$@"
[ "${NODES:-1}" = 1 ] || MASTER_PORT=${MASTER_PORT:-29500}
launch "$1" train.py "${@:2}"
