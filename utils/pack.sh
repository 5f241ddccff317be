#!/usr/bin/env bash
# Packs what a GPU machine without LLVM needs, laid out like the checkout:
#
#   utils/pack.sh [--quick] [ARCHIVE]      # by default build/weft.tar.xz
#   tar xf weft.tar.xz && utils/test-gpu.sh && build/bin/weft-bench    # there
#
# --quick leaves out the tests, the fuzzer and the examples' programs.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

quick=false
[[ ${1:-} != --quick ]] || { quick=true && shift; }
archive=$(realpath -m "${1:-$root/build/weft.tar.xz}")
cd "$root"

programs=(weft-opt weft-run weft-bench)
$quick || programs+=(AllTests weft-fuzz example-llama
  $(find examples -maxdepth 1 -name '*.cpp' -printf 'example-%f\n' | sed 's/\.cpp$//'))
targets=("${programs[@]}")
grep -q '^WEFT_BUILD_PYTHON:BOOL=ON' build/CMakeCache.txt && targets+=(WeftPython)
libraries=(lib/libWeft.so)
grep -q '^WEFT_BUILD_ONNX:BOOL=ON' build/CMakeCache.txt && targets+=(WeftONNX) libraries+=(lib/libWeftONNX.so)
cmake --build build --target "${targets[@]}" -j "$(nproc)" >&2

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$stage"/build/{bin,lib}
for file in "${libraries[@]}" "${programs[@]/#/bin/}"; do
  strip -o "$stage/build/$file" "build/$file"
done
# Debian has Google Benchmark only as a shared library.
ldd build/bin/weft-bench | awk '/libbenchmark/ { print $3 }' | xargs -r cp -t "$stage/build/lib"
[[ ! -d build/python/weft ]] || cp -r --parents build/python/weft "$stage"
git ls-files -z bench examples docs notices tests python/tests pyproject.toml utils/test-gpu.sh 'unittests/*.weft' |
  xargs -0 cp --parents -t "$stage"

tar -C "$stage" --exclude __pycache__ -c . | xz -T0 --x86 --lzma2=preset=1 >"$archive"
du -h "$archive"
