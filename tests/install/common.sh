# shellcheck shell=bash
# Sets $checkout, and moves to an empty folder outside it that is removed on exit.
set -euo pipefail
# shellcheck disable=SC2034 # for the scripts that include this
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
# With these, ccache knows a copy of the sources wherever pip unpacks it. Few of the modules installed are ever imported.
mkdir tmp
export TMPDIR=$scratch/tmp CCACHE_BASEDIR=$scratch PIP_COMPILE=0 PIP_DISABLE_PIP_VERSION_CHECK=1

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# Shows a command's output only if it fails.
quietly() { "$@" >"$scratch/log" 2>&1 || { cat "$scratch/log" && fail "$*"; }; }

# Every example here computes the MLP of examples/mlp.c.
expect_mlp() {
  local what=$1 output
  output=$("${@:2}") || fail "$what: ${*:2}"
  [[ $output == "y = -1.3956 7.0464" ]] || fail "$what printed: $output"
  echo "ok: $what"
}
