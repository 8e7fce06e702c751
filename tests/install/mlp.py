"""The MLP of examples/mlp.c, in the framework that the argument names."""

import importlib
import importlib.util
import sys
from pathlib import Path

import ffnkit

framework = importlib.import_module(sys.argv[1])
assert Path(ffnkit.__file__).is_relative_to(Path.cwd()), "expected the package that was just installed"
assert sys.argv[1] == "torch" or importlib.util.find_spec("torch") is None

rows = ([1, 2], [[1, 0], [0, 1], [1, 1]], [[2, 0], [0, 2], [1, -1]], [[1, 0, 1], [0, 1, 0]])
x, gate, up, down = (framework.asarray(values, dtype=framework.float32) for values in rows)
y = ffnkit.mlp(x, gate, up, down)
print(f"y = {y[0]:.4f} {y[1]:.4f}")
