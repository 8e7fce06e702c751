#!/usr/bin/env bash
# Tests the back end inside llama.cpp. Usage: run.sh FOLDER, which `make test-llama` has filled.
set -euo pipefail
folder=$(realpath "${1:?expected a build folder}")
programs=$folder/llama.cpp/bin
backend=$folder/libggml-ffnkit.so
log=$folder/log

fail() {
  tail -n 40 "$log"
  echo "FAILED: $1"
  exit 1
}

expect() { grep -aqE "$1" "$log" || fail "expected '$1'"; }

cc -std=c11 -Wall -Wextra -Werror -rdynamic -isystem "$folder/fetched/llama.cpp/ggml/include" "$(dirname "$0")/graphs.c" \
  -L"$programs" -lggml -lggml-base -lm -Wl,-rpath,"$programs" -o "$programs/graphs"
"$programs/graphs" "$backend" >"$log" 2>&1 || fail "a graph differs from ggml's"
expect "^ffnkit: not used, because it was built for ggml .* and this is .*0123abc"
grep "graphs agree" "$log"

# The small cases, in every format. All of them take many minutes.
export GGML_BACKEND_PATH=$backend
test_operations() {
  "$programs/test-backend-ops" -b ffnkit -o "$1" -p "$2" >"$log" 2>&1 || fail "$1"
  expect "^ *[1-9][0-9]*/[0-9]+ tests passed"
  echo "$1:$(grep -a "tests passed" "$log")"
}
test_operations MUL_MAT 'm=16,.*,k=256,'
test_operations MUL_MAT_ID 'm=65,'
test_operations REGLU,GEGLU,GEGLU_ERF,GEGLU_QUICK,SWIGLU,SWIGLU_OAI,SWIGLU_CLAMP 'ne_a=.128,2,2,2.'

"$programs/llama-simple" -m "$folder/smollm2.gguf" -n 4 "The capital of France is" >"$log" 2>&1 || fail "generating"
expect "ffnkit compute buffer"
expect "The capital of France is Paris"
echo "ok: SmolLM2 generates"
