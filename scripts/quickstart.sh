#!/usr/bin/env bash
# Trains the quickstart's front and prints the report's path. Arguments override config keys.
set -euo pipefail
source "$(dirname "$0")/install.sh" ""
align train quickstart "$@"
