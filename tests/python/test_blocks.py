"""Norms, residuals, mixed types, layers without a gate, and moe_block."""

import ffnkit
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import needs_gpu
from helpers import ACTIVATIONS, assert_rounded, layer
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm


def norms(x):
    """Each with its float64 result."""
    gain, bias = torch.randn(2, x.shape[-1], device=x.device).to(x.dtype)
    wide, shape = x.double(), x.shape[-1:]
    yield ffnkit.Norm(gain), F.rms_norm(wide, shape, gain.double(), 1e-6)
    yield ffnkit.Norm(gain, offset=1), F.rms_norm(wide, shape, gain.double() + 1, 1e-6)
    yield ffnkit.Norm(gain.float(), offset=1, eps=0.5), F.rms_norm(wide, shape, gain.double() + 1, 0.5)
    yield ffnkit.Norm(gain, kind="layer", bias=bias), F.layer_norm(wide, shape, gain.double(), bias.double(), 1e-6)
    yield ffnkit.Norm(None, kind="layer", eps=0), F.layer_norm(wide, shape, eps=0)


def test_a_norm_alone(device, dtype):
    x = (torch.randn(2, 3, 200, device=device) + 1).to(dtype)
    for norm, exact in norms(x):
        # A float32 result shows the one rounding, whether the norm's factor comes before it or after the sums.
        result = ffnkit.linear(x, torch.eye(200, device=device, dtype=dtype), norm=norm, out_dtype="float32")
        assert_rounded(result, exact, rounded_to=dtype)


@torch.no_grad()
@pytest.mark.parametrize(("cls", "offset"), [(LlamaRMSNorm, 0), (GemmaRMSNorm, 1)])
def test_a_stepwise_norm_has_the_bits_of_transformers(device, cls, offset):
    module, x = cls(256).to(device, torch.bfloat16), torch.randn(64, 256, device=device).bfloat16()
    norm, identity = ffnkit.Norm(module.weight.normal_(), offset=offset), torch.eye(256, device=device).bfloat16()
    assert (ffnkit.linear(x, identity, norm=norm, rounding="stepwise") == module(x)).float().mean() > 0.999


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("columns", [16, 1040, 4240])
def test_a_norm_is_rounded_to_e4m3_as_x_is(dtype, columns):
    x, identity = torch.randn(70, columns, device="cuda").to(dtype), torch.eye(columns, device="cuda", dtype=dtype)
    weight = ffnkit.quantize(torch.randn(48, columns, device="cuda"), "fp8")
    for norm, _ in norms(x):
        in_two_calls = ffnkit.linear(ffnkit.linear(x, identity, norm=norm), weight, quantize_x=True)
        assert torch.equal(ffnkit.linear(x, weight, norm=norm, quantize_x=True), in_two_calls)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_layers_without_a_gate(device, dtype, activation):
    x, _, up, down = layer(device, dtype)
    bias = torch.randn(96, device=device).to(dtype)
    hidden = ffnkit.linear(x, up, bias, activation=activation)
    assert_rounded(hidden, ACTIVATIONS[activation](F.linear(x.double(), up.double(), bias.double())), 2)
    assert torch.equal(ffnkit.mlp(x, None, up, down, up_bias=bias, activation=activation), ffnkit.linear(hidden, down))


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_pre_norm_block_in_place(device, dtype, tokens):
    x, gate, up, down = layer(device, dtype, (tokens,))
    norm, _ = next(norms(x))
    hidden = ffnkit.gated_linear(x, gate, up, norm=norm)
    exact = x.double() + 0.5 * F.linear(hidden.double(), down.double())
    assert ffnkit.mlp(x, gate, up, down, norm=norm, residual=x, scale=0.5, out=x) is x
    assert_rounded(x, exact)


def test_a_float32_stream_beside_16_bit_weights(device):
    x, gate, up, down = layer(device, torch.bfloat16)
    stream = torch.randn(3, 64, device=device)
    exact = stream.double() + F.linear(ffnkit.gated_linear(x, gate, up).double(), down.double())
    assert_rounded(ffnkit.mlp(x, gate, up, down, residual=stream, out_dtype=torch.float32), exact)
    assert_rounded(ffnkit.mlp(x, gate, up, down.float(), residual=stream, out_dtype=torch.float32), exact)
    assert_rounded(ffnkit.linear(stream, up), F.linear(stream.double(), up.double()))


def block(device, dtype, tokens=(2, 3)):
    """The arguments of a whole block."""
    x, *shared = layer(device, dtype, tokens, intermediate=32)
    gate, up, down = map(torch.stack, zip(*(layer(device, dtype)[1:] for _ in range(6)), strict=True))
    router, shared_gate = (torch.randn(rows, 64, device=device).div(8).to(dtype) for rows in (6, 1))
    around = {
        "norm": ffnkit.Norm(torch.randn(64, device=device)),
        "residual": x,
        "shared": tuple(shared),
        "shared_gate": shared_gate,
    }
    biases = {name: torch.randn(6, device=device) / 8 for name in ("router_bias", "bias")}
    routing = {"scoring": "sigmoid", "renormalize": True, "groups": 3, "top_groups": 2, "scale": 2.5}
    return (x, router, gate, up, down, 2), around | biases | routing


def by_parts(x, router, gate, up, down, top_k, norm, residual, shared, shared_gate, router_bias, **routing):
    normed = ffnkit.linear(x, torch.eye(64, device=x.device, dtype=x.dtype), norm=norm)
    weights, ids = ffnkit.route(ffnkit.linear(normed, router, router_bias, out_dtype="float32"), top_k, **routing)
    routed = ffnkit.moe(normed, gate, up, down, ids, weights, out_dtype="float32").double()
    share = ffnkit.linear(normed, shared_gate, out_dtype="float32").double().sigmoid()
    return routed + share * ffnkit.mlp(normed, *shared, out_dtype="float32") + residual


def quantized(arguments, keywords):
    x, *weights, top_k = arguments
    shared = tuple(ffnkit.quantize(weight, "q8_0") for weight in keywords["shared"])
    return (x, *(ffnkit.quantize(weight, "int8") for weight in weights), top_k), keywords | {"shared": shared}


@pytest.mark.parametrize("form", ["gated", "ungated", "quantised"])
def test_a_block_is_its_parts(device, dtype, form):
    arguments, keywords = block(device, dtype)
    if form == "ungated":
        arguments, keywords["shared"] = (*arguments[:2], None, *arguments[3:]), (None, *keywords["shared"][1:])
    if form == "quantised":
        arguments, keywords = quantized(arguments, keywords)
    assert_rounded(ffnkit.moe_block(*arguments, **keywords), by_parts(*arguments, **keywords), 4)


@pytest.mark.parametrize("experts", [60, 64])
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("hidden", [64, 4096])
def test_a_routers_bias_may_have_any_type(device, hidden, batch_invariant, experts):
    """Read as bfloat16, this float16 bias would give other shares."""
    x = torch.randn(256, hidden, device=device).bfloat16()
    router = torch.zeros(experts, hidden, device=device).bfloat16()
    up, down = (torch.randn(experts, *shape, device=device).div(8).bfloat16() for shape in [(8, hidden), (hidden, 8)])
    bias = torch.randperm(experts, device=device) / 8
    settings = {"logits_dtype": "bfloat16", "batch_invariant": batch_invariant}
    expected = ffnkit.moe_block(x, router, None, up, down, 2, router_bias=bias, **settings)
    assert torch.equal(ffnkit.moe_block(x, router, None, up, down, 2, router_bias=bias.half(), **settings), expected)


@pytest.mark.parametrize("is_quantised", [False, True])
def test_a_block_compiles_exports_and_has_a_gradient(is_quantised):
    (x, *rest), keywords = (quantized if is_quantised else lambda *both: both)(*block("cpu", torch.float32))

    class Block(torch.nn.Module):
        def forward(self, x):
            y = ffnkit.moe_block(x, *rest, **keywords | {"residual": x})
            return ffnkit.mlp(y, None, *keywords["shared"][1:], norm=ffnkit.Norm(None), residual=y, scale=2.0)

    expected = Block()(x)
    torch.compiler.reset()
    assert torch.equal(torch.compile(Block(), fullgraph=True, backend="aot_eager")(x), expected)
    program = torch.export.export(Block(), (x,)).module()
    assert torch.equal(program(x), expected)

    direction = torch.randn_like(x) / 1000
    result = program(x.clone().requires_grad_())
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    (gradient,) = torch.autograd.grad(program(x.requires_grad_()).sum(), x)
    with torch.no_grad():
        difference = (Block()(x + direction) - Block()(x - direction)).sum() / 2
    torch.testing.assert_close((gradient * direction).sum(), difference, rtol=0.02, atol=1e-4)


def test_numpy():
    x, _, up, down = layer()
    gain = torch.randn(64)
    expected = ffnkit.mlp(x, None, up, down, norm=ffnkit.Norm(gain), residual=x)
    x, up, down, gain = (tensor.numpy() for tensor in (x, up, down, gain))
    assert np.array_equal(ffnkit.mlp(x, None, up, down, norm=ffnkit.Norm(gain), residual=x), expected.numpy())


X, GATE, UP, DOWN = torch.ones(3, 8), torch.ones(8, 8), torch.ones(8, 8), torch.ones(8, 8)
EXPERTS = (torch.ones(2, 8), *[torch.ones(2, 8, 8)] * 3)
REFUSALS = {
    "norm: expected an ffnkit.Norm": lambda: ffnkit.linear(X, UP, norm=torch.ones(8)),
    "norm.weight: expected length 8, got 7": lambda: ffnkit.linear(X, UP, norm=ffnkit.Norm(torch.ones(7))),
    "kind: expected one of": lambda: ffnkit.Norm(None, kind="batch"),
    "eps: expected 0 or more": lambda: ffnkit.Norm(None, eps=float("nan")),
    "residual: expected shape": lambda: ffnkit.linear(X, UP, residual=torch.ones(3, 1)),
    "residual: expected 2 dimensions": lambda: ffnkit.linear(X, UP, residual=torch.ones(8)),
    "residual: expected the result's dtype": lambda: ffnkit.linear(X, UP, residual=X.half()),
    "out: expected memory of its own": lambda: ffnkit.gated_linear(X, GATE, UP, residual=X, out=X),
    "gate_bias: expected none": lambda: ffnkit.mlp(X, None, UP, DOWN, gate_bias=torch.ones(8)),
    "activation: expected no up_limit": lambda: ffnkit.linear(X, UP, activation="swiglu_oai"),
    "rounding: expected one of": lambda: ffnkit.linear(X, UP, rounding="twice"),
    "top_k: expected": lambda: ffnkit.moe_block(X, *EXPERTS, 3),
    "shared: expected a tuple": lambda: ffnkit.moe_block(X, *EXPERTS, 1, shared=(UP, DOWN)),
    "shared_gate: expected none": lambda: ffnkit.moe_block(X, *EXPERTS, 1, shared_gate=torch.ones(1, 8)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        REFUSALS[message]()
    assert (X == 1).all()


def test_a_gain_that_needs_a_gradient_is_refused():
    with pytest.raises(RuntimeError, match="norm_weight requires a gradient"):
        ffnkit.linear(X, UP, norm=ffnkit.Norm(torch.ones(8, requires_grad=True)))
