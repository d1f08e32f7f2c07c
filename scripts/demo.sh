#!/usr/bin/env bash
# Sets up, then collects on the CPU from recorded replies. Needs no key and no GPU. Arguments go to `collect`.
source "$(dirname "$0")/setup.sh" .
exec rlkernel collect experiment=demo "$@"
