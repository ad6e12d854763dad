#!/usr/bin/env bash
# Usage: scripts/check_gpu.sh [--cpu] [--out DIR] [--minutes N] [--only PART...] [--models NAME...]
#
# Runs the GPU tests, then the benchmark beside timm, eager and compiled. It goes on after a
# failure, and writes gpu.json, gpu.log and a profile. It installs and downloads nothing.
#
#   --cpu      the same steps at a tiny size, without a GPU; the figures mean nothing
#   --out      where the files go (default: output/check_gpu)
#   --minutes  stop after this long (default: 9.5); what is left counts as failed
#   --only     of tests, benchmark and profile
#   --models   of swin_t and swin_b
#
# Exits with 0 if all passed, 1 if a step failed, and 2 if there is no GPU or a package is missing.
set -eu
# shellcheck source=scripts/lib/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/lib/common.sh"
for argument; do
  case $argument in -h | --help) usage && exit ;; esac
done

export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec "$PYTHON" "$root/benchmarks/gpu.py" "$@"
