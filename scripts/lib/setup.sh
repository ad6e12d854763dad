# shellcheck shell=bash
# Sourced by the scripts that install the project.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

# set_up FOLDER PYTHON PIP_ARGUMENTS...
# Makes the environment if need be. Installs only when the arguments or setup.cfg are new to it.
set_up() {
  local folder=$root/$1 python=$2 stamp
  shift 2
  stamp=$folder/.installed-$( (echo "$@" && cat "$root/setup.cfg") | cksum | cut -d' ' -f1)
  if [ ! -e "$stamp" ]; then
    echo "Installing into $folder. The first time, this takes a few minutes." >&2
    [ -x "$folder/bin/pip" ] || "$python" -m venv "$folder"
    (cd "$root" && "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@")
    touch "$stamp"
  fi
}
