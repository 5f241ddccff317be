# shellcheck shell=bash
# What run.sh, test.sh and .ci/run share: they source this file. Each function
# does nothing when all is there, and says what it installs.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
prefixes=${XDG_CACHE_HOME:-$HOME/.cache}/weft
options=(--log-level=WARNING)

say() { echo "weft: $*" >&2; }
has() { command -v "$1" >/dev/null; }

# Fails if this system has no apt, or its apt lacks one of the packages.
install_apt() {
  has apt-get || return 1
  local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -y)
  for package; do
    dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "installing with apt: ${missing[*]}"
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  "${apt[@]}" update >&2 || say "apt's package lists could not all be updated"
  "${apt[@]}" install --no-install-recommends "${missing[@]}" >&2
}

# install_conda PREFIX FILE PACKAGE...: FILE shows that the prefix is complete.
install_conda() {
  local prefix=$prefixes/$1 file=$2
  shift 2
  [[ -e $prefix/$file ]] && return
  if ! has micromamba && ! install_apt micromamba; then
    say "cannot install $*: micromamba is missing (https://mamba.readthedocs.io)"
    return 1
  fi
  say "installing from conda-forge into $prefix: $*"
  micromamba create -y -q -p "$prefix" --override-channels -c conda-forge "$@" >&2 && return
  rm -rf "$prefix"
  say "cannot install $*"
  return 1
}

install_build_tools() {
  [[ -e $prefixes/llvm/bin/lit ]] ||
    install_apt cmake ninja-build pkg-config clang-22 lld-22 llvm-22-dev llvm-22-tools libclc-22 \
      zlib1g-dev libzstd-dev libboost-context-dev libdlpack-dev libclang-rt-22-dev \
      libgtest-dev libgmock-dev libbenchmark-dev nlohmann-json3-dev ||
    install_conda llvm bin/lit cmake ninja pkg-config {clangxx,clang-tools,compiler-rt,lld,llvmdev}=22 \
      lit zlib zstd libboost-devel dlpack gtest gmock benchmark nlohmann_json || exit 1
  if [[ -e $prefixes/llvm/bin/clang++-22 ]]; then
    export CMAKE_PREFIX_PATH=$prefixes/llvm PATH=$prefixes/llvm/bin:$PATH
    # conda-forge has Boost only as shared libraries, and no libclc.
    options+=(-DBoost_USE_STATIC_LIBS=OFF)
    [[ -e /usr/lib/clc || -e /usr/share/clc || -e /usr/lib64/clc ]] || install_apt libclc-22 ||
      { say "install libclc, for nvptx64--.bc, with this system's package manager" && exit 1; }
  fi
}

# Only the tests use ptxas and cuda.h, and they also try the current DLPack.
install_cuda() {
  install_conda cuda bin/ptxas --no-deps cuda-{nvcc-tools,cudart-dev_linux-64,nvdisasm}=13.0 dlpack
}

install_python() {
  install_conda python bin/onnxruntime_test python=3.12 pytorch-cpu=2.10 numpy networkx nanobind \
    scikit-build-core pytest ruff mypy pip transformers onnx onnxscript 'onnxruntime=1.24=*cpu'
}

# The provider loads in the release whose headers it is built with, and in later
# ones. Only the manual's C++ example links the library.
install_onnxruntime() {
  install_conda onnxruntime lib/libonnxruntime.so 'onnxruntime-cpp=1.24=*cpu'
}

configure() { cmake -S "$root" --preset default "${options[@]}" "$@" >/dev/null; }
