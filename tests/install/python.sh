#!/usr/bin/env bash
# Installs the package in each way that a new user would, and runs the README's examples. It takes the last commit.
# Usage: python.sh WHEEL PYTHON_WITH_THE_NEWEST_TORCH
wheel=$(realpath "${1:?expected a wheel}")
newest=$(realpath --no-symlinks "${2:?expected a Python that has torch}")
source "$(dirname "$0")/common.sh"
cp "$checkout/tests/install/mlp.py" .
quietly git clone "$checkout" clone

# Each route replaces the one before, in an environment that has nothing else but NumPy.
quietly python3 -m venv alone
quietly alone/bin/pip install numpy
with_numpy_alone() {
  quietly alone/bin/pip uninstall --yes ffnkit
  quietly alone/bin/pip install "$2"
  expect_mlp "$1, with NumPy alone" alone/bin/python mlp.py numpy
  quietly alone/bin/ffnkit info
}
with_numpy_alone git "git+file://$scratch/clone"
quietly alone/bin/pip install --target builder build
quietly env PYTHONPATH="$scratch/builder" alone/bin/python -m build --sdist --outdir dist clone
with_numpy_alone sdist dist/*.tar.gz

[[ $wheel == *-cp311-abi3-manylinux_2_28_* ]] || fail "PyPI would refuse, or few could use, $wheel"
"$newest" -m auditwheel show "$wheel" | tr '\n' ' ' | grep -qE 'following +platform +tag: +"manylinux_2_(1.|2[0-8])_' ||
  fail "auditwheel does not find the wheel fit for glibc 2.28"
! python3 -m zipfile --list "$wheel" | grep -q 'ffnkit.libs' || fail "the wheel brings a library of its own, such as OpenMP's"
with_numpy_alone wheel "$wheel"
unbound=$(nm -D --undefined-only alone/lib/*/site-packages/ffnkit/_native*.so | awk '$1 == "U" && $2 !~ /^_?Py|@GLIBC/')
[[ -z $unbound ]] || fail "the wheel needs symbols that glibc 2.28 may lack: $unbound"
if command -v cuobjdump >/dev/null; then
  for architecture in 75 80 90 90a 100 120; do
    cuobjdump --list-elf alone/lib/*/site-packages/ffnkit/_native*.so | grep "sm_$architecture\.cubin" >/dev/null ||
      fail "the wheel has no machine code for sm_$architecture"
  done
fi

quietly alone/bin/pip install mypy
quietly alone/bin/mypy --strict mlp.py
complaints=$(alone/bin/mypy -c 'import ffnkit; ffnkit.mlp(1, 1, 1, 1, rounding=2)' || true)
[[ $complaints == *'Argument "rounding"'* ]] || fail "a type checker does not see the package's types: $complaints"
echo "ok: types"

quietly alone/bin/pip install --no-deps --target package "$wheel"
expect_mlp "wheel, with the newest torch" env PYTHONPATH="$scratch/package" "$newest" mlp.py torch

quietly "${CONDA:?expected micromamba, mamba or conda}" create --yes --prefix "$scratch/free" --override-channels \
  --channel conda-forge python-freethreading pip
quietly free/bin/python -m pip install numpy dist/*.tar.gz
expect_mlp "sdist, with a free-threaded Python" free/bin/python -W ignore mlp.py numpy

readme() { awk -v fence="\`\`\`$1" '/^```/ { inside = $0 == fence; next } inside' README.md; }
cd clone
unset MAKEFLAGS CMAKE_FLAGS # a new user's make inherits nothing from ours
PATH=$scratch/alone/bin:$PATH
quietly pip uninstall --yes ffnkit
# Lends it torch and transformers, which take minutes to install.
lent=$("$newest" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
echo "$lent" >"$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/lent.pth"
readme sh | grep -v '^make test' >"$scratch/readme.sh" # CI runs that one itself
readme python >"$scratch/readme.py"
[[ -s $scratch/readme.sh && -s $scratch/readme.py ]] || fail "found no examples in the README"
quietly bash -e "$scratch/readme.sh"
quietly python "$scratch/readme.py"
echo "ok: the README's examples"
