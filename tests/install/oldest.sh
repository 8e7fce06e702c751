#!/usr/bin/env bash
# Builds and tests with the lowest version of each dependency that the project declares. It takes the last commit.
# Usage: oldest.sh WHEEL UV
wheel=$(realpath "${1:?expected a wheel}")
uv=$(realpath "${2:?expected the program uv}")
source "$(dirname "$0")/common.sh"
quietly git clone "$checkout" clone

quietly python3 -m venv --without-pip oldest
export VIRTUAL_ENV=$scratch/oldest
python3 - <<'END' >lowest.txt
import re, tomllib
project = tomllib.load(open("clone/pyproject.toml", "rb"))
declared = project["build-system"]["requires"] + sum(project["project"]["optional-dependencies"].values(), [])
declared.append("cmake>=" + re.search(r"VERSION ([\d.]+)", open("clone/CMakeLists.txt").read())[1])
assert all(">=" in requirement for requirement in declared), "expected a lowest version of each dependency"
print("\n".join(requirement.replace(">=", "==") for requirement in declared))
END
quietly "$uv" pip install -r lowest.txt accelerate peft pytest
PATH=$VIRTUAL_ENV/bin:$PATH

quietly "$uv" pip install --no-build-isolation --no-deps ./clone
cp clone/tests/install/mlp.py .
expect_mlp "a source build with $(paste -sd ' ' lowest.txt)" python mlp.py torch

# The rest of the suite is arithmetic and processes, which these versions do not change.
quietly "$uv" pip install --reinstall --no-deps "$wheel"
cd clone/tests/python
quietly python -m pytest -m "not checkpoint" -k "not new_process and not either_order" \
  test_{api,compare,errors,numpy,patch*,tensor_kinds}.py
echo "ok: the wheel with those versions: $(tail -n 1 "$scratch/log")"
