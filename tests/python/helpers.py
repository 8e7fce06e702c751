import os
import subprocess
import sys
from functools import partial

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda g: F.relu(g).square(),
    "gelu_quick": lambda g: g * torch.sigmoid(1.702 * g),
}


def layer(device="cpu", dtype=torch.float32, tokens=(3,), hidden=64, intermediate=96):
    """x, gate, up and down."""
    shapes = [(intermediate, hidden), (intermediate, hidden), (hidden, intermediate)]
    weights = [(torch.randn(shape, device=device) / shape[1] ** 0.5).to(dtype) for shape in shapes]
    return torch.randn(*tokens, hidden, device=device).to(dtype), *weights


def integers(*shape, device="cpu", dtype=torch.float32):
    """-1, 0 and 1, whose sums are exact."""
    return torch.randint(-1, 2, shape, device=device, dtype=dtype)


def assert_rounded(actual, exact, roundings=1, rounded_to=None):
    """Each element is within so many roundings of a float64 result, on the scale of its own size plus the mean."""
    dtype = rounded_to or actual.dtype
    unit = 2e-6 if dtype == torch.float32 else torch.finfo(dtype).eps / 2
    assert actual.shape == exact.shape
    assert ((actual.double() - exact).abs() <= roundings * unit * (exact.abs() + exact.abs().mean())).all()


def run_program(program, *arguments, **environment):
    """The words that it prints, in a process of its own."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()
