#!/usr/bin/env bash
# Usage: scripts/quickstart.sh [ARGUMENTS OF swin train...]
#
# Installs the project into .venv, and trains a small Swin on the bundled sample.
set -eu
case ${1:-} in -h | --help) sed -n '2,4s/^# \{0,1\}//p' "$0" && exit ;; esac
# shellcheck source=scripts/lib/setup.sh
. "$(dirname "${BASH_SOURCE[0]}")/lib/setup.sh"

set_up .venv "${PYTHON:-python3}" --editable .
exec "$root/.venv/bin/swin" train --cfg quickstart "$@"
