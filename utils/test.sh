#!/usr/bin/env bash
# Installs what is missing, builds everything and runs every test. Tests whose
# tools cannot be installed are skipped, unless CI is set.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
cd "$root"

skip() {
  [[ -z ${CI:-} ]] || exit 1
  say "SKIPPED: $*"
}

install_build_tools
install_cuda || skip "the tests that need ptxas or cuda.h, unless a CUDA toolkit is installed"
python=ON
install_python || python=OFF
onnx=ON
install_onnxruntime || { onnx=OFF && skip "the provider for ONNX Runtime"; }
configure -DWEFT_BUILD_PYTHON=$python -DWEFT_BUILD_ONNX=$onnx
cmake --build build -j "$(nproc)"

# The tests neither use nor fill the user's kernel cache.
WEFT_CACHE_DIR=$(mktemp -d)
export WEFT_CACHE_DIR
trap 'rm -rf "$WEFT_CACHE_DIR"' EXIT

status=0
ctest --preset default -j "$(nproc)" || status=1
grep -hE '^\[  SKIPPED \] [0-9]+ test' build/Testing/Temporary/LastTest.log |
  awk '{ n += $4 } END { if (n) print "SKIPPED: " n " tests, listed in build/Testing/Temporary/LastTest.log" }' || true
if [[ $python == ON ]]; then
  PYTHONPATH=$root/build/python "$prefixes/python/bin/python" -m pytest -q -rsfE || status=1
else
  skip "the tests of the tools, the packages, the manual and the PyTorch backend, which need Python"
fi
exit $status
