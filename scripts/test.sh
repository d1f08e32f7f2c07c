#!/usr/bin/env bash
# Sets up, then runs the tests. Those that need a GPU are skipped without one. Arguments go to pytest.
source "$(dirname "$0")/setup.sh" '.[dev]'
command -v chromium >/dev/null || install_debian chromium || echo "No Chromium: the report's browser tests are skipped" >&2
exec pytest "$@"
