"""Living inside PyTorch: compilation, autograd, streams and threads."""

import os
import sys
import threading
import time

import ffnkit
import pytest
import torch
from conftest import needs_gpu
from ffnkit import Activation, compat
from helpers import layer, run_program
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

CLAMPED = Activation("gelu", up_limit=0.5)


def everything(x, gate, up, down):
    out = x.new_empty(len(x), len(gate))
    compat.LLGemm_Silu(torch.cat([gate, up]), x, out)
    return (
        out,
        ffnkit.mlp(x, gate, up, down, activation=CLAMPED, up_bias=up[:, 0]),
        ffnkit.gated_linear(x, gate, up, activation=Activation(gate_limit=1.0)),
        ffnkit.act_and_mul(x, activation="gelu", interleaved=True),
        compat.bf16_swiglu(x, up, gate),
        ffnkit.linear(x, gate, out_dtype=torch.float32),
        ffnkit.gemm(x, down, out, alpha=2.0, beta=1.0),
    )


def assert_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert a.dtype == b.dtype and torch.equal(a, b)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(device, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=dynamic)
    for tokens in (3, 20):
        tensors = layer(device, torch.bfloat16, (tokens,))
        assert_same(compiled(*tensors), everything(*tensors))


def test_compiles_when_imported_before_torch():
    program = """
import ffnkit, sys
print("torch" in sys.modules)
import torch
print(torch.compile(ffnkit.linear, fullgraph=True, backend="eager")(torch.ones(2), torch.ones(1, 2)).item())
"""
    assert run_program(program) == ["False", "2.0"]


class Layer(torch.nn.Module):
    def forward(self, *tensors):
        return ffnkit.mlp(*tensors)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "record",
    [
        lambda t: make_fx(Layer())(*t),
        lambda t: make_fx(Layer(), pre_dispatch=True)(*t),
        pytest.param(
            lambda t: torch.jit.trace(Layer(), t),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="no JIT"),
        ),
        lambda t: torch.export.export(Layer(), t).module(),
    ],
    ids=["make_fx", "pre_dispatch", "jit.trace", "export"],
)
def test_tracers_see_the_call(record):
    recorded, fresh = record(layer()), layer()
    assert torch.equal(recorded(*fresh), ffnkit.mlp(*fresh))


def test_fake_and_meta_tensors_give_shapes():
    with FakeTensorMode():
        assert ffnkit.gated_linear(*layer()[:3]).shape == (3, 96)
    result = ffnkit.mlp(*layer("meta"))
    assert result.is_meta and result.shape == (3, 64)


def test_gradients_are_never_dropped():
    x, weight, _, _ = layer()
    parameter = torch.nn.Parameter(weight)
    with pytest.raises(RuntimeError, match="weight requires a gradient"):
        ffnkit.linear(x, parameter)
    with pytest.raises(RuntimeError, match="weight requires a gradient"):
        torch.compile(ffnkit.linear, backend="eager")(x, parameter)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="x has a tangent"):
        ffnkit.linear(forward_ad.make_dual(x, x), weight)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(ffnkit.linear(x, parameter, out=torch.empty(3, 96)), ffnkit.linear(x, weight))


def test_autograd_notices_out_overwriting_a_saved_tensor():
    x, weight, _, _ = layer()
    saved = torch.ones(3, 96)
    loss = (torch.ones(96, requires_grad=True) * saved).sum()
    ffnkit.linear(x, weight, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_calls_leak_no_references():
    tensors = layer()
    out, irregular = torch.empty(64, 3).T, tensors[0].T.contiguous().T
    counts = [sys.getrefcount(t) for t in (*tensors, out, irregular)]
    ffnkit.mlp(irregular, *tensors[1:], out=out)
    with pytest.raises(ValueError):
        ffnkit.mlp(*tensors[:3], tensors[1], out=out)
    assert counts == [sys.getrefcount(t) for t in (*tensors, out, irregular)]


def test_releases_the_gil():
    x, weight = torch.ones(2, 2048, 2048)
    state = ["not started"]

    def work():
        state[0] = "in the call"
        ffnkit.linear(x, weight)
        state[0] = "finished"

    ffnkit.linear(x[:1], weight)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # the worker now keeps the GIL unless it lets go
    try:
        worker = threading.Thread(target=work)
        worker.start()
        time.sleep(0.002)
        seen = state[0]
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen == "in the call"


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux")
def test_uses_torchs_threads_and_survives_a_fork():
    program = """
import ffnkit, os, signal, time, torch
x, weight = torch.ones(8, 512), torch.ones(512, 512)
count = lambda: len(os.listdir("/proc/self/task"))
torch.set_num_threads(1)
before = count()
ffnkit.linear(x, weight)
print(count() - before)
torch.set_num_threads(2)
torch.ones(1 << 20).exp()
before = count()
ffnkit.linear(x, weight)
ffnkit.linear(x.numpy(), weight.numpy())
time.sleep(0.1)
print(count() - before, flush=True)
if os.fork() == 0:
    signal.alarm(60)
    os._exit(ffnkit.linear(x, weight)[7, 511].item() != 512)
print(os.wait()[1])
"""
    assert run_program(program) == ["0", "0", "0"]


@needs_gpu
@pytest.mark.parametrize("tokens", [4, 100])
def test_follows_the_current_stream(tokens):
    x, *weights = layer("cuda", torch.bfloat16, (tokens,))
    expected, late = ffnkit.mlp(x, *weights), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        result = ffnkit.mlp(late.copy_(x), *weights)
    torch.cuda.synchronize()
    assert torch.equal(result, expected)


@needs_gpu
@pytest.mark.parametrize("tokens", [4, 100])
def test_cuda_graph(tokens):
    x, *weights = layer("cuda", torch.float16, (tokens,))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ffnkit.mlp(ffnkit.mlp(x, *weights), *weights, constant_weights=True)
    x.normal_()
    ffnkit.mlp(x.repeat(50, 1), *weights)
    graph.replay()
    assert torch.equal(result, ffnkit.mlp(ffnkit.mlp(x, *weights), *weights))
