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


def _run(name: str, arguments: tuple[Any, ...], *out: Tensor | None) -> Any:
    result = getattr(_native, name)(*(tuple(a) if isinstance(a, list) else a for a in arguments), *out)
    if result is NotImplemented:
        raise TypeError(
            f"{_opaque_argument(name, arguments)}: expected an ordinary dense tensor on the CPU or a CUDA device"
        )
    return result


def _define(name: str, schema: str, results: str, run: Callable[..., Any], run_fake: Callable[..., Any]) -> None:
    _ARGUMENT_NAMES[name] = tuple(argument.split()[1] for argument in schema.split(", "))
    _library.define(f"{name}({schema}) -> {results}")  # type: ignore[no-untyped-call]
    _library.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"ffnkit::{name}", run_fake, lib=_library)


def _rows_like(x: Tensor, columns: int, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], columns), dtype=dtype)


def _register(name: str, schema: str, describe_result: Callable[..., tuple[int, int]]) -> None:
    """`schema` is the extension's arguments without `out`. `describe_result` gives the last size and dtype code."""

    def run_fake(x: Tensor, *arguments: Any) -> Tensor:
        columns, code = describe_result(x, *arguments)
        return _rows_like(x, columns, _DTYPES[code])

    _define(name, schema, "Tensor", lambda *arguments: _run(name, arguments, None), run_fake)


def _opaque_argument(name: str, arguments: tuple[Any, ...]) -> str:
    for label, value in zip(_ARGUMENT_NAMES[name], arguments, strict=False):
        if isinstance(value, Tensor) and (
            type(value) not in (Tensor, torch.nn.Parameter)
            or value.layout != torch.strided
            or not (value.is_cpu or value.is_cuda)
        ):
            return label
    return _ARGUMENT_NAMES[name][0]


_register(
    "linear",
    "Tensor x, Tensor weight, Tensor? bias, int out_dtype, int flags",
    lambda x, weight, bias, out_dtype, _: (weight.shape[0], out_dtype),
)
_register(
    "gated_linear",
    "Tensor x, Tensor gate, Tensor up, Tensor? gate_bias, Tensor? up_bias, float[] activation, int flags",
    lambda x, gate, *_: (gate.shape[0], 0),
)
_register(
    "mlp",
    "Tensor x, Tensor gate, Tensor up, Tensor down, Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, "
    "float[] activation, int flags",
    lambda x, gate, up, down, *_: (down.shape[0], 0),
)
_register(
    "gemm",
    "Tensor a, Tensor b, Tensor? c, float alpha, float beta, int out_dtype, int flags",
    lambda a, b, c, alpha, beta, out_dtype, _: (b.shape[-1], out_dtype),
)
_register("act_and_mul", "Tensor x, float[] activation, bool interleaved", lambda x, *_: (x.shape[-1] // 2, 0))
_register(
    "moe",
    "Tensor x, Tensor gate, Tensor up, Tensor down, Tensor ids, Tensor weights, Tensor? gate_bias, Tensor? up_bias, "
    "Tensor? down_bias, float[] activation, int flags",
    lambda x, gate, up, down, *_: (down.shape[1], 0),
)
_register(
    "hadamard",
    "Tensor x, float scale, int family, int order, Tensor? matrix, int block, bool transpose",
    lambda x, *_: (x.shape[-1], 0),
)
_define(
    "grouped_linear",  # the result starts as a copy of `out`, for the rows in no group
    "Tensor x, Tensor weight, Tensor offsets, Tensor? counts, Tensor? bias, int flags, Tensor? out",
    "Tensor",
    lambda *a: _run(
        "grouped_linear", a[:-1], None if a[-1] is None else a[-1].clone(memory_format=torch.contiguous_format)
    ),
    lambda x, weight, *_: _rows_like(x, weight.shape[1]),
)
_define(
    "route",
    "Tensor logits, int top_k, int scoring, bool renormalize, Tensor? bias, int groups, int top_groups, "
    "int group_scoring, float scale",
    "(Tensor, Tensor)",
    lambda *arguments: _run("route", arguments),
    lambda logits, top_k, *_: (_rows_like(logits, top_k, torch.float32), _rows_like(logits, top_k, torch.int64)),
)


def _remember_transform(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, *ctx.options, matrix, ctx.block, ctx.transpose = inputs
    ctx.save_for_backward(matrix)


def _transform_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.needs_input_grad[4]:
        raise gradient_error("matrix")
    result = torch.ops.ffnkit.hadamard(gradient, *ctx.options, *ctx.saved_tensors, ctx.block, not ctx.transpose)
    return result, None, None, None, None, None, None


torch.library.register_autograd(
    "ffnkit::hadamard", _transform_gradient, setup_context=_remember_transform, lib=_library
)


def _check_tensor(label: str, value: object, first: Tensor, differentiable: bool) -> None:
    if not isinstance(value, Tensor):
        return
    if value.device != first.device:  # or one meta tensor would turn the call into one that computes nothing
        raise ValueError(f"{label}: expected device {first.device}, like the input, got {value.device}")
    if value.requires_grad and torch.is_grad_enabled() and not differentiable:
        raise gradient_error(label)
    forward_ad: Any = torch.autograd.forward_ad
    if not torch.compiler.is_dynamo_compiling() and forward_ad.unpack_dual(value).tangent is not None:
        raise RuntimeError(f"{label} has a tangent, but this operation has no forward-mode derivative")


def dispatch(name: str, *arguments: Any) -> Any:
    """Calls an operator with the extension's arguments, the last of which is `out` unless it has two results."""
    names = _ARGUMENT_NAMES[name]
    if not isinstance(arguments[0], Tensor):
        raise TypeError(f"{names[0]}: expected a torch tensor, got {type(arguments[0]).__name__}")
    for label, value in zip((*names, "out"), arguments, strict=False):
        _check_tensor(label, value, arguments[0], name == "hadamard" and label != "matrix")
    result = getattr(torch.ops.ffnkit, name)(*arguments[: len(names)])
    out = None if name == "route" else arguments[-1]
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError(f"out: expected shape {tuple(result.shape)}, got {tuple(out.shape)}")
    if out.dtype != result.dtype:
        raise TypeError(f"out: expected dtype {result.dtype}, got {out.dtype}")
    return out.copy_(result)
