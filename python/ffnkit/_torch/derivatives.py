"""What each operator does when a derivative is wanted of it, as when an exported program runs with gradients on.

All but `hadamard` run as torch's own operations then, as a patched layer goes back to its original forward. Only
their products with quantised weights stay ffnkit's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ffnkit._activation import decode
from ffnkit._frameworks import DTYPE_CODES
from ffnkit._options import QUANTIZE_X
from ffnkit._packed import Packed
from ffnkit._torch import quantized_product
from ffnkit._torch.checks import check_no_derivative, has_own_dispatch, has_tangent

DTYPES = (None, *(getattr(torch, name) for name in DTYPE_CODES))  # by their numbers in ffnkit.h
_FLOAT32 = DTYPE_CODES["float32"]
_Bias = Tensor | None
_Weight = Tensor | Packed


def is_wanted(value: object) -> bool:
    return isinstance(value, Tensor) and ((value.requires_grad and torch.is_grad_enabled()) or has_tangent(value))


def _at_most(tensor: Tensor, limit: float | None) -> Tensor:
    return tensor if limit is None else tensor.clamp(max=limit)


def _gate(gate: Tensor, up: Tensor | None, encoded: Sequence[float]) -> Tensor:
    activation = decode(encoded)
    gate = _at_most(gate, activation.gate_limit)
    formulas: dict[str, Callable[[], Tensor]] = {
        "silu": lambda: functional.silu(gate) if activation.alpha == 1 else gate * (activation.alpha * gate).sigmoid(),
        "gelu": lambda: functional.gelu(gate),
        "gelu_tanh": lambda: functional.gelu(gate, approximate="tanh"),
        "relu": gate.relu,
        "relu2": lambda: gate.relu().square(),
    }
    activated = _at_most(formulas[activation.function](), activation.activated_limit)
    if up is None:
        return activated
    if activation.up_limit is not None:
        up = up.clamp(-activation.up_limit, activation.up_limit)
    return activated * (up + activation.up_offset)


def _product(x: Tensor, weight: _Weight, bias: _Bias, out_dtype: int, flags: int) -> Tensor:
    if isinstance(weight, Packed):
        return quantized_product.linear(x, weight, bias, out_dtype, flags)
    dtype = DTYPES[out_dtype] or x.dtype
    if dtype == x.dtype == weight.dtype and (bias is None or bias.dtype == dtype):
        return functional.linear(x, weight, bias)
    return functional.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(dtype)


def _normalized(x: Tensor, norm: Sequence[float] | None, norm_weight: _Bias, norm_bias: _Bias, **_: Any) -> Tensor:
    if norm is None:
        return x
    centres, epsilon, offset = norm
    wide = x.float() - x.float().mean(-1, keepdim=True) if centres else x.float()
    wide = wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    if norm_weight is not None:
        wide = wide * (norm_weight.float() + offset)
    return (wide if norm_bias is None else wide + norm_bias).to(x.dtype)


def _plus(value: Tensor, residual: _Bias) -> Tensor:
    return value if residual is None else value + residual


def linear(x: Tensor, weight: _Weight, bias: _Bias, out_dtype: int, flags: int, **rest: Any) -> Tensor:
    value = _product(_normalized(x, **rest), weight, bias, out_dtype, flags)
    return _plus(value if rest["activation"] is None else _gate(value, None, rest["activation"]), rest["residual"])


def _hidden(x: Tensor, gate: _Weight | None, up: _Weight, gate_bias: _Bias, up_bias: _Bias, **rest: Any) -> Tensor:
    ups = _product(x, up, up_bias, 0, rest["flags"])
    if gate is None or not rest.get("has_gate", True):
        return _gate(ups, None, rest["activation"])
    return _gate(_product(x, gate, gate_bias, 0, rest["flags"]), ups, rest["activation"])


def _layer(x: Tensor, down: _Weight, down_bias: _Bias, out_dtype: int, **rest: Any) -> Tensor:
    return _product(_hidden(x, **rest), down, down_bias, out_dtype, rest["flags"])


def gated_linear(x: Tensor, residual: _Bias, **rest: Any) -> Tensor:
    return _plus(_hidden(_normalized(x, **rest), **rest), residual)


def mlp(x: Tensor, residual: _Bias, scale: float, down_bias: _Bias, **rest: Any) -> Tensor:
    if scale == 1:
        return _plus(_layer(_normalized(x, **rest), down_bias=down_bias, **rest), residual)
    value = _layer(_normalized(x, **rest), down_bias=None, **rest)
    return _plus(_plus(scale * value, down_bias).to(value.dtype), residual)


def gemm(a: Tensor, b: Tensor, c: _Bias, alpha: float, beta: float, out_dtype: int, flags: int) -> Tensor:
    depth = len(b) if alpha else 0  # a factor of zero leaves its operands unread
    result = alpha * (a[..., :depth].float() @ b[:depth].float())
    if beta and c is not None:
        result = result + beta * c.float()
    return result.to(DTYPES[out_dtype] or a.dtype)


def act_and_mul(x: Tensor, activation: Sequence[float], interleaved: bool) -> Tensor:
    half = x.shape[-1] // 2
    gate, up = (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    return _gate(gate, up, activation)


_BY_EXPERT = ("gate", "up", "down", "gate_bias", "up_bias", "down_bias")


def _mixture(x: Tensor, ids: Tensor, weights: Tensor, **layer: Any) -> Tensor:
    """In float32."""
    tokens, (experts, outputs, _) = x.shape[:-1].numel(), layer["down"].shape
    rows, ids, weights = (tensor.reshape(tokens, tensor.shape[-1]) for tensor in (x, ids, weights))
    result = rows.new_zeros(tokens, outputs, dtype=torch.float32)
    for expert in range(experts):
        chosen = ids == expert
        is_taken, share = chosen.any(-1, keepdim=True), torch.where(chosen, weights.float(), 0).sum(-1, keepdim=True)
        # A graph that is being traced cannot know which tokens those are, and takes them all.
        token = torch.arange(tokens, device=x.device) if has_own_dispatch(ids) else is_taken.nonzero()[:, 0]
        own = {name: layer[name][expert] for name in _BY_EXPERT if layer[name] is not None}
        output = _layer(rows[token], **(layer | own)).float()
        result = result.index_add(0, token, torch.where(is_taken[token], output, 0) * share[token])
    return result.reshape(*x.shape[:-1], outputs)


def moe(x: Tensor, residual: _Bias, **rest: Any) -> Tensor:
    return _plus(_mixture(x, **rest), residual).to(DTYPES[rest["out_dtype"]] or x.dtype)


def moe_block(
    x: Tensor, router: _Weight, router_bias: _Bias, logits_dtype: int, residual: _Bias, **rest: Any
) -> Tensor:
    x = _normalized(x, **rest)
    exact = rest["flags"] & ~QUANTIZE_X
    weights, ids = route(_product(x, router, router_bias, logits_dtype or _FLOAT32, exact), **rest)
    result = _mixture(x, ids, weights, **rest)
    if rest["shared_expert_up"] is not None:
        own: dict[str, Any] = {name: rest.get(f"shared_expert_{name}") for name in _BY_EXPERT}
        share = 1 if rest["shared_gate"] is None else _product(x, rest["shared_gate"], None, _FLOAT32, exact).sigmoid()
        result = result + share * _layer(x, **(rest | own))
    return _plus(result, residual).to(DTYPES[rest["out_dtype"]] or x.dtype)


def grouped_linear(
    x: Tensor, weight: _Weight, offsets: Tensor, counts: Tensor | None, bias: _Bias, flags: int, out: Tensor | None
) -> Tensor:
    shape = (*x.shape[:-1], weight.shape[1])
    result = x.new_zeros(shape) if out is None else out.clone(memory_format=torch.contiguous_format)
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    if has_own_dispatch(
        offsets
    ):  # a graph that is being traced cannot know the groups, and computes every row for each
        row = torch.arange(len(rows), device=x.device).reshape(*x.shape[:-1], 1)
        limits = offsets[1:] if counts is None else offsets.long() + counts
        for expert in range(len(weight)):
            is_taken = (row >= offsets[expert]) & (row < limits[expert])
            product = _product(
                torch.where(is_taken, x, 0), weight[expert], None if bias is None else bias[expert], 0, flags
            )
            result = torch.where(is_taken, product, result)
        return result
    starts = offsets.tolist()
    ends = starts[1:] if counts is None else [sum(pair) for pair in zip(starts, counts.tolist(), strict=True)]
    for expert, end in enumerate(ends):
        group = slice(max(starts[expert], 0), max(end, 0))
        product = _product(rows[group], weight[expert], None if bias is None else bias[expert], 0, flags)
        result.view(len(rows), shape[-1])[group] = product
    return result


def dequantize(weight: Packed, out_dtype: int) -> None:
    quantized_product.check_constant("weight", weight)


def route(
    logits: Tensor, top_k: int, scoring: int, renormalize: bool, bias: _Bias, scale: float, **rest: Any
) -> tuple[Tensor, Tensor]:
    grouping = (rest[name] for name in ("groups", "top_groups", "group_scoring"))
    fixed_bias = None if bias is None else bias.detach()
    _, ids = torch.ops.ffnkit.route(logits.detach(), top_k, scoring, renormalize, fixed_bias, *grouping, scale)
    weights = (logits.float().sigmoid() if scoring else logits.float().softmax(-1)).gather(-1, ids)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return scale * weights, ids


class _Transform(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *options: Any) -> Any:
        *ctx.options, matrix, ctx.block, ctx.transpose = options
        ctx.save_for_backward(matrix)
        return torch.ops.ffnkit.hadamard(x, *options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        result = torch.ops.ffnkit.hadamard(gradient, *ctx.options, *ctx.saved_tensors, ctx.block, not ctx.transpose)
        return result, None, None, None, None, None, None


def hadamard(
    x: Tensor, scale: float, family: int, order: int, matrix: Tensor | None, block: int, transpose: bool
) -> Any:
    check_no_derivative("x", x, has_backward=True)
    if matrix is not None:
        check_no_derivative("matrix", matrix)
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError("x requires a gradient, which hadamard gives through torch.autograd but not torch.func")
    return _Transform.apply(x, scale, family, order, matrix, block, transpose)
