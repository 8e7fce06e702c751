"""The operations in float64, each element with a bound on how far a correct float32 implementation may be from it."""

from typing import NamedTuple

import torch
from helpers import ACTIVATIONS

UNIT = 2.0**-24  # half a unit in the last place of a float32
STEEPEST_SLOPE = 1.13  # of any activation


class Bounded(NamedTuple):
    value: torch.Tensor
    error: torch.Tensor

    @property
    def largest(self):
        return self.value.abs() + self.error

    def rounded(self, dtype):
        limits = torch.finfo(dtype)
        return Bounded(self.value, self.error + limits.eps / 2 * self.largest.clamp(min=limits.smallest_normal))


def wide(tensor):
    return tensor.to("cpu", torch.float64)


def exactly(tensor):
    return Bounded(wide(tensor), torch.zeros(tensor.shape, dtype=torch.float64))


def project(x, weight, addend=None):
    weight, addend = wide(weight), torch.zeros(()) if addend is None else wide(addend)
    # The term in the square root is for tensor cores, which truncate their sums instead of rounding them.
    summing = (8 + weight.shape[1] ** 0.5 / 4) * UNIT * (x.largest @ weight.abs().T + addend.abs())
    return Bounded(x.value @ weight.T + addend, x.error @ weight.abs().T + summing)


def multiply(a, b):
    return Bounded(a.value * b.value, a.error * b.largest + a.value.abs() * b.error).rounded(torch.float32)


def gate(g, u, dtype, activation, rounding):
    step = dtype if rounding == "stepwise" else torch.float32
    g, u = g.rounded(step), u.rounded(step)
    activated = Bounded(ACTIVATIONS[activation](g.value), STEEPEST_SLOPE * g.error + 12 * UNIT * g.largest)
    return multiply(activated.rounded(step), u).rounded(dtype)


def gated_linear(x, gate_weight, up, gate_bias, up_bias, **gating):
    return gate(project(exactly(x), gate_weight, gate_bias), project(exactly(x), up, up_bias), x.dtype, **gating)


def mlp(x, gate_weight, up, down, gate_bias, up_bias, down_bias, **gating):
    return project(gated_linear(x, gate_weight, up, gate_bias, up_bias, **gating), down, down_bias).rounded(x.dtype)


def add(a, b):
    return Bounded(a.value + b.value, a.error + b.error).rounded(torch.float32)


def assert_within(actual, expected):
    assert actual.shape == expected.value.shape
    wrong = ~((wide(actual) - expected.value).abs() <= expected.error)  # NaN is wrong too
    assert not wrong.any(), (
        f"at {wrong.nonzero()[0].tolist()}: {wide(actual)[wrong][0]}, "
        f"expected {expected.value[wrong][0]} ± {expected.error[wrong][0]}"
    )
