"""Bad input raises an exception that names the argument, and nothing is written."""

import ffnkit
import numpy as np
import pytest
import torch
from conftest import needs_gpu
from ffnkit import Activation, compat
from helpers import layer

CASES = [
    (
        "x",
        lambda t: t[:, :63],
        ValueError,
        r"gate: expected shape \[96, 63\] to match the columns of x, got \[96, 64\]",
    ),
    ("x", lambda t: t[0, 0], ValueError, "x: expected at least 1 dimension, got 0"),
    ("x", lambda t: t.double(), TypeError, "x: expected dtype float32, float16 or bfloat16, got float64"),
    ("x", lambda t: t.tolist(), TypeError, "x: expected a torch tensor or a NumPy array, got list"),
    ("up", lambda t: None, TypeError, "up: expected a torch tensor or a NumPy array, got NoneType"),
    ("gate", lambda t: t[None], ValueError, "gate: expected 2 dimensions, got 3"),
    ("gate", lambda t: t.to("meta"), ValueError, "gate: expected device"),
    ("up", lambda t: t.to(torch.int8), TypeError, "up: expected dtype .* got int8"),
    ("up", lambda t: t.cpu().numpy(), TypeError, "up: expected a torch tensor, like x, got a NumPy array"),
    ("up", lambda t: t.to_sparse(), TypeError, "up: expected an ordinary dense tensor"),
    ("down", lambda t: t[:, 1:], ValueError, r"down: expected shape \[64, 96\]"),
    ("down", lambda t: t.requires_grad_(), RuntimeError, "down requires a gradient"),
    ("up_bias", lambda t: t[1:], ValueError, "up_bias: expected length 96, got 95"),
    ("out", lambda t: t[:2], ValueError, r"out: expected shape \(3, 64\), got \(2, 64\)"),
    ("out", lambda t: t.half(), TypeError, "out: expected dtype float32, got float16"),
    ("out", lambda t: t[:1].expand(3, 64), ValueError, "out: expected elements that do not share memory"),
    ("activation", lambda _: "tanh", ValueError, "activation: expected one of 'silu', .* got 'tanh'"),
    ("activation", lambda _: torch.relu, TypeError, "activation: expected a name"),
    ("rounding", lambda _: "twice", ValueError, "rounding: expected one of 'once', 'stepwise', got 'twice'"),
]


@pytest.mark.parametrize(("name", "spoil", "exception", "message"), CASES, ids=[case[3][:30] for case in CASES])
def test_mlp_refuses(device, name, spoil, exception, message):
    arguments = dict(zip(("x", "gate", "up", "down"), layer(device), strict=True))
    out = torch.full((3, 64), torch.nan, device=device)
    arguments |= {"up_bias": torch.zeros(96, device=device), "out": out, "activation": "silu", "rounding": "once"}
    arguments[name] = spoil(arguments[name])
    with pytest.raises(exception, match=message):
        ffnkit.mlp(**arguments)
    assert out.isnan().all()


def test_only_float32_inputs_take_weights_of_another_dtype(device):
    x, gate, up, down = layer(device)
    with pytest.raises(TypeError, match="gate: expected the input's dtype, float16, got float32"):
        ffnkit.mlp(x.half(), gate, up, down)


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.mT], ids=["direct", "copied"])
def test_overlap_is_refused(device, view):
    x, weight = torch.randn(2, 8, 8, device=device)
    before = x.clone(), weight.clone()
    for rows, out, name in [(x, view(x), "x"), (view(x), x, "x"), (x, view(weight), "weight")]:
        with pytest.raises(ValueError, match=f"out: .* overlaps {name}"):
            ffnkit.linear(rows, weight, out=out)
    assert torch.equal(x, before[0]) and torch.equal(weight, before[1])


def test_out_is_refused_only_if_it_shares_an_element():
    random = np.random.default_rng(0)
    arena = np.arange(12 * 12, dtype=np.float32).reshape(12, 12)

    def view():
        rows, columns = (slice(random.integers(4), None, random.integers(1, 5)) for _ in range(2))
        block = arena[rows, columns][:3, :3]
        return block.T if random.integers(2) else block

    outcomes = set()
    for _ in range(2000):
        x, weight, out = view(), view(), view()
        shares = np.shares_memory(out, x) or np.shares_memory(out, weight)
        outcomes.add(shares)
        arena[:] = random.integers(-3, 4, arena.shape)
        if shares:
            with pytest.raises(ValueError, match="out: expected memory of its own"):
                ffnkit.linear(x, weight, out=out)
        else:
            assert np.array_equal(ffnkit.linear(x, weight, out=out), x @ weight.T)
    assert outcomes == {False, True}


@needs_gpu
def test_mixed_devices_are_refused():
    x, weight, _, _ = layer("cuda")
    with pytest.raises(ValueError, match="weight: expected device cuda:0, like x, got cpu"):
        ffnkit.linear(x, weight.cpu())


@pytest.mark.parametrize(
    ("call", "exception", "message"),
    [
        (lambda a: ffnkit.gemm(a, a), ValueError, "b: expected 4 rows"),
        (lambda a: ffnkit.gemm(a, a.T, beta=1), ValueError, "c: expected a tensor"),
        (lambda a: ffnkit.gemm(a, a.T, a, beta=1), ValueError, "c: expected size 3 in dimension 1, got 4"),
        (lambda a: ffnkit.gemm(a, a.T, alpha="2"), TypeError, "alpha: expected a number"),
        (lambda a: ffnkit.linear(a, a, out_dtype=torch.int32), TypeError, "out_dtype: expected dtype"),
        (lambda a: compat.LLGemm_Silu(a, a, a), ValueError, "weight: .* even number of rows"),
        (lambda a: compat.LLGemm_Silu(a[:2, :1], a, torch.ones(3, 1)), ValueError, "^weight: "),
        (lambda a: compat.bf16_swiglu(a, a[:, :1], a), ValueError, "up_weight: "),
        (lambda a: compat.hgemm(a, a.T, a.double()), TypeError, "c: .*float64"),
        (lambda a: compat.gelu_and_mul(a.double()), TypeError, "input: .*float64"),
        (lambda a: compat.moe_expert_hgemm(a, a[None], None, [0]), TypeError, "expert_counts: .*NoneType"),
        (lambda a: compat.moe_expert_hgemm(a, a[None], [1], [0.5]), TypeError, "expert_offsets: .*float32"),
        (lambda a: compat.moe_expert_hgemm(a, torch.ones(1, 4, 4), [3], [0]), ValueError, "layout: expected 'nk' or"),
        (
            lambda a: ffnkit.grouped_linear(a, a.expand(2, 3, 4), *torch.tensor([[0, 1], [2, 2]])),
            ValueError,
            "offsets: ",
        ),
        (lambda a: ffnkit.hadamard(a, scale=torch.ones((), requires_grad=True)), RuntimeError, "scale requires a grad"),
        (lambda a: ffnkit.route(a, 1, scale=torch.ones((), requires_grad=True)), RuntimeError, "scale requires a grad"),
        (lambda a: ffnkit.gemm(a, a.T, alpha=torch.ones(1, requires_grad=True)), RuntimeError, "alpha requires a grad"),
        (lambda a: ffnkit.hadamard(a, scale=a), TypeError, "scale: expected a number"),
        (lambda a: ffnkit.linear(a[0].expand(1 << 22, 4), a[0, :3].expand(1 << 22, 3)), ValueError, "^weight: "),
        (lambda a: ffnkit.linear(a[0, 0].expand(1 << 22, 1 << 22), a), ValueError, "^weight: "),
        (lambda a: ffnkit.route(a[0].expand(1 << 32, 4), 4000), ValueError, "^top_k: "),
        (lambda a: ffnkit.hadamard(a, block=-1), ValueError, "block: expected a positive integer, got -1"),
        (lambda _: Activation(up_limit=0), ValueError, "up_limit: expected a positive number"),
        (lambda _: Activation("gelu", alpha=2), ValueError, "alpha: expected 1"),
        (lambda _: Activation("mish"), ValueError, "function: expected one of"),
        (lambda a: ffnkit.patch(a), TypeError, "model: expected a torch.nn.Module"),
    ],
)
def test_other_refusals(call, exception, message):
    with pytest.raises(exception, match=message):
        call(torch.ones(3, 4))


def test_numpy_refusals():
    a = np.ones((4, 4), np.float32)
    misaligned = np.zeros(65, np.uint8)[1:].view(np.float32).reshape(4, 4)
    for x, exception, message in [
        (a.astype(np.float64), TypeError, "x: .* got float64"),
        (a.astype(">f4"), TypeError, "x: .* got >f4"),
        (np.zeros((4, 4), "V2"), TypeError, "x: .* got void"),
        (np.ma.masked_array(a), TypeError, "x: .* got MaskedArray"),
        (misaligned, ValueError, "x: .* aligned"),
    ]:
        with pytest.raises(exception, match=message):
            ffnkit.linear(x, a)
    masked = np.ma.masked_array(a, a > 0)
    for call, name in [
        (lambda: compat.hadamard_transform(masked[:, :3]), "x"),
        (lambda: compat.moe_expert_hgemm(a, a[None, :3], np.ma.masked_array([4], [True]), [0]), "expert_counts"),
        (lambda: ffnkit.hadamard(a, scale=np.ma.masked_array(2.0, True)), "scale"),
        (lambda: ffnkit.linear(a, a.view(type("Metres", (np.ndarray,), {"__array_ufunc__": None}))), "weight"),
    ]:
        with pytest.raises(TypeError, match=f"^{name}: "):
            call()
    with pytest.raises(ValueError, match="out: expected a writable array"):
        ffnkit.linear(a, a, out=np.broadcast_to(a.copy(), (4, 4)))
