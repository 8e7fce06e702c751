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
from ffnkit._packed import Packed
from ffnkit._torch import quantized_product
from ffnkit._torch.checks import check_no_derivative, has_own_dispatch, has_tangent

DTYPES = (None, *(getattr(torch, name) for name in DTYPE_CODES))  # by their numbers in ffnkit.h
_Bias = Tensor | None
_Weight = Tensor | Packed


def is_wanted(value: object) -> bool:
    return isinstance(value, Tensor) and ((value.requires_grad and torch.is_grad_enabled()) or has_tangent(value))


def _at_most(tensor: Tensor, limit: float | None) -> Tensor:
    return tensor if limit is None else tensor.clamp(max=limit)


def _gate(gate: Tensor, up: Tensor, encoded: Sequence[float]) -> Tensor:
    activation = decode(encoded)
    gate = _at_most(gate, activation.gate_limit)
    formulas: dict[str, Callable[[], Tensor]] = {
        "silu": lambda: functional.silu(gate) if activation.alpha == 1 else gate * (activation.alpha * gate).sigmoid(),
        "gelu": lambda: functional.gelu(gate),
        "gelu_tanh": lambda: functional.gelu(gate, approximate="tanh"),
        "relu": gate.relu,
        "relu2": lambda: gate.relu().square(),
    }
    activated = formulas[activation.function]()
    if activation.up_limit is not None:
        up = up.clamp(-activation.up_limit, activation.up_limit)
    return _at_most(activated, activation.activated_limit) * (up + activation.up_offset)


def linear(x: Tensor, weight: _Weight, bias: _Bias, out_dtype: int, flags: int) -> Tensor:
    if isinstance(weight, Packed):
        return quantized_product.linear(x, weight, bias, out_dtype, flags)
    dtype = DTYPES[out_dtype] or x.dtype
    if dtype == x.dtype and (bias is None or bias.dtype == dtype):
        return functional.linear(x, weight, bias)
    return functional.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(dtype)


def gated_linear(
    x: Tensor, gate: _Weight, up: _Weight, gate_bias: _Bias, up_bias: _Bias, activation: Sequence[float], flags: int
) -> Tensor:
    return _gate(linear(x, gate, gate_bias, 0, flags), linear(x, up, up_bias, 0, flags), activation)


def mlp(x: Tensor, gate: _Weight, up: _Weight, down: _Weight, *rest: Any) -> Tensor:
    gate_bias, up_bias, down_bias, activation, flags = rest
    return linear(gated_linear(x, gate, up, gate_bias, up_bias, activation, flags), down, down_bias, 0, flags)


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


def moe(x: Tensor, gate: _Weight, up: _Weight, down: _Weight, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    *biases, activation, flags = rest
    tokens = x.shape[:-1].numel()
    rows, ids, weights = (tensor.reshape(tokens, tensor.shape[-1]) for tensor in (x, ids, weights))
    result = rows.new_zeros(tokens, down.shape[1], dtype=torch.float32)
    for expert, matrices in enumerate(zip(gate, up, down, strict=True)):
        chosen = ids == expert
        is_taken, share = chosen.any(-1, keepdim=True), torch.where(chosen, weights.float(), 0).sum(-1, keepdim=True)
        # A graph that is being traced cannot know which tokens those are, and takes them all.
        token = torch.arange(tokens, device=x.device) if has_own_dispatch(ids) else is_taken.nonzero()[:, 0]
        own_biases = (None if bias is None else bias[expert] for bias in biases)
        output = mlp(rows[token], *matrices, *own_biases, activation, flags).float()
        result = result.index_add(0, token, torch.where(is_taken[token], output, 0) * share[token])
    return result.to(x.dtype).reshape(*x.shape[:-1], down.shape[1])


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
            product = linear(
                torch.where(is_taken, x, 0), weight[expert], None if bias is None else bias[expert], 0, flags
            )
            result = torch.where(is_taken, product, result)
        return result
    starts = offsets.tolist()
    ends = starts[1:] if counts is None else [sum(pair) for pair in zip(starts, counts.tolist(), strict=True)]
    for expert, end in enumerate(ends):
        group = slice(max(starts[expert], 0), max(end, 0))
        product = linear(rows[group], weight[expert], None if bias is None else bias[expert], 0, flags)
        result.view(len(rows), shape[-1])[group] = product
    return result


def dequantize(weight: Packed, out_dtype: int) -> None:
    quantized_product.check_constant("weight", weight)


def route(
    logits: Tensor, top_k: int, scoring: int, renormalize: bool, bias: _Bias, *rest: Any
) -> tuple[Tensor, Tensor]:
    *grouping, scale = rest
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


def hadamard(x: Tensor, scale: float, family: int, order: int, matrix: Tensor | None, *rest: Any) -> Any:
    check_no_derivative("x", x, has_backward=True)
    if matrix is not None:
        check_no_derivative("matrix", matrix)
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError("x requires a gradient, which hadamard gives through torch.autograd but not torch.func")
    return _Transform.apply(x, scale, family, order, matrix, *rest)
