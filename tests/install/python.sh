#!/usr/bin/env bash
# Installs the package in each way that a new user would, and runs the README's examples. It takes the last commit.
# Usage: python.sh WHEEL PYTHON_WITH_THE_NEWEST_TORCH
wheel=$(realpath "${1:?expected a wheel}")
newest=$(realpath --no-symlinks "${2:?expected a Python that has torch}")
source "$(dirname "$0")/common.sh"
cp "$checkout/tests/install/mlp.py" .
quietly git clone "$checkout" clone

with_numpy_alone() {
  quietly python3 -m venv "$1"
  quietly "$1/bin/pip" install numpy "$2"
  expect_mlp "$1, with NumPy alone" "$1/bin/python" mlp.py numpy
  quietly "$1/bin/ffnkit" info
}
with_numpy_alone wheel "$wheel"
with_numpy_alone git "git+file://$scratch/clone"
quietly git/bin/pip install build
quietly git/bin/python -m build --sdist --outdir dist clone
with_numpy_alone sdist dist/*.tar.gz

quietly wheel/bin/pip install mypy
quietly wheel/bin/mypy --strict mlp.py
complaints=$(wheel/bin/mypy -c 'import ffnkit; ffnkit.mlp(1, 1, 1, 1, rounding=2)' || true)
[[ $complaints == *'Argument "rounding"'* ]] || fail "a type checker does not see the package's types: $complaints"
echo "ok: types"

quietly wheel/bin/pip install --no-deps --target package "$wheel"
expect_mlp "wheel, with the newest torch" env PYTHONPATH="$scratch/package" "$newest" mlp.py torch
quietly wheel/bin/pip install --no-compile "torch==2.11.*"
expect_mlp "wheel, with torch 2.11" wheel/bin/python mlp.py torch

readme() { awk -v fence="\`\`\`$1" '/^```/ { inside = $0 == fence; next } inside' README.md; }
cd clone
unset MAKEFLAGS CMAKE_FLAGS # a new user's make inherits nothing from ours
PATH=$scratch/wheel/bin:$PATH
quietly pip uninstall --yes ffnkit
readme sh | grep -v '^make test' >"$scratch/readme.sh" # CI runs that one itself
readme python >"$scratch/readme.py"
[[ -s $scratch/readme.sh && -s $scratch/readme.py ]] || fail "found no examples in the README"
quietly bash -e "$scratch/readme.sh"
quietly python "$scratch/readme.py"
echo "ok: the README's examples"
