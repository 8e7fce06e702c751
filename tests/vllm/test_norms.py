"""The compiler's pass, on small graphs with vLLM's own operator."""

import ffnkit
import pytest
import torch
import vllm.ir.ops
from ffnkit._vllm.norms import fold_norms
from torch.fx.experimental.proxy_tensor import make_fx

WIDTH = 64


def add_and_norm(x, residual, gain, variance_size=None):
    return vllm.ir.ops.fused_add_rms_norm.torch_op(x, residual, gain, 0.25, variance_size)


def a_layer(x, residual, weight, gain):
    x, residual = add_and_norm(ffnkit.linear(x, weight), residual, gain)
    x, residual = add_and_norm(ffnkit.mlp(x, weight, weight, weight), residual, None)
    return ffnkit.linear(x, weight), residual


def a_late_residual(x, residual, weight, gain):
    return ffnkit.linear(add_and_norm(ffnkit.linear(x, weight), residual * 2, gain)[0], weight)


def another_maker(x, residual, weight, gain):
    return ffnkit.linear(add_and_norm(ffnkit.linear(x, weight) * 2, residual, gain)[0], weight)


def another_reader_before(x, residual, weight, gain):
    y = ffnkit.linear(x, weight)
    return ffnkit.linear(add_and_norm(y, residual, gain)[0], weight), y


def another_reader_after(x, residual, weight, gain):
    y, _ = add_and_norm(ffnkit.linear(x, weight), residual, gain)
    return ffnkit.linear(y, weight), y


def also_a_residual(x, residual, weight, gain):
    y, _ = add_and_norm(ffnkit.linear(x, weight), residual, gain)
    return ffnkit.linear(y, weight, residual=y)


def added_to_itself(x, residual, weight, gain):
    y = ffnkit.linear(x, weight)
    return ffnkit.linear(add_and_norm(y, y, gain)[0], weight)


def a_second_residual(x, residual, weight, gain):
    return ffnkit.linear(add_and_norm(ffnkit.linear(x, weight, residual=x), residual, gain)[0], weight)


def a_second_norm(x, residual, weight, gain):
    return ffnkit.linear(add_and_norm(ffnkit.linear(x, weight), residual, gain)[0], weight, norm=ffnkit.Norm(gain))


def a_broadcast_residual(x, residual, weight, gain):
    return ffnkit.linear(add_and_norm(ffnkit.linear(x, weight), residual[:1], gain)[0], weight)


def a_residual_of_another_type(x, residual, weight, gain):
    return ffnkit.linear(add_and_norm(ffnkit.linear(x, weight), residual.half(), gain)[0], weight)


def a_partial_variance(x, residual, weight, gain):
    return ffnkit.linear(add_and_norm(ffnkit.linear(x, weight), residual, gain, WIDTH // 2)[0], weight)


def norms_left(function, format):
    x, residual, gain = torch.randn(3, WIDTH), torch.randn(3, WIDTH), torch.randn(WIDTH)
    weight = torch.randn(WIDTH, WIDTH) / 8
    if format:
        weight = ffnkit.quantize(weight, format)
    module = make_fx(lambda x, residual: function(x, residual, weight, gain))(x, residual)
    first, second = [node for node in module.graph.nodes if "linear" in str(node.target)][:2]
    first.prepend(second)  # out of order, as vLLM's passes may leave it
    fold_norms(module.graph)
    module.graph.lint()
    module.recompile()
    torch.testing.assert_close(module(x, residual), function(x, residual, weight, gain), rtol=1e-4, atol=1e-4)
    return sum("fused_add_rms_norm" in str(node.target) for node in module.graph.nodes)


@pytest.mark.parametrize("format", [None, "q8_0"])
@pytest.mark.parametrize("function", [a_layer, a_late_residual])
def test_a_norm_between_two_calls_is_folded(function, format):
    assert norms_left(function, format) == 0


@pytest.mark.parametrize(
    "function",
    [
        another_maker,
        another_reader_before,
        another_reader_after,
        also_a_residual,
        added_to_itself,
        a_second_residual,
        a_second_norm,
        a_broadcast_residual,
        a_residual_of_another_type,
        a_partial_variance,
    ],
)
def test_any_other_stays(function):
    assert norms_left(function, None) == 1
