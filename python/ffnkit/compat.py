"""Drop-in names for the kernels that ffnkit replaces, with their argument order and rounding but not their limits."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ffnkit._calls import Tensor
from ffnkit._experts import grouped_linear
from ffnkit._frameworks import describe_type
from ffnkit._hadamard import hadamard
from ffnkit._operations import act_and_mul, gated_linear, gemm
from ffnkit._options import choice

__all__ = [
    "LLGemm_Silu",
    "bf16_swiglu",
    "fast_hadamard_transform",
    "fast_hadamard_transform_12N",
    "fast_hadamard_transform_20N",
    "fast_hadamard_transform_28N",
    "fast_hadamard_transform_40N",
    "gelu_and_mul",
    "gelu_and_mul_cpu",
    "gelu_tanh_and_mul",
    "gelu_tanh_and_mul_cpu",
    "hadamard_transform",
    "hadamard_transform_12N",
    "hadamard_transform_20N",
    "hadamard_transform_28N",
    "hadamard_transform_40N",
    "hgemm",
    "moe_expert_hgemm",
    "silu_and_mul",
    "silu_and_mul_cpu",
]


_Function = TypeVar("_Function", bound=Callable[..., Any])


def _renaming(**theirs: str) -> Callable[[_Function], _Function]:
    """Has an error open with the name of the replaced kernel's argument, not ffnkit's."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def renamed(*arguments: Any, **keywords: Any) -> Any:
            try:
                return function(*arguments, **keywords)
            except (TypeError, ValueError, RuntimeError) as error:
                error.args = (re.sub(r"^\w+", lambda name: theirs.get(name[0], name[0]), str(error)),)
                raise

        return cast(_Function, renamed)

    return decorate


def _shape_of(name: str, tensor: Any) -> tuple[int, ...]:
    """Also refuses what slicing, padding or converting would turn into something acceptable, such as a masked array."""
    if not _is_torch(tensor):
        describe_type(type(tensor), name)
    elif tensor.is_nested or tensor.layout is not sys.modules["torch"].strided:
        raise TypeError(f"{name}: expected an ordinary dense tensor, got a nested or sparse one")
    return tuple(tensor.shape)


def _is_torch(tensor: Any) -> bool:
    return hasattr(tensor, "new_zeros")


@_renaming(gate="gate_weight", up="up_weight")
def bf16_swiglu(x: Tensor, up_weight: Tensor, gate_weight: Tensor) -> Tensor:
    """``silu(x @ gate_weight.T) * (x @ up_weight.T)``, rounded stepwise. Note that up comes first."""
    return gated_linear(x, gate_weight, up_weight, rounding="stepwise")


@_renaming(gate="weight", up="weight")
def LLGemm_Silu(weight: Any, x: Tensor, out: Tensor, rows_per_block: int = 4) -> Tensor:
    """vLLM's fused SwiGLU for ROCm, into ``out``. ``weight`` is ``[2N, K]``, gate rows first.

    ``rows_per_block`` is accepted and has no effect.
    """
    shape = _shape_of("weight", weight)
    if len(shape) != 2 or shape[0] % 2:
        raise ValueError(f"weight: expected shape [2N, K], with an even number of rows, got {list(shape)}")
    half = shape[0] // 2
    return gated_linear(x, weight[:half], weight[half:], out=out)


@_renaming(out="c", out_dtype="c")
def hgemm(a: Tensor, b: Tensor, c: Any, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """``c = alpha * a @ b + beta * c``, all row-major, summed in float32. Returns ``c``."""
    _shape_of("c", c)
    result: Tensor = gemm(a, b, c, alpha=alpha, beta=beta, out_dtype=c.dtype, out=c)
    return result


@_renaming(weight="weights", counts="expert_counts", offsets="expert_offsets")
def moe_expert_hgemm(
    x: Tensor, weights: Any, expert_counts: Any, expert_offsets: Any, layout: str | None = None
) -> Tensor:
    """Multiplies ``expert_counts[e]`` rows of ``x`` from ``expert_offsets[e]`` by expert e. Other rows are zero.

    ``layout`` is "nk" for ``weights`` of ``[E, N, K]`` and "kn" for ``[E, K, N]``. It may be left out if the shape
    tells. Counts and offsets may be lists on the host.
    """
    inputs = _shape_of("x", x)[-1:]
    if len(shape := _shape_of("weights", weights)) != 3:
        raise ValueError(f"weights: expected 3 dimensions, got {len(shape)}")
    if layout is None:
        if shape[1] == shape[2] > 1:
            raise ValueError(f"layout: expected 'nk' or 'kn', since weights of shape {list(shape)} could be either")
        layout = "kn" if inputs == shape[1:2] else "nk"
    if choice("layout", layout, ("nk", "kn")):
        weights = weights.swapaxes(1, 2)

    def beside_x(name: str, values: Any) -> Any:
        if not hasattr(values, "__len__"):
            raise TypeError(f"{name}: expected a tensor, an array or a list, got {type(values).__name__}")
        if hasattr(values, "shape"):
            _shape_of(name, values)
        if _is_torch(x):
            return sys.modules["torch"].as_tensor(values, device=x.device)  # type: ignore[attr-defined]
        return sys.modules["numpy"].asarray(values)

    offsets = beside_x("expert_offsets", expert_offsets)
    if offsets.shape == (shape[0] + 1,):  # a running sum, with its total
        offsets = offsets[:-1]
    result: Tensor = grouped_linear(x, weights, offsets, beside_x("expert_counts", expert_counts))
    return result


@_renaming(x="input")
def silu_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """SGLang's ``silu(input[..., :d]) * input[..., d:]``, rounded once."""
    return act_and_mul(input, activation="silu", out=out)


@_renaming(x="input")
def gelu_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """SGLang's ``gelu(input[..., :d]) * input[..., d:]``, rounded once."""
    return act_and_mul(input, activation="gelu", out=out)


@_renaming(x="input")
def gelu_tanh_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """SGLang's ``gelu_tanh(input[..., :d]) * input[..., d:]``, rounded once."""
    return act_and_mul(input, activation="gelu_tanh", out=out)


def _padded_transform(x: Any, scale: float, order: int) -> Any:
    if not (shape := _shape_of("x", x)):
        raise ValueError("x: expected at least 1 dimension, got 0")
    length, padded = shape[-1], order
    while padded < length:
        padded *= 2
    if padded == length or length == 0:
        return hadamard(x, scale=scale, order=order)
    if _is_torch(x):
        from ffnkit._torch.checks import check_readable

        check_readable("x", x)  # before torch reads it
        x = sys.modules["torch"].nn.functional.pad(x, (0, padded - length))
        return hadamard(x, scale=scale, order=order)[..., :length].contiguous()
    x = sys.modules["numpy"].pad(x, [(0, 0)] * (len(shape) - 1) + [(0, padded - length)])
    return hadamard(x, scale=scale, order=order)[..., :length].copy()


def hadamard_transform(x: Tensor, scale: float = 1.0) -> Tensor:
    """Unnormalised. A row is padded with zeros to the next power of two, and cut back afterwards."""
    result: Tensor = _padded_transform(x, scale, 1)
    return result


def hadamard_transform_12N(x: Tensor, scale: float = 1.0) -> Tensor:
    """The same, for 12 times a power of two."""
    result: Tensor = _padded_transform(x, scale, 12)
    return result


def hadamard_transform_20N(x: Tensor, scale: float = 1.0) -> Tensor:
    """The same, for 20 times a power of two."""
    result: Tensor = _padded_transform(x, scale, 20)
    return result


def hadamard_transform_28N(x: Tensor, scale: float = 1.0) -> Tensor:
    """The same, for 28 times a power of two."""
    result: Tensor = _padded_transform(x, scale, 28)
    return result


def hadamard_transform_40N(x: Tensor, scale: float = 1.0) -> Tensor:
    """The same, for 40 times a power of two."""
    result: Tensor = _padded_transform(x, scale, 40)
    return result


fast_hadamard_transform = hadamard_transform
fast_hadamard_transform_12N = hadamard_transform_12N
fast_hadamard_transform_20N = hadamard_transform_20N
fast_hadamard_transform_28N = hadamard_transform_28N
fast_hadamard_transform_40N = hadamard_transform_40N
silu_and_mul_cpu = silu_and_mul
gelu_and_mul_cpu = gelu_and_mul
gelu_tanh_and_mul_cpu = gelu_tanh_and_mul
