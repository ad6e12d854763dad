#!/usr/bin/env bash
# Usage: scripts/check_release.sh
#
# Runs every check that a release needs: .ci/run, and then the long matrices of tests, the GPU's dry
# run, the published weights, the released torch-npu and the oldest libraries that setup.cfg allows.
# It installs what it needs.
set -euo pipefail
case ${1:-} in -h | --help) sed -n '2,6s/^# \{0,1\}//p' "$0" && exit ;; esac
# shellcheck source=scripts/lib/setup.sh
. "$(dirname "${BASH_SOURCE[0]}")/lib/setup.sh"
cd "$root"

# Many tests start a Python of their own, and each would compile the whole package again.
unset PYTHONDONTWRITEBYTECODE

bash .ci/run

step "The long matrices of tests"
scripts/test.sh -m release --durations=25

step "The GPU check without a GPU, and the Triton kernels compiled for the A100 and H100"
# Side by side, as each keeps one core busy for most of its time.
PYTHON=$root/.venv/bin/python scripts/check_gpu.sh --cpu --minutes 20 &
status=0
.venv/bin/python -m pytest -q tests/gpu/binaries.py || status=$?
wait $!
[ "$status" -eq 0 ]

step "Published weights against transformers; skipped where the hub cannot be reached"
HF_HUB_OFFLINE=0 .venv/bin/python -m pytest -q -rs tests/weights/published.py

step "The released torch-npu, over empty CANN libraries"
set_up .venv-npu python3 torch==2.13.0 torch-npu==2.13.0 \
  ftfy jinja2 numpy pillow pyarrow pytest pyyaml rich yacs
TORCH_DEVICE_BACKEND_AUTOLOAD=0 .venv-npu/bin/python -m pytest -q tests/backends/released_torch_npu.py

step "The lower bound of every requirement, on Python 3.8"
oldest=()
while IFS= read -r requirement; do
  oldest+=("${requirement/>=/==}")
done < <(awk '/^[^ ]/ { wanted = /^install_requires/; next } wanted && NF { $1 = $1; print }' setup.cfg)
set_up .venv-oldest .venv-py38/bin/python "${oldest[@]}" pytest
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
.venv-oldest/bin/python -m swin train --cfg quickstart --output "$scratch" --max-steps 3 \
  --opts AUG.AUTO_AUGMENT rand-m9-mstd0.5-inc1
.venv-oldest/bin/python -m pytest -q tests/cli tests/stored

step "Ready to release"
