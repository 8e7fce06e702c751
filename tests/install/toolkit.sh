#!/usr/bin/env bash
# Configures builds in each way that users name a CUDA toolkit or its GPUs, with no nvcc on PATH. Usage: toolkit.sh
source "$(dirname "$0")/common.sh"
if ! nvcc=$(command -v nvcc); then
  echo "skipped: finding the toolkit, since there is none"
  exit 0
fi
toolkit=$(dirname "$(dirname "$(realpath "$nvcc")")")
ln -s "$toolkit" linked
unset CUDACXX CUDA_HOME CUDA_PATH CUDAARCHS
PATH=$(tr : '\n' <<<"$PATH" | grep -vxF "$(dirname "$nvcc")" | paste -sd :)

# Takes what the build should say of itself, and then variables of the environment.
expect_build() {
  rm -rf build
  quietly env "${@:2}" cmake -S "$checkout" -B build -DFFN_TESTS=OFF -DFFN_BENCH=OFF
  grep -q "ffnkit: building $1" log || fail "with ${*:2}: $(cat log)"
  echo "ok: with ${*:2}, $(grep -o 'building .*' log)"
}
for variable in CUDA_HOME CUDA_PATH; do
  expect_build "with CUDA .* for sm_90$" "$variable=$scratch/linked" CUDAARCHS=90a-real
  grep -q "CMAKE_CUDA_COMPILER:.*=$scratch/linked/" build/CMakeCache.txt || fail "$variable was passed over"
done
expect_build "without CUDA, .* /bin/false could not compile" CUDACXX=/bin/false
if [[ -x /usr/local/cuda/bin/nvcc ]]; then expect_build "with CUDA .* for sm_86, sm_120$" CUDAARCHS="86;120"; fi
