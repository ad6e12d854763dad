#!/usr/bin/env bash
# Usage: scripts/test.sh [ARGUMENTS OF pytest...]
#
# Installs the project, its test tools and its linters into .venv, and runs the quick tests.
# `-m slow` runs the slow tier instead, `-m release` the long matrices, and `-m ""` every test.
set -eu
case ${1:-} in -h | --help) sed -n '2,5s/^# \{0,1\}//p' "$0" && exit ;; esac
# shellcheck source=scripts/lib/setup.sh
. "$(dirname "${BASH_SOURCE[0]}")/lib/setup.sh"

set_up_development
cd "$root"
exec .venv/bin/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal \
  -m "not slow and not release" "$@"
