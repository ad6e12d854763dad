#!/usr/bin/env bash
# Usage: scripts/test.sh [ARGUMENTS OF pytest...]
#
# Installs the project and its test tools into .venv, and runs the quick tier of the tests.
# `-m slow` runs the slow tier instead, and `-m ""` runs both.
set -eu
case ${1:-} in -h | --help) sed -n '2,5s/^# \{0,1\}//p' "$0" && exit ;; esac
# shellcheck source=scripts/lib/setup.sh
. "$(dirname "${BASH_SOURCE[0]}")/lib/setup.sh"

set_up .venv "${PYTHON:-python3}" --editable '.[test]'
cd "$root"
exec .venv/bin/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal \
  -m "not slow" "$@"
