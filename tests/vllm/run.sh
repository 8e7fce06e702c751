#!/usr/bin/env bash
# Tests the wheel's plug-in with a real vLLM, in an environment of its own.
# Usage: run.sh WHEEL UV REQUIREMENT [PYTEST_OPTION...]
set -euo pipefail
wheel=${1:?expected a wheel} uv=${2:?expected the program uv} vllm=${3:?expected a requirement, such as vllm==0.24.0}
shift 3
export VIRTUAL_ENV=$PWD/build/vllm/$vllm
python3 -m venv --without-pip "$VIRTUAL_ENV"

if [[ -e /dev/nvidiactl ]]; then
  "$uv" pip install --quiet "$vllm" pytest
else # without the gigabytes of GPU kernels
  "$uv" pip install --quiet --no-deps "$vllm"
  sed -n 's/^Requires-Dist: //p' "$VIRTUAL_ENV"/lib/*/site-packages/vllm-*/METADATA |
    grep -viE 'extra ==|flashinfer|humming|instanttensor|nvidia|nvtx|PyNvVideo|quack|tilelang|tokenspeed|torchcodec' |
    "$uv" pip install --quiet --requirements - pytest
fi
"$uv" pip install --quiet --reinstall --no-deps "$wheel"
VLLM_CACHE_ROOT=$VIRTUAL_ENV/cache "$VIRTUAL_ENV/bin/python" -m pytest "$(dirname "$0")" "$@"
