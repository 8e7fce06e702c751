import ffnkit
import numpy as np
import pytest
import torch
from ffnkit import compat
from helpers import ACTIVATIONS, assert_rounded


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("interleaved", [False, True])
def test_against_float64(device, dtype, activation, interleaved):
    whole = torch.randn(2, 3, 300, device=device).to(dtype)
    for x in (whole[..., :256], whole[:, 1:, 1:75], whole[0, 0, ::2]):
        g, u = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        assert_rounded(
            ffnkit.act_and_mul(x, activation=activation, interleaved=interleaved),
            ACTIVATIONS[activation](g.double()) * u.double(),
        )


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_stepwise_rounding_is_eager_pytorchs(device, activation, narrow):
    x = torch.randn(64, 16384, device=device).to(narrow)
    g, u = x.chunk(2, -1)
    same = ffnkit.act_and_mul(x, activation=activation, rounding="stepwise") == ACTIVATIONS[activation](g) * u
    assert same.float().mean() >= 0.999


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("suffix", ["", "_cpu"])
def test_drop_in_names(activation, suffix):
    x, out = torch.randn(3, 10).bfloat16(), torch.empty(3, 5).bfloat16()
    function = getattr(compat, f"{activation}_and_mul{suffix}")
    assert function(x, out) is out and torch.equal(function(input=x), out)
    assert_rounded(out, ACTIVATIONS[activation](x[:, :5].double()) * x[:, 5:].double())


def test_empty_and_odd_sizes(device):
    assert ffnkit.act_and_mul(torch.empty(0, 6, device=device)).shape == (0, 3)
    assert ffnkit.act_and_mul(torch.empty(2, 0, device=device)).shape == (2, 0)
    with pytest.raises(ValueError, match=r"x: expected an even last dimension.* odd size 7"):
        ffnkit.act_and_mul(torch.ones(2, 7, device=device))


def test_numpy():
    assert ffnkit.act_and_mul(np.array([-1, 2, 3, 4], "f2"), activation="relu").tolist() == [0, 8]
