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
((${#suites[@]})) || suites=(pytorch unit)
((${#ways[@]})) || ways=(racecheck memcheck synccheck plain) # The slowest first.

export logs=build/gpu-logs
export LD_LIBRARY_PATH=$PWD/build/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} PYTHONPATH=$PWD/build/python
WEFT_CACHE_DIR=$(mktemp -d)
export WEFT_CACHE_DIR
trap 'rm -rf "$WEFT_CACHE_DIR"' EXIT

# run_piece WAY SUITE SHARD SHARDS
run_piece() {
  local way=$1 suite=$2 shard=$3 shards=$4 log=$logs/$1-$2-$3.log command=(build/bin/AllTests)
  # Tests make driver calls fail on purpose.
  local sanitizer=(compute-sanitizer --tool "$way" --error-exitcode 1 --report-api-errors no)
  if [[ $suite == pytorch ]]; then
    command=(python3 -m pytest python/tests -q -rsfE -k cuda --shard "$shard/$shards")
    [[ $way == plain ]] || command+=(--sanitized)
    # When racecheck is limited to Weft's kernels, it crashes in cuBLAS's 16-bit
    # matmuls. It does so with eager PyTorch alone too.
    [[ $way != racecheck ]] || command+=(-m 'not half_matmul')
    # synccheck can cause an illegal access in a cluster of more than 8 blocks that
    # uses an mbarrier: at once in a large grid, and in a small one when it is
    # launched again. CUDA 13.0's tool does so for a kernel in CUDA C++ too, and
    # 13.2's still does for Weft's.
    [[ $way != synccheck ]] || command+=(-m 'not cluster_of_16')
    sanitizer+=(--kernel-name kns=weft_) # Not PyTorch's own kernels.
  fi
  [[ $way == plain ]] || command=("${sanitizer[@]}" "${command[@]}")
  SECONDS=0
  if GTEST_TOTAL_SHARDS=$shards GTEST_SHARD_INDEX=$shard "${command[@]}" >"$log" 2>&1; then
    echo "passed in $SECONDS s: $way $suite $shard"
  else
    echo "FAILED in $SECONDS s: $way $suite $shard, see $log"
    return 1
  fi
}
export -f run_piece

# Without a GPU the tests would skip, and so pass.
build/bin/weft-run examples/rmsnorm.weft --device cuda --check
[[ ${suites[*]} != *pytorch* ]] || python3 -c 'import torch; torch.cuda.init()'

declare -A shards=([unit]=20 [pytorch]=8)
pieces=()
for way in "${ways[@]}"; do
  for suite in "${suites[@]}"; do
    for ((shard = 0; shard < shards[$suite]; ++shard)); do
      pieces+=("$way $suite $shard ${shards[$suite]}")
    done
  done
done

mkdir -p "$logs"
printf '%s\n' "${pieces[@]}" | xargs -n 4 -P "$(nproc)" bash -c 'run_piece "$@"' - || exit 1
echo "all ${#pieces[@]} pieces passed"
