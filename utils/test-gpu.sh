#!/usr/bin/env bash
# Runs the tests that use a GPU, plainly and under compute-sanitizer, in pieces
# on all cores. It needs only what pack.sh packs.
#
#   utils/test-gpu.sh [unit] [pytorch] [plain] [memcheck] [racecheck] [synccheck]
#
# No suite means both, and no way of running means all four. Each piece prints a
# line when it ends, and leaves its log in build/gpu-logs/.
set -euo pipefail
cd "$(dirname "$0")/.."

suites=() ways=()
for word; do
  case $word in
  unit | pytorch) suites+=("$word") ;;
  plain | memcheck | racecheck | synccheck) ways+=("$word") ;;
  *) echo "weft: '$word' is none of unit, pytorch, plain, memcheck, racecheck and synccheck" >&2 && exit 2 ;;
  esac
done
((${#suites[@]})) || suites=(unit pytorch)
((${#ways[@]})) || ways=(racecheck memcheck synccheck plain) # The slowest first.

export shards=20 logs=build/gpu-logs
export LD_LIBRARY_PATH=$PWD/build/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} PYTHONPATH=$PWD/build/python
WEFT_CACHE_DIR=$(mktemp -d)
export WEFT_CACHE_DIR
trap 'rm -rf "$WEFT_CACHE_DIR"' EXIT

# run_piece WAY PIECE: a piece is a shard of the unit tests or a Python file.
run_piece() {
  local way=$1 piece=$2 log=$logs/$1-${2##*/}.log command=(build/bin/AllTests)
  # Tests make driver calls fail on purpose.
  local sanitizer=(compute-sanitizer --tool "$way" --error-exitcode 1 --report-api-errors no)
  if [[ $piece == *.py ]]; then
    command=(python3 -m pytest -q -rsfE -k cuda "$piece")
    sanitizer+=(--kernel-name kns=weft_) # Not PyTorch's own kernels.
  fi
  [[ $way == plain ]] || command=("${sanitizer[@]}" "${command[@]}")
  SECONDS=0
  if GTEST_TOTAL_SHARDS=$shards GTEST_SHARD_INDEX=$piece "${command[@]}" >"$log" 2>&1; then
    echo "passed in $SECONDS s: $way $piece"
  else
    echo "FAILED in $SECONDS s: $way $piece, see $log"
    return 1
  fi
}
export -f run_piece

# Without a GPU the tests would skip, and so pass.
build/bin/weft-run examples/rmsnorm.weft --device cuda --check
pieces=()
for suite in "${suites[@]}"; do
  if [[ $suite == unit ]]; then
    pieces+=($(seq 0 $((shards - 1))))
  else
    python3 -c 'import torch; torch.cuda.init()'
    pieces+=(python/tests/test_*.py)
  fi
done

mkdir -p "$logs"
for way in "${ways[@]}"; do
  printf "$way %s\n" "${pieces[@]}"
done | xargs -n 2 -P "$(nproc)" bash -c 'run_piece "$@"' - || exit 1
echo "all $((${#ways[@]} * ${#pieces[@]})) pieces passed"
