#!/usr/bin/env bash
# Installs what is missing, builds the tools and runs weft-run with the given
# arguments. Without any, it runs an example and checks the result.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

install_build_tools
[[ -e $root/build/build.ninja ]] || configure
cmake --build "$root/build" --target weft-run weft-opt weft-bench -- -j "$(nproc)" >&2
(($#)) || set -- "$root/examples/rmsnorm.weft" --check
exec "$root/build/bin/weft-run" "$@"
