"""What Inductor's code calls in place of an operator."""

import ffnkit
import pytest
import torch
from ffnkit._torch.operators import OPERATORS
from ffnkit._vllm.shortcuts import add_shortcuts
from torch._inductor.utils import run_and_get_code

LINEAR = OPERATORS["linear"].overload


def operands():
    return torch.randn(3, 64), torch.randn(64, 64) / 8, torch.randn(3, 64)


@pytest.mark.parametrize("format", [None, "q8_0"])
def test_compiled_code_takes_it_and_keeps_every_bit(format):
    x, weight, residual = operands()
    weight = ffnkit.quantize(weight, format) if format else weight

    def layer(x, residual):
        y = ffnkit.mlp(x, None, weight, weight, norm=ffnkit.Norm(None), residual=residual)
        return *ffnkit.route(y, 2), ffnkit.linear(y, weight)

    add_shortcuts()
    with torch._inductor.config.patch(force_disable_caches=True):
        results, (code,) = run_and_get_code(torch.compile(layer, fullgraph=True), x, residual)
    assert code.count(".default.shortcut(") == 3
    torch.testing.assert_close(results, layer(x, residual), rtol=0, atol=0)


def test_a_lazily_negated_tensor_keeps_its_sign():
    x, weight, residual = operands()
    result = LINEAR.shortcut(x, weight._neg_view(), None, 0, 0, residual=residual._neg_view())
    assert torch.equal(result, ffnkit.linear(x, -weight, residual=-residual))
