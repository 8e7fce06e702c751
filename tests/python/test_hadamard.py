"""hadamard, its gradient, and the drop-in names."""

import hashlib

import ffnkit
import numpy as np
import pytest
import scipy.linalg
import torch
import torch.nn.functional as F
from ffnkit import compat
from helpers import assert_rounded, integers

BOTH = {
    36: "d674d8240e6b622b",
    40: "b36c95bcae918f98",
    52: "9ee082772819b105",
    60: "091e76fba0aef583",
    108: "690a34c6c9ed2f0e",
    140: "b9ff01506ffe4db5",
    156: "99a1b852ce559ffd",
    172: "378ef12c7cc31f3e",
}
CHECKSUMS = {
    "fht": BOTH | {12: "862ec4fbae3ba2a8", 20: "9fb6a69379ab64f7", 28: "43bce2e98e9fcf6e"},
    "quarot": BOTH | {12: "67507aecbe2abee5", 20: "f54960fecf1ccf70", 28: "a6cb994c78f9acd4"},
}
MATRICES = [(family, order) for family, orders in CHECKSUMS.items() for order in orders]


def matrix_of(order, family="fht", device="cpu"):
    return ffnkit.hadamard(torch.eye(order, device=device), order=order, family=family).T.contiguous()


def dense(matrix, size):
    return torch.kron(matrix.double(), torch.from_numpy(scipy.linalg.hadamard(size)).to(matrix.device, torch.float64))


@pytest.mark.parametrize(("family", "order"), MATRICES)
def test_matrices_have_their_checksums(device, family, order):
    signs = matrix_of(order, family, device).to("cpu", torch.int8).numpy()
    assert hashlib.sha256(signs.tobytes()).hexdigest()[:16] == CHECKSUMS[family][order]


@pytest.mark.parametrize("bits", range(13))
def test_powers_of_two_match_scipy(device, dtype, bits):
    x = integers(2, 3, 1 << bits, device=device, dtype=dtype)
    assert torch.equal(ffnkit.hadamard(x), (x.double() @ dense(torch.ones(1, 1, device=device), 1 << bits)).to(dtype))


@pytest.mark.parametrize(
    ("family", "length", "order"),
    [("fht", 320, 20), ("quarot", 320, 40), ("quarot", 20, 20), ("fht", 1408, 44), ("quarot", 2880, 180)],
)
def test_families_choose_their_orders(family, length, order):
    x = integers(3, length)
    assert torch.equal(
        ffnkit.hadamard(x, family=family).double(), x.double() @ dense(matrix_of(order, family), length // order).T
    )


@pytest.mark.parametrize("length", [2, 64, 4096, 65536, 12, 3072, 5120, 14336, 57344, 11008, 18944, 4864, 1408, 2880])
def test_bfloat16_has_the_error_of_one_rounding(device, length):
    x, scale = torch.randn(1 + 300000 // length, length, device=device).bfloat16(), 0.9 * length**-0.5
    exact = ffnkit.hadamard(x.float(), scale=scale)
    torch.testing.assert_close(
        ffnkit.hadamard(exact, scale=1 / (scale * length), transpose=True), x.float(), rtol=0, atol=2e-5
    )
    assert (ffnkit.hadamard(x, scale=scale) - exact).norm() / exact.norm() < 1.75e-3


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(("family", "order"), [("fht", 1), *MATRICES])
def test_gradients_match_a_dense_matrix(device, family, order, transpose):
    x, gradient = integers(3, 4 * order, device=device).requires_grad_(), integers(3, 4 * order, device=device)
    matrix = 0.5 * dense(matrix_of(order, family, device), 4).float()
    results = [
        ffnkit.hadamard(x, scale=0.5, family=family, order=order, transpose=transpose),
        x @ (matrix if transpose else matrix.T),
    ]
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(result, x, gradient)[0] for result in results))


def test_a_callers_matrix_with_blocks(device, dtype):
    x, matrix = (
        torch.randn(5, 3 * 7 * 16, device=device).to(dtype).requires_grad_(),
        torch.randn(7, 7, device=device).to(dtype).T,
    )
    whole = torch.block_diag(*[dense(matrix.contiguous(), 16)] * 3)
    result = ffnkit.hadamard(x, matrix=matrix, block=7 * 16)
    assert_rounded(result, x.double() @ whole.T)
    assert_rounded(torch.autograd.grad(result, x, x)[0], x.double() @ whole)
    with pytest.raises(RuntimeError, match="matrix requires a gradient"):
        ffnkit.hadamard(x, matrix=matrix.requires_grad_(), block=7 * 16)


def test_second_derivatives():
    x = torch.randn(40, requires_grad=True)
    (gradient,) = torch.autograd.grad(ffnkit.hadamard(x).square().sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(gradient.sum(), x)[0], torch.full((40,), 80.0))


@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t[:, 8:56], lambda t: t[:, 1:49], lambda t: t[:, ::2], lambda t: t.T]
)
def test_in_place_in_any_view(device, view):
    buffer = integers(24, 96, device=device, dtype=torch.bfloat16)
    expected = buffer.clone()
    view(expected).copy_(ffnkit.hadamard(view(buffer).contiguous()))
    x = view(buffer)
    assert ffnkit.hadamard(x, out=x) is x and torch.equal(buffer, expected)


def test_compile_forward_and_backward(device):
    def function(x):
        return ffnkit.hadamard(x * 2, family="quarot", scale=0.25) + compat.hadamard_transform_28N(x)

    x, gradient = integers(3, 48, device=device).requires_grad_(), integers(3, 48, device=device)
    results = [torch.compile(function, fullgraph=True)(x), function(x)]
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(result, x, gradient)[0] for result in results))


@pytest.mark.parametrize(("suffix", "order"), [("", 1), ("_12N", 12), ("_20N", 20), ("_28N", 28), ("_40N", 40)])
@pytest.mark.parametrize(
    ("length_of", "size"), [(lambda k: k, 1), (lambda k: 2 * k, 2), (lambda k: 8 * k - 3, 8), (lambda k: 8 * k + 1, 16)]
)
def test_drop_in_names_pad_and_cut_back(device, suffix, order, length_of, size):
    function, length = getattr(compat, f"hadamard_transform{suffix}"), length_of(order)
    assert getattr(compat, f"fast_hadamard_transform{suffix}") is function
    x, gradient = integers(2, length, device=device).requires_grad_(), integers(2, length, device=device)
    matrix = dense(matrix_of(order, device=device), size).float()
    results = [function(x, 0.5), 0.5 * (F.pad(x, (0, order * size - length)) @ matrix.T)[:, :length]]
    assert torch.equal(*results) and results[0].is_contiguous()
    assert torch.equal(*(torch.autograd.grad(result, x, gradient)[0] for result in results))
    assert function(x.detach().cpu().numpy()).flags.c_contiguous
    assert np.array_equal(function(x.detach().cpu().numpy(), 0.5), results[1].detach().cpu())


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [
        (92 * 8, {}, "x: expected a length that has a Hadamard matrix, got 736; block=32 would work"),
        (6, {}, "got 6; block=2 would work"),
        (3 << 20, {}, "x: expected a length of at most 1048576, got 3145728; block=1048576 would work"),
        (60, {"order": 12}, "x: expected a length of 12 times a power of two, got 60; block=12 would work"),
        (64, {"order": 12}, "got 64; block=64, without order or matrix, would work"),
        (60, {"block": 30}, "block: expected a length that has a Hadamard matrix, got 30; block=60 would work"),
        (64, {"block": 24}, "block: expected a divisor of the row's length, 64, got 24"),
        (64, {"block": 0}, "block: expected a positive integer"),
        (92, {"order": 92}, "order: expected that of a built-in matrix"),
        (64, {"family": "paley"}, "family: expected one of 'fht', 'quarot'"),
        (64, {"matrix": torch.ones(4, 2)}, "matrix: expected a square"),
        (64, {"matrix": torch.ones(4, 4), "order": 8}, "order: expected that of the matrix, 4, got 8"),
    ],
)
def test_refusals(length, options, message):
    with pytest.raises(ValueError, match=message):
        ffnkit.hadamard(torch.zeros(length), **options)


def test_partial_overlap_is_refused_and_empty_input_is_not():
    buffer = torch.ones(72)
    with pytest.raises(ValueError, match="out: expected memory of its own, but it overlaps x"):
        ffnkit.hadamard(buffer[:64], out=buffer[8:])
    assert (buffer == 1).all()
    assert ffnkit.hadamard(torch.ones(0, 12)).shape == (0, 12) and ffnkit.hadamard(torch.ones(3, 0)).shape == (3, 0)
