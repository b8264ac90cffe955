#!/usr/bin/env bash
# Runs the tests, which download no models. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/install.sh" test
pytest --numprocesses auto --maxprocesses 8 --dist worksteal --quiet -rfEs "$@"
