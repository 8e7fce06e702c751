"""grouped_linear, route and moe."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import ffnkit
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import needs_gpu
from helpers import assert_rounded, integers


def experts(device="cpu", dtype=torch.float32, count=6, hidden=64, intermediate=40):
    shapes = [(count, intermediate, hidden), (count, intermediate, hidden), (count, hidden, intermediate)]
    return [(torch.randn(shape, device=device) / shape[2] ** 0.5).to(dtype) for shape in shapes]


def routing(tokens, device="cpu", count=6, top_k=2):
    weights, ids = torch.rand(*tokens, count, device=device).topk(top_k)
    return ids, weights


def exact_moe(x, gate, up, down, ids, weights):
    g, u = (torch.einsum("...k,enk->...en", x.double(), w.double()) for w in (gate, up))
    rows = torch.einsum("...en,ehn->...eh", (F.silu(g) * u).to(x.dtype).double(), down.double())
    shares = ((ids[..., None] == torch.arange(len(gate), device=x.device)) * weights[..., None].double()).sum(-2)
    return (rows * shares[..., None]).sum(-2)


@pytest.mark.parametrize("tokens", [(), (1,), (2, 5), (300,), (0,)])
def test_moe(device, dtype, tokens):
    arguments = (torch.randn(*tokens, 64, device=device).to(dtype), *experts(device, dtype), *routing(tokens, device))
    assert_rounded(ffnkit.moe(*arguments), exact_moe(*arguments), roundings=4)


def test_ids_out_of_range_are_skipped_and_repeats_count_twice(device, dtype):
    x, layer = torch.randn(3, 64, device=device).to(dtype), experts(device, dtype, count=4)
    for weight in layer:
        weight[1] = torch.nan
    ids = torch.tensor([[0, -1], [-1, 4], [2, 2]], device=device, dtype=torch.int32)
    weights = torch.tensor([[1, torch.nan], [torch.nan, 1], [1, 1]], device=device, dtype=dtype)
    result = ffnkit.moe(x, *layer, ids, weights, out=torch.full_like(x, torch.nan))
    assert_rounded(result[0], ffnkit.mlp(x[0], *(w[0] for w in layer)).double(), roundings=4)
    assert not result[1].any()
    assert_rounded(result[2], 2 * ffnkit.mlp(x[2], *(w[2] for w in layer)).double(), roundings=4)


def test_views_are_used_as_they_are(device):
    both, down = integers(5, 32, 48, device=device), integers(5, 24, 32, device=device)
    bias, x = integers(5, 48, device=device), integers(32, 7, device=device).T
    ids, weights = torch.randint(5, (3, 7), device=device).T, integers(7, 6, device=device)[:, ::2]
    views = [x, both.mT[:, 0::2], both.mT[:, 1::2], down.mT, ids, weights]
    options = {"activation": "relu", "gate_bias": bias[:, 0::2], "up_bias": bias[:, 1::2], "down_bias": down[:, 0]}
    assert torch.equal(ffnkit.moe(*views, **options), ffnkit.moe(*(v.contiguous() for v in views), **options))


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_grouped_linear(device, dtype, wrap):
    x, weight, bias = (integers(*shape, device=device, dtype=dtype) for shape in [(12, 16), (3, 8, 16), (3, 8)])
    offsets, counts = torch.tensor([9, 5, 1], device=device), torch.tensor([99, 0, 4], device=device, dtype=torch.int32)
    expected = torch.zeros(12, 8, device=device, dtype=dtype)
    expected[9:], expected[1:5] = F.linear(x[9:], weight[0], bias[0]), F.linear(x[1:5], weight[2], bias[2])
    function = wrap(ffnkit.grouped_linear)
    assert torch.equal(function(x, weight, offsets, counts, bias=bias), expected)
    expected[0], expected[5:9] = 7, 7
    for out in (torch.full_like(expected, 7), torch.full((8, 12), 7, device=device, dtype=dtype).T):
        function(x, weight, offsets, counts, bias=bias, out=out)
        assert torch.equal(out, expected)
    boundaries = torch.tensor([0, 0, 12, 12], device=device)
    assert torch.equal(function(x, weight, boundaries), F.linear(x, weight[1]))


@pytest.mark.parametrize("layout", ["nk", "kn"])
def test_moe_expert_hgemm(device, layout):
    x, weights = (
        integers(7, 24, device=device, dtype=torch.float16),
        integers(2, 5, 24, device=device, dtype=torch.float16),
    )
    expected = torch.cat([x[:3] @ weights[1].T, x[3:] @ weights[0].T])
    stored = weights if layout == "nk" else weights.mT.contiguous()
    assert torch.equal(ffnkit.compat.moe_expert_hgemm(x, stored, [4, 3], [3, 0], layout=layout), expected)
    on_host = torch.tensor([4, 3]), torch.tensor([3, 0, 7])
    assert torch.equal(ffnkit.compat.moe_expert_hgemm(x, stored, *on_host, layout), expected)
    assert torch.equal(ffnkit.compat.moe_expert_hgemm(x, stored, *on_host), expected)


def test_route(device, dtype):
    logits = torch.randn(4, 5, 60, device=device).to(dtype)
    scores, order = logits.double().softmax(-1).sort(descending=True, stable=True)
    weights, ids = ffnkit.route(logits, 16, scale=2.5)
    assert ids.dtype == torch.int64 and torch.equal(ids, order[..., :16])
    torch.testing.assert_close(weights, 2.5 * scores[..., :16].float(), rtol=1e-5, atol=0)


def test_groups_score_their_two_best_or_their_best(device):
    logits = torch.tensor([[2.0, -9, 1, 1]], device=device)
    assert ffnkit.route(logits, 2, scoring="sigmoid", groups=2)[1].tolist() == [[2, 3]]
    assert ffnkit.route(logits, 2, scoring="sigmoid", groups=2, group_scoring="max")[1].tolist() == [[0, 1]]


def test_numpy():
    tensors = [torch.randn(3, 64), *experts()]
    logits = torch.randn(3, 6)
    weights, ids = ffnkit.route(logits.numpy(), 2)
    assert ids.dtype == np.int64 and weights.dtype == np.float32
    result = ffnkit.moe(*(t.numpy() for t in tensors), ids.astype(np.int32), weights)
    assert np.array_equal(result, ffnkit.moe(*tensors, *reversed(ffnkit.route(logits, 2))))
    assert not ffnkit.compat.moe_expert_hgemm(tensors[0].numpy(), tensors[1].numpy(), [0] * 6, [0] * 6).any()


def layer_with_router(x, logits, *layer):
    weights, ids = ffnkit.route(logits, 2, renormalize=True)
    return ffnkit.moe(x, *layer, ids, weights)


def test_compile(device):
    function, layer = torch.compile(layer_with_router, fullgraph=True, dynamic=True), experts(device, torch.bfloat16)
    for tokens in (3, 90):
        inputs = torch.randn(tokens, 64, device=device).bfloat16(), torch.randn(tokens, 6, device=device)
        assert torch.equal(function(*inputs, *layer), layer_with_router(*inputs, *layer))


@needs_gpu
@pytest.mark.parametrize("tokens", [2, 200])
def test_a_graph_follows_new_routing(dtype, tokens):
    x, logits, layer = torch.randn(tokens, 64).to("cuda", dtype), torch.randn(tokens, 6).cuda(), experts("cuda", dtype)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer_with_router(x, logits, *layer)
    for _ in range(3):
        x.normal_(), logits.normal_()
        graph.replay()
        assert torch.equal(result, layer_with_router(x, logits, *layer))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"ids": torch.zeros(3, 2)}, TypeError, "ids: expected dtype int32 or int64, got float32"),
        ({"ids": torch.zeros(3, 2, dtype=torch.uint8)}, TypeError, "ids: expected dtype int32 or int64, got uint8"),
        ({"ids": torch.zeros(4, 2).long()}, ValueError, "ids: expected size 3 in dimension 0, like x, got 4"),
        ({"weights": torch.zeros(3, 3)}, ValueError, r"weights: expected shape \[3, 2\], got \[3, 3\]"),
        ({"weights": torch.zeros(3, 2).half()}, TypeError, "weights: expected the input's dtype"),
        ({"weights": torch.zeros(3, 2).long()}, TypeError, "weights: expected dtype float32, float16 or bfloat16"),
        ({"up": torch.zeros(5, 40, 64)}, ValueError, "up: expected 6 experts, got 5"),
        ({"gate": torch.zeros(0, 40, 64)}, ValueError, "gate: expected at least 1 expert"),
        ({"down": torch.zeros(64, 40)}, ValueError, "down: expected 3 dimensions, got 2"),
        ({"down_bias": torch.zeros(1, 64)}, ValueError, "down_bias: expected 6 experts, got 1"),
        ({"weights": torch.zeros(3, 2, requires_grad=True)}, RuntimeError, "weights requires a gradient"),
    ],
)
def test_bad_moe_input(change, error, message):
    names = ["x", "gate", "up", "down", "ids", "weights"]
    arguments = dict(zip(names, [torch.randn(3, 64), *experts(), *routing((3,))], strict=True))
    out = torch.full((3, 64), 7.0)
    with pytest.raises(error, match=message):
        ffnkit.moe(**arguments | change, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"top_k": 13}, ValueError, "top_k: expected 0 to 12"),
        ({"top_k": -1}, ValueError, "top_k: expected an integer from 0"),
        ({"top_k": 2.5}, TypeError, "top_k: expected an integer"),
        ({"top_k": 4, "groups": 4}, ValueError, "top_k: expected 0 to 3"),
        ({"groups": 5}, ValueError, "groups: expected a divisor of the 12 experts, got 5"),
        ({"groups": 0}, ValueError, "groups: expected a positive integer"),
        ({"groups": 2, "top_groups": 3}, ValueError, "top_groups: expected 1 to 2, got 3"),
        ({"scoring": "tanh"}, ValueError, "scoring: expected one of 'softmax', 'sigmoid'"),
        ({"bias": torch.zeros(11)}, ValueError, "bias: expected length 12, got 11"),
        ({"scale": float("nan")}, ValueError, "scale: expected a finite number"),
    ],
)
def test_bad_route_input(options, error, message):
    with pytest.raises(error, match=message):
        ffnkit.route(torch.randn(3, 12), **{"top_k": 2} | options)


def test_bad_offsets():
    x, weight = torch.randn(4, 8), torch.randn(3, 2, 8)
    with pytest.raises(ValueError, match="offsets: expected length 4, one more than the experts, got 3"):
        ffnkit.grouped_linear(x, weight, torch.arange(3))
    with pytest.raises(ValueError, match="counts: expected length 3, one for each expert, got 0"):
        ffnkit.grouped_linear(x, weight, torch.arange(3), torch.arange(0))
    with pytest.raises(TypeError, match="offsets: expected a torch tensor or a NumPy array, got list"):
        ffnkit.grouped_linear(x, weight, [0, 1, 2, 4])


def test_the_distributed_example_on_two_gloo_ranks():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={port}", Path(__file__).parents[2] / "examples/distributed.py"]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("on 2 ranks matches") == 2
