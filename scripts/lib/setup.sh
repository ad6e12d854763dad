# shellcheck shell=bash
# Sourced by the scripts that install the project.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

# Prints the sections of setup.cfg that say what to install, without the tools' settings.
install_options() { awk '/^\[/ { wanted = /^\[options/ } wanted' "$root/setup.cfg"; }

# set_up FOLDER PYTHON PIP_ARGUMENTS...
# Makes the environment if need be. Installs only when the arguments or those options are new to it.
set_up() {
  local folder=$root/$1 python=$2 stamp
  shift 2
  stamp=$folder/.installed-$( (echo "$@" && install_options) | cksum | cut -d' ' -f1)
  if [ ! -e "$stamp" ]; then
    echo "Installing into $folder. The first time, this takes a few minutes." >&2
    [ -x "$folder/bin/pip" ] || "$python" -m venv "$folder"
    (cd "$root" && "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@") ||
      return
    touch "$stamp"
  fi
}

# Installs the project into .venv, with the tools of the tests and the linters.
set_up_development() { set_up .venv "${PYTHON:-python3}" --editable '.[test,lint]'; }

# step TITLE: announces the next check, with the time that the script has taken so far.
step() { printf '\n== %s (after %d s)\n' "$1" "$SECONDS"; }
