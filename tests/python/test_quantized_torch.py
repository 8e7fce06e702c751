"""Quantised weights inside PyTorch: gradients, compilation, export and the profiler."""

import io
import sys

import ffnkit
import pytest
import torch
import torch.nn.functional as F
from ffnkit import Quantized
from helpers import assert_rounded
from quantized_weights import arguments, random_weight, values
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode


def three(*experts, device="cpu"):
    kinds = {"gptq_order": (64, 128), "fp8_block": (64, 128), "nvfp4": (128, 64)}
    return [random_weight(kind, *experts, *shape, device=device) for kind, shape in kinds.items()]


def plain_mlp(x, gate, up, down, up_bias=None):
    gate, up, down = (values(weight).to(x.dtype) for weight in (gate, up, down))
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up, up_bias), down)


def assert_same_gradients(function, reference, *inputs, roundings=4):
    ours = [tensor.clone().requires_grad_() for tensor in inputs]
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    result, expected = function(*ours), reference(*exact)
    seed = torch.randn_like(result)
    gradients = torch.autograd.grad(result, ours, seed), torch.autograd.grad(expected, exact, seed.double())
    for tensor, actual, wanted in zip(inputs, *gradients, strict=True):
        assert actual.dtype == tensor.dtype
        assert_rounded(actual, wanted, roundings)


def test_gradients_of_linear(device, dtype):
    weight = random_weight("int4_order", 48, 128, device=device).contiguous()[1::2]
    x, bias = torch.randn(2, 3, 128).to(device, dtype), torch.randn(24, device=device)
    assert_same_gradients(
        lambda x, bias: ffnkit.linear(x, weight, bias, out_dtype=torch.float32),
        lambda x, bias: F.linear(x, weight.dequantize().double(), bias),
        x,
        bias,
    )


def moe_both_ways(device):
    weights, ids = three(3, device=device), torch.tensor([[0, 2], [2, 2], [7, 0]], device=device)

    def reference(x, shares):
        experts = enumerate(zip(*weights, strict=True))
        return sum(plain_mlp(x, *own) * (shares * (ids == expert)).sum(-1, keepdim=True) for expert, own in experts)

    return lambda x, shares: ffnkit.moe(x, *weights, ids, shares), reference, (3, 128), (3, 2)


def mlp_both_ways(device):
    weights = three(device=device)
    return (
        lambda x, bias: ffnkit.mlp(x, *weights, up_bias=bias),
        lambda x, bias: plain_mlp(x, *weights, bias),
        (3, 128),
        (64,),
    )


def grouped_linear_both_ways(device):
    weight, offsets = random_weight("q4_0", 3, 16, 64, device=device), torch.tensor([0, 2, 2, 4], device=device)

    def reference(x):
        dense = weight.dequantize().double()
        return torch.cat([x[:2] @ dense[0].T, x[2:4] @ dense[2].T, x.new_zeros(1, 16)])

    return lambda x: ffnkit.grouped_linear(x, weight, offsets), reference, (5, 64)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("both_ways", [mlp_both_ways, moe_both_ways, grouped_linear_both_ways])
def test_gradients_of_layers(both_ways, compiled, device):
    function, reference, *shapes = both_ways(device)
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same_gradients(function, reference, *(torch.randn(shape, device=device) for shape in shapes))


def test_second_derivatives():
    weight, x = random_weight("q8_0", 8, 32), torch.randn(32, requires_grad=True)
    hessian = torch.autograd.functional.hessian(lambda x: ffnkit.linear(x, weight).square().sum() / 2, x)
    assert_rounded(hessian, weight.dequantize().double().T @ weight.dequantize().double())


def test_the_backward_never_holds_a_large_weight_whole():
    weight, x = random_weight("q4_0", 8200, 1024), torch.randn(1, 1024, requires_grad=True)
    loss = ffnkit.linear(x, weight).sum()
    with torch.profiler.profile(profile_memory=True) as profile:
        loss.backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 16 << 20
    assert_rounded(x.grad[0], weight.dequantize().sum(0, dtype=torch.float64), 4)


def test_gradients_that_do_not_exist_are_refused():
    given = arguments("int8", 8, 32)
    weight, x = Quantized(**given | {"scales": torch.nn.Parameter(given["scales"])}), torch.ones(32)
    for use in (weight.dequantize, lambda: ffnkit.linear(x, weight)):
        with pytest.raises(RuntimeError, match=r"weight\.scales requires a gradient"):
            use()
        with torch.no_grad():
            use()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="x has a tangent"):
        ffnkit.linear(torch.autograd.forward_ad.make_dual(x, x), Quantized(**given))


class Layer(torch.nn.Module):
    """It has one weight as an attribute, makes one from its buffers, and is given the third."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.both = random_weight("int4_zeros", 128, 128, device=device)
        for name, value in arguments("gptq_order", 128, 64).items():
            if torch.is_tensor(value):
                self.register_buffer(name, value.to(device))

    def forward(self, x, other):
        down = Quantized("gptq", self.data, self.scales, zeros=self.zeros, order=self.order, block=(1, 64))
        hidden = ffnkit.mlp(x, self.both[0::2], self.both.chunk(2)[1], down, quantize_x=True)
        rounded = ffnkit.quantize(hidden, "int4")
        return ffnkit.linear(hidden, other[1]), other[:, 1:].dequantize(x.dtype), ffnkit.linear(x, rounded)


def inputs(tokens=3, device="cpu"):
    return torch.randn(tokens, 128, device=device).bfloat16(), random_weight("fp8_block", 2, 20, 128, device=device)


def assert_same(actual, expected):
    assert all(torch.equal(a, b) for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_compiles_as_one_graph(device, backend, dynamic):
    torch.compiler.reset()
    layer = Layer(device)
    compiled = torch.compile(layer, fullgraph=True, backend=backend, dynamic=dynamic)
    for tokens in (3, 20 if dynamic else 3):
        given = inputs(tokens, device)
        assert_same(compiled(*given), layer(*given))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_exports_and_saves(strict):
    layer, file = Layer(), io.BytesIO()
    program = torch.export.export(layer, inputs(), strict=strict)
    program.example_inputs = None
    torch.export.save(program, file)
    file.seek(0)
    fresh = inputs()
    assert_same(torch.export.load(file).module()(*fresh), layer(*fresh))


def test_modes_and_the_profiler_see_the_call():
    weights, x, seen = three(), torch.randn(3, 128), []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    with Watcher():
        result = ffnkit.mlp(x, *weights)
    assert seen == [torch.ops.ffnkit.quantized_mlp.default] and torch.equal(result, ffnkit.mlp(x, *weights))
    with torch.profiler.profile() as profile:
        ffnkit.mlp(x, *weights)
    assert "ffnkit::quantized_mlp" in [event.name for event in profile.events()]
    with FlopCounterMode(display=False) as counter:
        ffnkit.mlp(x, *weights)
    assert counter.get_total_flops() == 2 * 3 * 3 * 64 * 128


def test_meta_tensors_give_shapes_and_errors():
    given = {name: v.to("meta") if torch.is_tensor(v) else v for name, v in arguments("gptq_order", 8, 128).items()}
    weight = Quantized(**given)
    assert ffnkit.linear(torch.ones(3, 128, device="meta"), weight).shape == (3, 8)
    assert weight.dequantize().shape == weight.contiguous().shape == (8, 128)
    with pytest.raises(ValueError, match=r"weight: expected shape \[8, 64\]"):
        ffnkit.linear(torch.ones(3, 64, device="meta"), weight)


@pytest.mark.parametrize(
    ("field", "value"), [(0, 1), (0, 17), (1, 2), (2, 9), (3, 136), (4, 0), (5, 16), (6, 1), (7, 2), (6, -1)]
)
def test_an_operator_refuses_a_layout_that_the_arrays_do_not_have(field, value):
    weight = random_weight("int4", 8, 128)
    layout = list(weight.layout)
    assert torch.equal(torch.ops.ffnkit.dequantize(*weight.parts, layout, 1), weight.dequantize())
    layout[field] = value
    with pytest.raises((ValueError, TypeError), match=r"^weight"):
        torch.ops.ffnkit.dequantize(*weight.parts, layout, 1)


def test_calls_leak_no_references():
    weights, x = three(), torch.randn(3, 128)
    held = [weights[0], weights[0].parts, weights[0].layout, weights[0].parts.order]
    counts = [sys.getrefcount(each) for each in held]
    ffnkit.mlp(x, *weights)
    with pytest.raises(ValueError):
        ffnkit.mlp(x, *weights[:2], weights[0])
    assert counts == [sys.getrefcount(each) for each in held]
