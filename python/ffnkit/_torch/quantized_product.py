"""The product with a quantised weight under autograd. Its backward is the product with the weight's transpose."""

from typing import Any

import torch
from torch import Tensor

from ffnkit._frameworks import DTYPE_CODES
from ffnkit._packed import Packed
from ffnkit._torch import weights
from ffnkit._torch.checks import check_no_derivative

_PIECE = 1 << 22  # elements of a weight that are dequantised at once
_FLOAT32 = DTYPE_CODES["float32"]


def _input_gradient(gradient: Tensor, *arguments: Any) -> Tensor:
    """``gradient @ weight``. As one operator, it keeps a compiler from holding all the pieces at once."""
    weight = weights.gathered(arguments)
    rows, columns = weight.shape
    total = gradient.new_zeros((*gradient.shape[:-1], columns), dtype=torch.float32)
    # A decoded weight may exceed float16's range.
    name = "bfloat16" if gradient.dtype == torch.bfloat16 else "float32"
    wide = gradient.to(getattr(torch, name)).contiguous()
    height = max(_PIECE // max(columns, 1), 1)
    for row in range(0, rows if total.numel() else 0, height):
        piece = torch.ops.ffnkit.dequantize(*weights.spread(weight[row : row + height]), DTYPE_CODES[name])
        total = torch.ops.ffnkit.gemm(wide[..., row : row + height], piece, total, 1.0, 1.0, _FLOAT32, 0)
    return total.to(gradient.dtype)


def _shape_of_input_gradient(gradient: Tensor, *arguments: Any) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], weights.gathered(arguments).shape[1]))


def define(library: Any) -> None:
    library.define(f"quantized_linear_backward(Tensor gradient, {weights.schema_of('weight')}) -> Tensor")
    library.impl("quantized_linear_backward", _input_gradient, "CompositeExplicitAutograd")
    torch.library.register_fake("ffnkit::quantized_linear_backward", _shape_of_input_gradient, lib=library)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, out_dtype: int, flags: int, *weight: Any) -> Any:
        *parts, ctx.layout = weight
        ctx.save_for_backward(*parts)
        ctx.bias_dtype = None if bias is None else bias.dtype
        return torch.ops.ffnkit.quantized_linear(x, *weight, bias, out_dtype, flags)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = _TransposedProduct.apply(gradient, *ctx.saved_tensors, ctx.layout)
        if ctx.needs_input_grad[1]:
            rows = gradient.reshape(gradient.shape[:-1].numel(), gradient.shape[-1])
            of_bias = rows.sum(0, dtype=torch.float32).to(ctx.bias_dtype)
        return of_x, of_bias, *(None,) * (2 + weights.WIDTH)


class _TransposedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *weight: Any) -> Any:
        *parts, ctx.layout = weight
        ctx.save_for_backward(*parts)
        return torch.ops.ffnkit.quantized_linear_backward(gradient, *weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Product.apply(gradient, None, 0, 0, *ctx.saved_tensors, ctx.layout), *(None,) * weights.WIDTH


def check_constant(name: str, weight: Packed) -> None:
    for label, part in weights.named_tensors([(name, weight)]):
        check_no_derivative(label, part)


def linear(x: Tensor, weight: Packed, bias: Tensor | None, out_dtype: int, flags: int) -> Tensor:
    check_constant("weight", weight)
    for name, tensor in weights.named_tensors([("x", x), ("bias", bias)]):
        check_no_derivative(name, tensor, has_backward=True)
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(
            "x requires a gradient, which a quantised weight gives through torch.autograd but not torch.func"
        )
    result: Tensor = _Product.apply(x, bias, out_dtype, flags, *weights.spread(weight))
    return result
