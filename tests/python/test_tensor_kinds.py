"""Tensors whose values are not simply in their memory, and tools that must see each call: for every operation."""

import ffnkit
import pytest
import torch
from ffnkit._torch.operators import OPERATORS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

SHAPES = {
    "linear": {"x": (3, 8), "weight": (4, 8), "bias": (4,), "residual": (3, 4)},
    "gated_linear": {"x": (3, 8), "gate": (4, 8), "up": (4, 8), "gate_bias": (4,), "up_bias": (4,)},
    "mlp": {"x": (3, 8), "gate": (4, 8), "up": (4, 8), "down": (8, 4), "up_bias": (4,), "down_bias": (8,)},
    "gemm": {"a": (3, 8), "b": (8, 4), "c": (3, 4)},
    "act_and_mul": {"x": (3, 8)},
    "grouped_linear": {"x": (3, 8), "weight": (2, 4, 8), "offsets": [0, 1, 3], "bias": (2, 4)},
    "route": {"logits": (3, 8), "bias": (8,)},
    "moe": {
        "x": (3, 8), "gate": (2, 4, 8), "up": (2, 4, 8), "down": (2, 8, 4), "ids": [[0, 1], [1, 1], [2, 0]],
        "weights": (3, 2), "down_bias": (2, 8),
    },
    "moe_block": {
        "x": (3, 8), "router": (2, 8), "gate": (2, 4, 8), "up": (2, 4, 8), "down": (2, 8, 4), "router_bias": (2,),
        "residual": (3, 8),
    },
    "hadamard": {"x": (3, 8), "matrix": (2, 2)},
}  # fmt: skip
OPTIONS = {
    "gated_linear": {"activation": "swiglu_oai"},
    "mlp": {"activation": ffnkit.Activation("gelu", activated_limit=0.5, up_offset=2)},
    "gemm": {"alpha": 2, "beta": -1},
    "act_and_mul": {"activation": "gelu_tanh", "interleaved": True},
    "route": {"top_k": 2, "renormalize": True, "scale": 2.5},
    "moe_block": {"top_k": 2, "scoring": "sigmoid", "scale": 2.5},
    "hadamard": {"scale": 0.5},
}
MULTIPLY_ADDS = {"linear": 96, "gated_linear": 192, "mlp": 288, "gemm": 96, "grouped_linear": 96, "moe": 576}
MULTIPLY_ADDS["moe_block"] = 48 + 576
every_operation = pytest.mark.parametrize("name", OPERATORS)
every_argument = pytest.mark.parametrize(("name", "argument"), [(n, a) for n in OPERATORS for a in SHAPES[n]])


def tensors_for(name, device="cpu"):
    make = {tuple: torch.randn, list: torch.tensor}
    return {argument: make[type(shape)](shape, device=device) for argument, shape in SHAPES[name].items()}


def run(name, tensors, **changes):
    return tree_leaves(getattr(ffnkit, name)(**tensors | OPTIONS.get(name, {}) | changes))[0]


class Sharded(torch.nn.Parameter):  # as every weight in vLLM is
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        return super().__torch_function__(function, types, arguments, keywords or {})


class Labelled(torch.nn.Parameter):
    label = "adds nothing but this"


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        return function(*tree_map_only(Wrapper, lambda wrapper: wrapper.inner, arguments), **keywords or {})


class Stubborn(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        raise NotImplementedError(f"{function} is not supported")


def shrunk(tensor, nbytes):
    view = torch.cat([tensor.flatten()] * 2)[tensor.numel() :].view(tensor.shape)
    view.untyped_storage().resize_(nbytes(view.untyped_storage().nbytes()))
    return view


SAME_VALUES = {
    "negated": lambda tensor: torch._neg_view(-tensor),
    "parameter": lambda tensor: Labelled(tensor, requires_grad=False),
    "sharded": lambda tensor: Sharded(tensor, requires_grad=False),
    "wrapped": Wrapper,
    "copy on write": torch._lazy_clone,
}
REFUSED = {
    "freed": lambda tensor: shrunk(tensor, lambda _: 0),
    "shrunk": lambda tensor: shrunk(tensor, lambda nbytes: nbytes - 1),
    "sparse": torch.Tensor.to_sparse,
    "nested": lambda tensor: torch.nested.nested_tensor([tensor, tensor]),
    "quantised": lambda tensor: torch.quantize_per_tensor(tensor.float(), 1, 0, torch.qint8),
    "stubborn": Stubborn,
}


@every_argument
def test_other_forms_of_the_same_values(device, name, argument):
    tensors = tensors_for(name, device)
    for kind, convert in SAME_VALUES.items():
        assert torch.equal(run(name, tensors, **{argument: convert(tensors[argument])}), run(name, tensors)), kind


@every_argument
@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_read_is_refused_by_name(device, name, argument):
    tensors = tensors_for(name, device)
    for convert in REFUSED.values():
        with pytest.raises((TypeError, ValueError), match=f"^{argument}: "):
            run(name, tensors, **{argument: convert(tensors[argument])})


@pytest.mark.parametrize("name", sorted(set(OPERATORS) - {"route"}))
def test_unusual_outputs(name):
    tensors = tensors_for(name)
    expected = run(name, tensors)
    assert torch.equal(run(name, tensors, out=torch._neg_view(torch.zeros_like(expected))), expected)
    original = torch.zeros_like(expected)
    assert torch.equal(run(name, tensors, out=torch._lazy_clone(original)), expected) and not original.any()
    with pytest.raises(ValueError, match=r"^out: .*freed or shrunk"):
        run(name, tensors, out=REFUSED["shrunk"](expected))
    with torch.profiler.profile(), pytest.raises(ValueError, match=r"^out: .*do not share memory"):
        run(name, tensors, out=torch.zeros(16).as_strided(expected.shape, (1, 1)))


def numerical_jacobian(function, x, step=1e-2):
    steps = step * torch.eye(x.numel()).view(-1, *x.shape)
    columns = [(function(x + each) - function(x - each)) / (2 * step) for each in steps]
    return torch.stack(columns, -1).view(*columns[0].shape, *x.shape)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("jacobian", [torch.func.jacrev, torch.func.jacfwd, None])
@pytest.mark.parametrize("name", ["linear", "gated_linear", "gemm", "act_and_mul", "route", "hadamard"])
def test_a_derivative_through_vmap_is_right_or_refused(name, jacobian):
    tensors = tensors_for(name)
    first = next(iter(tensors))
    function = torch.vmap(lambda x: run(name, tensors, **{first: x}))
    x = torch.stack([tensors[first], tensors[first].flip(0)])
    derive = jacobian(function) if jacobian else lambda x: torch.autograd.functional.jacobian(function, x)
    if name == "hadamard" and jacobian:
        with pytest.raises(RuntimeError, match=r"^x (requires a gradient|has a tangent)"):
            derive(x)
    else:
        torch.testing.assert_close(derive(x), numerical_jacobian(function, x, 1e-3), rtol=2e-2, atol=2e-2)


class Operation(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, tensors):
        return run(self.name, tensors)


@every_operation
def test_an_exported_program_has_gradients(name):
    tensors = tensors_for(name)
    program = torch.export.export(Operation(name), (tensors,)).module()
    for argument, tensor in tensors.items():
        if not tensor.is_floating_point() or (name, argument) in [("hadamard", "matrix"), ("route", "bias")]:
            continue

        def function(value, argument=argument):
            return program(tensors | {argument: value})

        torch.testing.assert_close(function(tensor.clone().requires_grad_()), run(name, tensors), rtol=1e-4, atol=1e-4)
        derivative = torch.autograd.functional.jacobian(function, tensor)
        torch.testing.assert_close(derivative, numerical_jacobian(function, tensor, 1e-3), rtol=2e-2, atol=2e-2)


@every_operation
def test_the_profiler_the_flop_counter_and_modes_see_each_call(device, name):
    tensors, seen = tensors_for(name, device), []
    expected = run(name, tensors)

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            seen.append(str(function))
            return function(*arguments, **keywords or {})

    class Operators(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    profile, counter = torch.profiler.profile(), FlopCounterMode(display=False)
    for tool in (profile, counter, Functions(), Operators(), torch.device(device)):
        with tool:
            result = run(name, tensors)
        assert torch.equal(result, expected)
    on_the_host = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CPU]
    assert [event.name for event in on_the_host].count(f"ffnkit::{name}") == 1
    assert counter.get_total_flops() == 2 * MULTIPLY_ADDS.get(name, 0)
    assert [text for text in seen if "ffnkit" in text] == [f"ffnkit.{name}", f"ffnkit.{name}.default"]


@every_operation
def test_functionalize_and_inference_mode(name):
    tensors = tensors_for(name)
    expected = run(name, tensors)
    assert torch.equal(torch.func.functionalize(lambda tensors: run(name, tensors))(tensors), expected)
    with torch.inference_mode():
        assert torch.equal(run(name, {key: SAME_VALUES["negated"](value) for key, value in tensors.items()}), expected)


@pytest.mark.parametrize("name", ["linear", "gated_linear", "mlp", "gemm", "grouped_linear", "moe"])
def test_shapes_are_checked_on_meta_tensors_and_for_derivatives(name):
    tensors = tensors_for(name)
    first, second, *_ = tensors
    narrow = tensors[first][:, :7]
    with pytest.raises(ValueError, match=f"^{second}: "):
        run(name, {key: tensor.to("meta") for key, tensor in (tensors | {first: narrow}).items()})
    with pytest.raises(ValueError, match=f"^{second}: "):
        torch.vmap(lambda x: run(name, tensors, **{first: x}))(narrow[None].requires_grad_())
