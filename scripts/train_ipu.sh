#!/usr/bin/env bash
# Usage: scripts/train_ipu.sh REPLICAS [ARGUMENTS OF swin train...]
#
# Trains REPLICAS copies of the config's pipeline on an IPU pod, from one process. That takes
# REPLICAS x the length of IPU.LAYERS_PER_IPU in IPUs, and 64 at most. The global batch grows with
# REPLICAS; lower --accumulation-steps to keep it.
#
#   POPLAR_SDK     the SDK's folder, unless it is enabled already
#   PYTHON         one that has poptorch; default: the active environment's
set -eu
# shellcheck source=scripts/lib/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/lib/common.sh"

take_count replicas "$@"
[ -z "${POPLAR_SDK:-}" ] || [ -n "${POPLAR_SDK_ENABLED:-}" ] || source_first "$POPLAR_SDK/enable"
exec "$PYTHON" "$root/train.py" --device ipu "${@:2}" --opts IPU.NUM_LOCALREPLICA "$1"
