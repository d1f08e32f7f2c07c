# Sourced by demo.sh and test.sh: makes .venv and activates it. Its argument is what pip installs.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

install_debian() {
    local sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    command -v apt-get >/dev/null && $sudo apt-get update -qq &&
        $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}

find_python() {
    local fit='import ensurepip, os, sys, sysconfig
sys.exit(not ((3, 11) <= sys.version_info < (3, 14) and os.path.exists(sysconfig.get_path("include") + "/Python.h")))'
    for python in python3 python3.13 python3.12 python3.11; do
        "$python" -c "$fit" 2>/dev/null && return
    done
    return 1
}

command -v c++ >/dev/null || install_debian g++ || {
    echo "rlkernel needs a C++ compiler: install g++" >&2
    exit 1
}
if [ ! -x .venv/bin/pip ]; then
    find_python || { install_debian python3-venv python3-dev && find_python; } || {
        echo "rlkernel needs Python 3.11 to 3.13, with its venv module and its headers" >&2
        exit 1
    }
    "$python" -m venv .venv
fi
source .venv/bin/activate

stamp=".venv/installed-$(cat pyproject.toml - <<<"$1" | cksum | cut -d' ' -f1)"
if [ ! -e "$stamp" ]; then
    echo "Installing packages into .venv" >&2
    python -c "import torch" 2>/dev/null || pip install --quiet torch==2.13.0 # the release that CI tests
    pip install --quiet --editable "$1"
    touch "$stamp"
fi
