"""The operations on quantised weights, against float64 products with their decoded values."""

import bounds
import ffnkit
import gguf
import numpy as np
import pytest
import torch
from bounds import Bounded, assert_within, exactly, wide
from ffnkit import Quantized
from helpers import run_program
from quantized_weights import KINDS, arguments, as_numpy, numpy_weight, random_weight, values

every_kind = pytest.mark.parametrize("kind", KINDS)
both_ways = pytest.mark.parametrize("quantize_x", [False, True])
MIXES = [
    ("q4_k", "q4_k", "q6_k"),
    ("int4", "fp8_block", "nf4"),
    ("gptq_order", "awq", "mxfp4"),
    ("q8_0", None, "nvfp4"),
]


def project(x, weight, dtype, bias=None, quantize_x=False):
    """A kernel may round a decoded weight to the type of x; with quantize_x, x to 8 bits and both to bfloat16."""
    weight = wide(values(weight))
    if quantize_x:
        largest = x.largest.unflatten(-1, (-1, 256)).amax(-1).repeat_interleave(256, -1)
        x = Bounded(x.value, x.error + torch.maximum(largest / 254, x.largest * 2**-8))
    product = bounds.project(x, weight, bias)
    rounding = max(torch.finfo(dtype).eps / 2, 2**-8 * quantize_x)
    return Bounded(product.value, product.error + rounding * x.largest @ weight.abs().T)


def mlp(x, gate, up, down, quantize_x=False):
    g, u = (project(exactly(x), weight, x.dtype, None, quantize_x) for weight in (gate, up))
    return project(bounds.gate(g, u, x.dtype, "silu", "once"), down, x.dtype, None, quantize_x)


def assert_close(actual, expected, quantize_x):
    """The bounds are for the worst case. Roundings are independent, so on the whole the error is far smaller."""
    assert_within(actual, expected.rounded(actual.dtype))
    usual = 0.03 if quantize_x else 1e-5 if actual.dtype == torch.float32 else 2 * torch.finfo(actual.dtype).eps
    assert (wide(actual) - expected.value).norm() <= usual * expected.value.norm()


def mixed(kinds, *experts, dtype, device):
    """None stands for a weight that is not quantised."""
    shape = (*experts, 256, 256)
    return [
        random_weight(k, *shape, device=device) if k else (torch.randn(shape) / 16).to(device, dtype) for k in kinds
    ]


@every_kind
def test_linear(kind, device):
    weight = random_weight(kind, 40, 512, device=device)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        bias = torch.randn(40).to(device, dtype)
        for tokens, quantize_x in ((1, False), (1, True), (37, False), (37, True)):
            x = torch.randn(tokens, 512).to(device, dtype)
            expected = project(exactly(x), weight, dtype, bias, quantize_x)
            for layout in {weight, weight.contiguous()}:
                assert_close(ffnkit.linear(x, layout, bias, quantize_x=quantize_x), expected, quantize_x)


@every_kind
def test_gate_and_up_as_views_of_one_weight(kind, device):
    both, x = random_weight(kind, 2, 56, 256, device=device)[1], torch.randn(3, 256, device=device)
    for layout in {both, both.contiguous()}:
        for gate, up in (layout.chunk(2), (layout[0::2], layout[1::2])):
            g, u = (project(exactly(x), weight, x.dtype) for weight in (gate, up))
            assert_close(ffnkit.gated_linear(x, gate, up), bounds.gate(g, u, x.dtype, "silu", "once"), False)


@both_ways
@pytest.mark.parametrize("kinds", MIXES, ids=str)
def test_mlp_of_mixed_formats(kinds, dtype, quantize_x, device):
    weights = mixed(kinds, dtype=dtype, device=device)
    for tokens in (1, 20):
        x = torch.randn(tokens, 256).to(device, dtype)
        assert_close(ffnkit.mlp(x, *weights, quantize_x=quantize_x), mlp(x, *weights, quantize_x), quantize_x)


@every_kind
def test_grouped_linear(kind, device):
    weight, x = random_weight(kind, 3, 24, 256, device=device), torch.randn(12, 256, device=device).bfloat16()
    offsets = torch.tensor([0, 1, 1, 12], device=device)
    for layout in {weight, weight.contiguous()}:
        for quantize_x in (False, True):
            result = ffnkit.grouped_linear(x, layout, offsets, quantize_x=quantize_x)
            for expert, rows in ((0, slice(0, 1)), (2, slice(1, 12))):
                assert_close(
                    result[rows], project(exactly(x[rows]), weight[expert], x.dtype, None, quantize_x), quantize_x
                )


@both_ways
@pytest.mark.parametrize("kinds", MIXES, ids=str)
def test_moe(kinds, dtype, quantize_x, device):
    experts, x = mixed(kinds, 3, dtype=dtype, device=device), torch.randn(9, 256).to(device, dtype)
    shares, ids = ffnkit.route(torch.randn(9, 3, device=device), 2)
    expected = exactly(torch.zeros(9, 256))
    for expert, weights in enumerate(zip(*experts, strict=True)):
        share = exactly((shares * (ids == expert)).sum(-1, keepdim=True))
        expected = bounds.add(expected, bounds.multiply(mlp(x, *weights, quantize_x).rounded(dtype), share))
    assert_close(ffnkit.moe(x, *experts, ids, shares, quantize_x=quantize_x), expected, quantize_x)


@pytest.mark.parametrize("kind", ["int4_zeros", "int8", "mxfp4", "q4_k", "q8_0"])
@pytest.mark.parametrize("tokens", [4, 40])
def test_outliers_and_rows_of_zeros_survive_quantize_x(kind, tokens, device):
    given, x = arguments(kind, 32, 512), torch.randn(tokens, 512, device=device)
    x[0], x[1, 300], x[2], x[3] = 0, 1e5, 1e-30 * x[2], 1e30 * x[3]
    weight = Quantized(**given).to(device)
    result = ffnkit.linear(x, weight, quantize_x=True)
    assert not result[0].any()
    assert_within(result, project(exactly(x), weight, x.dtype, None, True))


@both_ways
def test_batch_invariant(quantize_x, device):
    weights, x = mixed(MIXES[0], dtype=None, device=device), torch.randn(70, 256, device=device).bfloat16()
    options = {"batch_invariant": True, "quantize_x": quantize_x}
    assert torch.equal(ffnkit.mlp(x, *weights, **options)[5:6], ffnkit.mlp(x[5:6], *weights, **options))


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_decoded_weight_may_exceed_float16(tokens, device):
    weight = ffnkit.quantize(torch.full((16, 128), 2.0**20, device=device), "int4")
    x = torch.full((tokens, 128), 2.0**-14, dtype=torch.float16, device=device)
    assert (ffnkit.linear(x, weight) == 2**13).all()


@pytest.mark.parametrize("kind", ["gptq_order", "int4", "fp8_e8m0", "nvfp4", "q5_k"])
def test_numpy_gives_what_torch_does(kind):
    given, x = arguments(kind, 16, 256), torch.randn(3, 256).bfloat16()
    expected = as_numpy(ffnkit.linear(x, Quantized(**given)))
    assert np.array_equal(ffnkit.linear(as_numpy(x), numpy_weight(given)), expected)


def test_a_mapped_gguf_file_with_numpy_alone(tmp_path):
    weights = dict(zip(("gate", "up", "down"), mixed(MIXES[0], dtype=None, device="cpu"), strict=True))
    writer = gguf.GGUFWriter(tmp_path / "layer.gguf", "llama")
    for name, weight in weights.items():
        writer.add_tensor(name, weight.data.numpy(), raw_dtype=gguf.GGMLQuantizationType[weight.format.upper()])
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    program = """
import sys
sys.modules["torch"] = sys.modules["ml_dtypes"] = None
import ffnkit, gguf, numpy as np
weights = [ffnkit.Quantized(t.tensor_type.name.lower(), t.data) for t in gguf.GGUFReader(sys.argv[1]).tensors]
assert all(isinstance(w.data, np.memmap) and not w.data.flags.writeable for w in weights)
print(*ffnkit.mlp(np.ones(256, "f4"), *weights).tolist())
assert (ffnkit.quantize(np.full((2, 32), 448, "f2"), "fp8").dequantize() == 448).all()
"""
    result = torch.tensor([[float(word) for word in run_program(program, tmp_path / "layer.gguf")]])
    assert_close(result, mlp(torch.ones(1, 256), *weights.values()), False)
