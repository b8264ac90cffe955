#!/usr/bin/env bash
# Sourced by the other scripts: installs the checkout into .venv and activates it.
# Usage: source scripts/install.sh [EXTRAS]
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

is_supported_python() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))'; }
if [ ! -f .venv/bin/activate ]; then
  is_supported_python "${PYTHON:-python3}" || {
    echo "pareto-align needs Python 3.15 or newer. Set PYTHON to one." >&2
    exit 2
  }
  "${PYTHON:-python3}" -m venv .venv
fi
is_supported_python .venv/bin/python || {
  echo "pareto-align needs Python 3.15 or newer, and .venv has an older one. Delete .venv." >&2
  exit 2
}
source .venv/bin/activate

echo "Installing into .venv; the first time takes a few minutes." >&2
# Python compiles only the imported modules, once. pip would compile them all.
unset PYTHONDONTWRITEBYTECODE
python -m pip install --quiet --no-compile --editable ".${1:+[$1]}"
