"""The operations as torch.ops.ffnkit, for torch.compile, torch.export and tensor subclasses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ffnkit import _native
from ffnkit._frameworks import gradient_error

_DTYPES = (None, torch.float32, torch.float16, torch.bfloat16)
_library = torch.library.Library("ffnkit", "DEF")  # type: ignore[no-untyped-call]
_ARGUMENT_NAMES: dict[str, tuple[str, ...]] = {}


def _register(name: str, schema: str, describe_result: Callable[..., tuple[int, int]]) -> None:
    """`schema` is the extension's arguments without `out`. `describe_result` gives the last size and dtype code."""
    _ARGUMENT_NAMES[name] = tuple(argument.split()[1] for argument in schema.split(", "))

    def run(*arguments: Any) -> Any:
        result = getattr(_native, name)(*(tuple(a) if isinstance(a, list) else a for a in arguments), None)
        if result is NotImplemented:
            raise TypeError(
                f"{_opaque_argument(name, arguments)}: expected an ordinary dense tensor on the CPU or a CUDA device"
            )
        return result

    def run_fake(x: Tensor, *arguments: Any) -> Tensor:
        columns, code = describe_result(x, *arguments)
        return x.new_empty((*x.shape[:-1], columns), dtype=_DTYPES[code])

    _library.define(f"{name}({schema}) -> Tensor")  # type: ignore[no-untyped-call]
    _library.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"ffnkit::{name}", run_fake, lib=_library)


def _opaque_argument(name: str, arguments: tuple[Any, ...]) -> str:
    for label, value in zip(_ARGUMENT_NAMES[name], arguments, strict=True):
        if isinstance(value, Tensor) and (
            type(value) not in (Tensor, torch.nn.Parameter)
            or value.layout != torch.strided
            or not (value.is_cpu or value.is_cuda)
        ):
            return label
    return _ARGUMENT_NAMES[name][0]


_register(
    "linear",
    "Tensor x, Tensor weight, Tensor? bias, int out_dtype, bool constant_weights",
    lambda x, weight, bias, out_dtype, _: (weight.shape[0], out_dtype),
)
_register(
    "gated_linear",
    "Tensor x, Tensor gate, Tensor up, Tensor? gate_bias, Tensor? up_bias, float[] activation, bool constant_weights",
    lambda x, gate, *_: (gate.shape[0], 0),
)
_register(
    "mlp",
    "Tensor x, Tensor gate, Tensor up, Tensor down, Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, "
    "float[] activation, bool constant_weights",
    lambda x, gate, up, down, *_: (down.shape[0], 0),
)
_register(
    "gemm",
    "Tensor a, Tensor b, Tensor? c, float alpha, float beta, int out_dtype, bool constant_weights",
    lambda a, b, c, alpha, beta, out_dtype, _: (b.shape[-1], out_dtype),
)
_register("act_and_mul", "Tensor x, float[] activation, bool interleaved", lambda x, *_: (x.shape[-1] // 2, 0))


def _check_tensor(label: str, value: object, first: Tensor) -> None:
    if not isinstance(value, Tensor):
        return
    if value.device != first.device:  # or one meta tensor would turn the call into one that computes nothing
        raise ValueError(f"{label}: expected device {first.device}, like the input, got {value.device}")
    if value.requires_grad and torch.is_grad_enabled():
        raise gradient_error(label)
    forward_ad: Any = torch.autograd.forward_ad
    if not torch.compiler.is_dynamo_compiling() and forward_ad.unpack_dual(value).tangent is not None:
        raise RuntimeError(f"{label} has a tangent, but this operation has no forward-mode derivative")


def dispatch(name: str, *arguments: Any) -> Any:
    """Calls an operator with the extension's arguments."""
    *inputs, out = arguments
    if not isinstance(inputs[0], Tensor):
        raise TypeError(f"{_ARGUMENT_NAMES[name][0]}: expected a torch tensor, got {type(inputs[0]).__name__}")
    for label, value in zip((*_ARGUMENT_NAMES[name], "out"), arguments, strict=True):
        _check_tensor(label, value, inputs[0])
    result = getattr(torch.ops.ffnkit, name)(*inputs)
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError(f"out: expected shape {tuple(result.shape)}, got {tuple(out.shape)}")
    if out.dtype != result.dtype:
        raise TypeError(f"out: expected dtype {result.dtype}, got {out.dtype}")
    return out.copy_(result)
