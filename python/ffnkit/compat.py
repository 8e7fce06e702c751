"""Drop-in names for the kernels that ffnkit replaces, with their argument order and rounding but not their limits."""

from typing import Any

from ffnkit._operations import Tensor, act_and_mul, gated_linear, gemm

__all__ = [
    "LLGemm_Silu",
    "bf16_swiglu",
    "gelu_and_mul",
    "gelu_and_mul_cpu",
    "gelu_tanh_and_mul",
    "gelu_tanh_and_mul_cpu",
    "hgemm",
    "silu_and_mul",
    "silu_and_mul_cpu",
]


def bf16_swiglu(x: Tensor, up_weight: Tensor, gate_weight: Tensor) -> Tensor:
    """``silu(x @ gate_weight.T) * (x @ up_weight.T)``, rounded stepwise. Note that up comes first."""
    return gated_linear(x, gate_weight, up_weight, rounding="stepwise")


def LLGemm_Silu(weight: Any, x: Tensor, out: Tensor, rows_per_block: int = 4) -> Tensor:
    """vLLM's fused SwiGLU for ROCm, into ``out``. ``weight`` is ``[2N, K]``, gate rows first.

    ``rows_per_block`` is accepted and has no effect.
    """
    shape = getattr(weight, "shape", None)
    if shape is None:
        raise TypeError(f"weight: expected a torch tensor or a NumPy array, got {type(weight).__name__}")
    if len(shape) != 2 or shape[0] % 2:
        raise ValueError(f"weight: expected shape [2N, K], with an even number of rows, got {list(shape)}")
    half = shape[0] // 2
    return gated_linear(x, weight[:half], weight[half:], out=out)


def hgemm(a: Tensor, b: Tensor, c: Any, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """``c = alpha * a @ b + beta * c``, all row-major, summed in float32. Returns ``c``."""
    if not hasattr(c, "dtype"):
        raise TypeError(f"c: expected a torch tensor or a NumPy array, got {type(c).__name__}")
    result: Tensor = gemm(a, b, c, alpha=alpha, beta=beta, out_dtype=c.dtype, out=c)
    return result


def silu_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """SGLang's ``silu(input[..., :d]) * input[..., d:]``, rounded once."""
    return act_and_mul(input, activation="silu", out=out)


def gelu_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """SGLang's ``gelu(input[..., :d]) * input[..., d:]``, rounded once."""
    return act_and_mul(input, activation="gelu", out=out)


def gelu_tanh_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """SGLang's ``gelu_tanh(input[..., :d]) * input[..., d:]``, rounded once."""
    return act_and_mul(input, activation="gelu_tanh", out=out)


silu_and_mul_cpu = silu_and_mul
gelu_and_mul_cpu = gelu_and_mul
gelu_tanh_and_mul_cpu = gelu_tanh_and_mul
