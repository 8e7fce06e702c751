"""What stands in for the functions that a traced forward may call."""

from collections.abc import Callable
from typing import Any

from ffnkit._models.shapes import known
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._models.symbols import Parameter, Symbol, derived, matrix_of, operand_of, project, value_of


def activating(function: str) -> Callable[..., Symbol]:
    def activate(input: Symbol, inplace: bool = False) -> Symbol:
        result = input._derive("activate", function)
        return input._become(result) if inplace else result

    return activate


def _gelu(input: Symbol, approximate: str = "none") -> Symbol:
    return activating({"none": "gelu", "tanh": "gelu_tanh"}[approximate])(input)


def _linear(input: Symbol, weight: Parameter, bias: Parameter | None = None) -> Symbol:
    product = project(input, *matrix_of(weight, input))
    return product if bias is None else product + bias


def _addmm(input: Parameter, mat1: Symbol, mat2: Parameter) -> Symbol:
    return _linear(mat1, mat2.t(), input)


def _dropout(input: Symbol, p: float = 0.5, training: bool = True, inplace: bool = False) -> Symbol:
    if training and p:
        raise NotEquivalent("applies dropout")
    return input


def _norm(kind: str, input: Symbol, shape: tuple[int, ...], weight: Any, bias: Any, eps: Any) -> Symbol:
    if len(shape) != 1 or eps is None:
        raise NotEquivalent("has a norm over several dimensions, or with no eps")
    return input._along_last(-1, "norm", kind, operand_of(weight), operand_of(bias), eps)


def _layer_norm(
    input: Symbol, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Symbol:
    return _norm("layer", input, normalized_shape, weight, bias, eps)


def _rms_norm(input: Symbol, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Symbol:
    return _norm("rms", input, normalized_shape, weight, None, eps)


def _zeros_like(input: Symbol) -> Symbol:
    return derived(input, ("zeros",), *map(known, value_of(input).shape.widths))


_METHODS = (
    "chunk",
    "clamp",
    "gather",
    "matmul",
    "mean",
    "mul",
    "pow",
    "rsqrt",
    "sigmoid",
    "softmax",
    "square",
    "sum",
    "topk",
)

# By where each is defined.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"torch.{name}": getattr(Symbol, name) for name in _METHODS},
    "torch._C._nn.gelu": _gelu,
    "torch._C._nn.linear": _linear,
    "torch.addmm": _addmm,
    "torch.nn.functional.dropout": _dropout,
    "torch.nn.functional.layer_norm": _layer_norm,
    "torch.nn.functional.relu": activating("relu"),
    "torch.nn.functional.rms_norm": _rms_norm,
    "torch.nn.functional.sigmoid": Symbol.sigmoid,
    "torch.nn.functional.silu": activating("silu"),
    "torch.nn.functional.softmax": Symbol.softmax,
    "torch.relu": activating("relu"),
    "torch.zeros_like": _zeros_like,
}
