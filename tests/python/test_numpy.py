"""NumPy arrays, with and without torch."""

import subprocess
import sys

import ffnkit
import ml_dtypes
import numpy as np
import pytest


@pytest.mark.parametrize("kind", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_mlp_on_arrays_and_their_views(kind):
    random = np.random.default_rng(0)
    x, both, down = (random.integers(-1, 2, shape).astype(kind) for shape in [(2, 3, 32), (48, 16), (24, 16)])
    x, gate, up, down = x[::-1, :, ::2], both[:24][::-1], both[24:, ::-1], down.T
    result = ffnkit.mlp(x, gate, up, down, activation="relu")
    x64 = x.astype(float)
    exact = (np.maximum(x64 @ gate.astype(float).T, 0) * (x64 @ up.astype(float).T)) @ down.astype(float).T
    assert type(result) is np.ndarray and result.dtype == kind
    assert np.array_equal(result, exact.astype(kind))


def test_out_and_out_dtype():
    x = np.arange(6, dtype=np.float16).reshape(2, 3)
    out = np.zeros((2, 2), np.float32).T
    assert ffnkit.linear(x, x, out_dtype=np.float32, out=out) is out
    assert out.tolist() == [[5, 14], [14, 50]]
    assert ffnkit.gemm(x, x.T, out_dtype="bfloat16").dtype == ml_dtypes.bfloat16


def test_works_without_torch():
    program = """
import sys
sys.modules["torch"] = None
import ffnkit, numpy as np
from ffnkit._cli import main
print(ffnkit.linear(np.ones(3, "f4"), np.ones((2, 3), "f4")))
sys.exit(main(["compare"]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[3. 3.]\n"
    assert done.returncode == 1
    assert done.stderr == "ffnkit: compare needs torch, which is not installed; run: pip install torch transformers\n"


def test_info():
    info = ffnkit.info()
    assert info.version == ffnkit.__version__
    assert info.cpu.cores >= 1 and info.cpu.tier in str(info)
    assert f"built {info.build}" in str(info) and info.build.startswith("with")
    assert bool(info.gpus) != bool(info.why_no_gpu)
