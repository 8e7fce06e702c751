"""The results of the operations on torch tensors."""

import ffnkit
import pytest
import torch
import torch.nn.functional as F
from conftest import needs_gpu
from ffnkit import Activation, compat
from helpers import ACTIVATIONS, assert_rounded, integers, layer


@pytest.mark.parametrize("tokens", [(), (1,), (2, 5), (3, 1, 20), (0,), (2, 0)], ids=str)
def test_linear_with_any_leading_dimensions(device, dtype, tokens):
    x, weight, bias = (integers(*shape, device=device, dtype=dtype) for shape in [(*tokens, 40), (24, 40), (24,)])
    assert torch.equal(ffnkit.linear(x, weight, bias), F.linear(x.double(), weight.double(), bias.double()).to(dtype))


@pytest.mark.parametrize("tokens", [5, 200])
def test_a_weight_at_an_odd_address(device, dtype, tokens):
    x = integers(tokens, 1024, device=device, dtype=dtype)
    elements = integers(1 + 1024 * 136, device=device, dtype=dtype)[1:]
    for weight in elements.view(136, 1024), elements.view(1024, 136).T:
        assert torch.equal(ffnkit.linear(x, weight), (x.double() @ weight.double().T).to(dtype))


def test_linear_out_dtype(device):
    x, weight, _, _ = layer(device, torch.bfloat16)
    result = ffnkit.linear(x, weight, out_dtype=torch.float32)
    assert result.dtype == torch.float32
    assert_rounded(result, x.double() @ weight.double().T)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("tokens", [4, 70])
def test_gated_linear_and_mlp(device, dtype, activation, tokens):
    x, gate, up, down = layer(device, dtype, (tokens,))
    gate_bias, up_bias, down_bias = (torch.randn(len(w), device=device).to(dtype) for w in (gate, up, down))
    options = {"activation": activation, "gate_bias": gate_bias, "up_bias": up_bias}
    g, u = (F.linear(x.double(), w.double(), b.double()) for w, b in [(gate, gate_bias), (up, up_bias)])
    hidden = ffnkit.gated_linear(x, gate, up, **options)
    doubles_the_error = activation == "relu2" and dtype == torch.float32  # of g, which only float32 shows
    assert_rounded(hidden, ACTIVATIONS[activation](g) * u, roundings=2 if doubles_the_error else 1)
    assert_rounded(
        ffnkit.mlp(x, gate, up, down, down_bias=down_bias, **options),
        F.linear(hidden.double(), down.double(), down_bias.double()),
    )


def gpt_oss_gate(g, u):
    g = g.clamp(max=7)
    return (u.clamp(-7, 7) + 1) * (g * torch.sigmoid(g * 1.702))


CLAMPED = [
    ("swiglu_oai", gpt_oss_gate),
    (Activation(gate_limit=2, up_limit=2), lambda g, u: F.silu(g.clamp(max=2)) * u.clamp(-2, 2)),
    (Activation("gelu", activated_limit=3, up_limit=3), lambda g, u: F.gelu(g).clamp(max=3) * u.clamp(-3, 3)),
]


def test_every_activation_of_the_library_has_a_formula_here():
    assert {name for name, _ in ffnkit._native.activations} == {*ACTIVATIONS, "swiglu_oai"}


@pytest.mark.parametrize("activation", [name for name, _ in ffnkit._native.activations])
def test_an_operator_that_needs_a_gradient_computes_the_same_gate(device, activation):
    x = 4 * torch.randn(3, 64, device=device)
    expected = ffnkit.act_and_mul(x, activation=activation)
    encoded = ffnkit._activation.encode(activation, "once")
    torch.testing.assert_close(torch.ops.ffnkit.act_and_mul(x.requires_grad_(), encoded, False), expected)


@pytest.mark.parametrize(("activation", "formula"), CLAMPED)
def test_clamped_activations(device, activation, formula):
    x, gate, up = (integers(rows, 64, device=device) for rows in (8, 96, 96))
    assert_rounded(
        ffnkit.gated_linear(x, gate, up, activation=activation), formula((x @ gate.T).double(), (x @ up.T).double())
    )


@pytest.mark.parametrize(("activation", "formula"), [("silu", lambda g, u: F.silu(g) * u), CLAMPED[0]])
def test_stepwise_rounding_is_eager_pytorchs(device, activation, formula):
    # Sums of multiples of 1/512 are exact in any order, yet too fine for bfloat16.
    x = integers(16, 64, device=device, dtype=torch.bfloat16)
    gate, up = (torch.randint(-200, 200, (2, 512, 64), device=device) / 512).bfloat16()
    eager = formula((x.float() @ gate.float().T).bfloat16(), (x.float() @ up.float().T).bfloat16())
    matches = {
        r: (ffnkit.gated_linear(x, gate, up, activation=activation, rounding=r) == eager).float().mean()
        for r in ("stepwise", "once")
    }
    assert matches["stepwise"] >= 0.999
    assert matches["once"] < 0.9


WEIGHT_VIEWS = {
    "stacked": lambda w: w.chunk(2),
    "interleaved": lambda w: (w[0::2], w[1::2]),
    "transposed": lambda w: w.mT.contiguous().mT.chunk(2),
    "transposed-interleaved": lambda w: w.mT.contiguous().mT.unflatten(0, (-1, 2)).unbind(1),
    "mixed": lambda w: (w[:48], w[48:].mT.contiguous().mT),
    "expanded": lambda w: (w[:1].expand(48, -1), w[48:, :1].expand(-1, 64)),
}


@pytest.mark.parametrize("view", WEIGHT_VIEWS)
@pytest.mark.parametrize("tokens", [2, 40])
def test_weight_views(device, dtype, view, tokens):
    x = integers(tokens, 64, device=device, dtype=dtype)
    gate, up = WEIGHT_VIEWS[view](integers(96, 64, device=device, dtype=dtype))
    bias = integers(96, device=device, dtype=dtype)
    result = ffnkit.gated_linear(x, gate, up, activation="relu", gate_bias=bias[0::2], up_bias=bias[1::2])
    g, u = x.double() @ gate.double().T + bias[0::2], x.double() @ up.double().T + bias[1::2]
    assert torch.equal(result, (g.relu() * u).to(dtype))


ROW_VIEWS = {
    "slice": lambda t: t[:, :, 3:35],
    "last tokens": lambda t: t[:, -1:, :32],
    "irregular": lambda t: t[:, :3, :32],
    "strided": lambda t: t[:, :, ::2],
    "permuted": lambda t: t.transpose(0, 1)[..., :32],
    "columns": lambda t: t.view(32, -1).T,
}


@pytest.mark.parametrize("view", ROW_VIEWS)
def test_views_as_input_and_output(device, view):
    x, weight = ROW_VIEWS[view](integers(4, 5, 64, device=device)), integers(32, 32, device=device)
    whole = torch.full((4, 5, 64), torch.nan, device=device)
    out = ROW_VIEWS[view](whole)
    assert ffnkit.linear(x, weight, out=out) is out
    assert torch.equal(out, x @ weight.T)
    assert whole.isnan().sum() == whole.numel() - out.numel()


def test_lazily_negated_view():
    x = torch.complex(integers(3, 8), integers(3, 8)).conj().imag
    weight = integers(5, 8)
    assert torch.equal(ffnkit.linear(x, weight), x @ weight.T)


@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
def test_gemm(device, dtype, flip_a, flip_b):
    a, b, c = (integers(*shape, device=device, dtype=dtype) for shape in [(40, 72), (72, 56), (40, 56)])
    a, b = (t.mT.contiguous().mT if flip else t for t, flip in [(a, flip_a), (b, flip_b)])
    product = a.double() @ b.double()
    assert torch.equal(ffnkit.gemm(a, b), product.to(dtype))
    assert torch.equal(ffnkit.gemm(a, b, c, alpha=0.5, beta=-2, out_dtype=torch.float32), (product / 2 - 2 * c).float())
    for target in (c.clone(), c.mT.contiguous().mT):
        assert ffnkit.gemm(a, b, target, beta=1, out=target) is target
        assert torch.equal(target, (product + c).to(dtype))


def test_gemm_zeros_and_empty_sizes(device):
    a, b, c = (integers(*shape, device=device) for shape in [(4, 8), (8, 6), (4, 6)])
    assert torch.equal(ffnkit.gemm(a, b, c * torch.nan), a @ b)
    assert torch.equal(ffnkit.gemm(a * torch.nan, b, c, alpha=0, beta=3), 3 * c)
    assert torch.equal(ffnkit.gemm(a[:, :0], b[:0], c, beta=2), 2 * c)
    assert ffnkit.gemm(a[:0], b).shape == (0, 6)
    assert ffnkit.gemm(a, b[:, :0]).shape == (4, 0)


def test_bf16_swiglu_takes_up_first_and_parameters(device):
    x, gate, up, _ = layer(device, torch.bfloat16, tokens=(), hidden=37)
    with torch.no_grad():
        result = compat.bf16_swiglu(x, torch.nn.Parameter(up), torch.nn.Parameter(gate))
    assert torch.equal(result, ffnkit.gated_linear(x, gate, up, rounding="stepwise"))
    assert_rounded(result, F.silu(gate.double() @ x.double()) * (up.double() @ x.double()), roundings=4)


@pytest.mark.parametrize("rows_per_block", [2, 16])
def test_llgemm_silu(device, rows_per_block):
    x, gate, up, _ = layer(device, torch.float16, tokens=(1,), hidden=9000, intermediate=10)
    out = torch.empty(1, 10, device=device, dtype=torch.float16)
    compat.LLGemm_Silu(torch.cat([gate, up]), x, out, rows_per_block)
    assert_rounded(out, F.silu(x.double() @ gate.double().T) * (x.double() @ up.double().T))


def test_hgemm_honours_leading_dimensions(device):
    a, b = (integers(rows, 50, device=device, dtype=torch.float16)[:, :33] for rows in (17, 33))
    whole = torch.full((17, 40), torch.nan, device=device, dtype=torch.float16)
    compat.hgemm(a, b, whole[:, :33], alpha=2)
    assert torch.equal(whole[:, :33].float(), 2 * a.float() @ b.float())
    assert whole[:, 33:].isnan().all()


@needs_gpu
@pytest.mark.parametrize(("hidden", "intermediate"), [(896, 4864), (3584, 18944), (4096, 14336)])
@pytest.mark.parametrize("transposed", [False, True])
def test_every_element_is_exact_at_full_size(hidden, intermediate, transposed):
    shapes = [(intermediate, hidden), (intermediate, hidden), (hidden, intermediate)]
    gate, up, down = (integers(*s[:: -1 if transposed else 1], device="cuda", dtype=torch.bfloat16) for s in shapes)
    gate, up, down = (w.mT if transposed else w for w in (gate, up, down))
    x, h = (integers(4100, k, device="cuda", dtype=torch.bfloat16) for k in (hidden, intermediate))
    gated = ((x.double() @ gate.double().T).relu() * (x.double() @ up.double().T)).bfloat16()
    plain = (h.double() @ down.double().T).bfloat16()
    for m in [*range(1, 18), *(edge + step for edge in range(64, 1100, 64) for step in (-1, 0, 1)), 2048, 4100]:
        for _ in range(3):
            assert torch.equal(ffnkit.gated_linear(x[:m], gate, up, activation="relu"), gated[:m]), m
            assert torch.equal(ffnkit.linear(h[:m], down), plain[:m]), m
