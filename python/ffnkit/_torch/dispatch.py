"""The way of a call that the extension would not take directly: through torch's dispatcher, or to a refusal."""

import operator as builtin_operators
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import DeviceContext

from ffnkit import _native
from ffnkit._options import CONSTANT_WEIGHTS
from ffnkit._packed import Packed, Parts
from ffnkit._torch.checks import check_no_derivative, check_readable, has_own_dispatch
from ffnkit._torch.operators import OPERATORS, QUANTIZED_OPERATORS, Operator
from ffnkit._torch.weights import named_tensors


def _only_sets_the_default_device() -> bool:
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return len(modes) == 1 and type(modes[0]) is DeviceContext


def _checked_tensor(operator: Operator, name: str, value: object, first: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a torch tensor, got {type(value).__name__}")
    check_readable(name, value)
    if value.device != first.device:  # or one meta tensor would turn the call into one that computes nothing
        raise ValueError(f"{name}: expected device {first.device}, like {operator.names[0]}, got {value.device}")
    if value.ndim == 0:
        raise ValueError(f"{name}: expected at least 1 dimension, got 0")
    check_no_derivative(name, value, has_backward=name in operator.differentiable)
    return value


def _checked(operator: Operator, name: str, kind: str, value: Any, first: Tensor) -> Any:
    """The argument as the schema wants it."""
    if value is None and (kind.endswith("?") or (name == "gate" and "has_gate" in operator.names)):
        return None
    if kind.startswith("Weight") and isinstance(value, Packed):
        for label, part in zip(Parts._fields, value.parts, strict=True):
            if part is not None:
                _checked_tensor(operator, f"{name}.{label}", part, first)
        return value
    if kind.startswith(("Tensor", "Weight")):
        return _checked_tensor(operator, name, value, first)
    if kind == "int" and not isinstance(value, (int, torch.SymInt)):
        if not hasattr(value, "__index__"):
            raise TypeError(f"{name}: expected an integer, got {value!r}")
        return builtin_operators.index(value)
    return bool(value) if kind == "bool" else value


def _run(operator: Operator, arguments: dict[str, Any]) -> Any:
    return getattr(torch.ops.ffnkit, operator.name)(*operator.spread(list(arguments.values())))


def _run_eagerly(operator: Operator, arguments: dict[str, Any]) -> Any:
    tensors = dict(named_tensors(arguments.items()))
    subclasses = [name for name, tensor in tensors.items() if has_own_dispatch(tensor)]
    if "flags" in arguments and (subclasses or any(tensor.is_neg() for tensor in tensors.values())):
        arguments["flags"] &= ~CONSTANT_WEIGHTS  # the dispatcher may be about to write the weights that are read
    try:
        return _run(operator, arguments)
    except (TypeError, RuntimeError) as error:
        if not subclasses or str(error).partition(":")[0].partition(".")[0] in arguments:
            raise
        name, cause = subclasses[0], str(error).partition("\n")[0]
        kind = type(tensors[name]).__name__
        raise TypeError(
            f"{name}: expected a tensor that can run ffnkit::{operator.name}, got a {kind} ({cause})"
        ) from error


def _overlaps_itself(tensor: Tensor) -> bool:
    """Whether a stride is too short for the dimensions inside it."""
    steps = [(size - 1, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return any(
        stride <= sum(most * inner for j, (most, inner) in enumerate(steps) if j != i and inner <= stride)
        for i, (_, stride) in enumerate(steps)
    )


def _copy_into(out: Tensor, result: Tensor) -> Tensor:
    if out.shape != result.shape:
        raise ValueError(f"out: expected shape {tuple(result.shape)}, got {tuple(out.shape)}")
    if out.dtype != result.dtype:
        raise TypeError(f"out: expected dtype {result.dtype}, got {out.dtype}")
    if not out.is_contiguous() and _overlaps_itself(out):
        raise ValueError("out: expected elements that do not share memory, got an expanded view")
    return out.copy_(result)


def dispatch(name: str, *given: Any) -> Any:
    """Takes the extension's arguments."""
    compiling = torch.compiler.is_dynamo_compiling()
    if not compiling and _only_sets_the_default_device():  # which no operation of ffnkit's depends on
        with torch._C.DisableTorchFunction():
            result = _native.direct[name](*given)
        if result is not NotImplemented:
            return result

    is_quantized = name in QUANTIZED_OPERATORS and any(isinstance(value, Packed) for value in given)
    operator = (QUANTIZED_OPERATORS if is_quantized else OPERATORS)[name]
    first = given[0].parts.data if name == "dequantize" else given[0]
    arguments = {
        label: _checked(operator, label, kind, value, first)
        for label, kind, value in zip(operator.names, operator.kinds, given, strict=False)
    }
    out = _checked(operator, "out", "Tensor?", given[-1], first) if operator.takes_out else None
    result = _run(operator, arguments) if compiling else _run_eagerly(operator, arguments)
    return result if out is None else _copy_into(out, result)
