"""The dense operations."""

from typing import Any

from ffnkit._activation import ROUNDINGS, Activation, encode
from ffnkit._calls import Tensor, call, number
from ffnkit._frameworks import dtype_code
from ffnkit._norm import NO_NORM, Norm, encode_norm
from ffnkit._options import choice, flags
from ffnkit._quantized import Quantized


def linear(
    x: Tensor,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    activation: str | Activation | None = None,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    rounding: str = "once",
    out_dtype: Any = None,
    constant_weights: bool = False,
    batch_invariant: bool = False,
    quantize_x: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """``activation(norm(x) @ weight.T + bias) + residual``, for ``x`` of ``[..., K]`` and ``weight`` of ``[N, K]``.

    The weight has any strides, and the dtype of ``x`` unless that is float32. ``out_dtype`` defaults to the dtype of
    ``x``. ``residual`` has the shape and dtype of the result, and is added before its one rounding. It may be ``x``.
    ``out`` may be ``residual``, but may overlap no other input.

    ``constant_weights`` promises that no work still in the CUDA stream writes the weights, so that they may be read
    early. With ``batch_invariant``, a token's result has the same bits whatever else is in the batch. ``quantize_x``
    permits rounding ``x`` to 8 bits where it meets a `Quantized` weight, and to the dtype of a 16-bit one.
    """
    code = 0 if out_dtype is None else dtype_code(out_dtype, "out_dtype")
    options = flags(constant_weights, batch_invariant, quantize_x)
    kind, gain, shift = NO_NORM if norm is None else encode_norm(norm)  # a starred argument would take longer
    after = None if activation is None else encode(activation, rounding)
    stepwise = 0 if rounding == "once" else choice("rounding", rounding, ROUNDINGS)
    result: Tensor = call("linear", x, weight, bias, code, options, kind, gain, shift, residual, after, stepwise, out)
    return result


def gated_linear(
    x: Tensor,
    gate: Tensor | Quantized,
    up: Tensor | Quantized,
    *,
    activation: str | Activation = "silu",
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    rounding: str = "once",
    constant_weights: bool = False,
    batch_invariant: bool = False,
    quantize_x: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """``activation(x @ gate.T + gate_bias) * (x @ up.T + up_bias)``, in one pass over both weights.

    ``activation`` is a name, such as "silu", "gelu_tanh" or "relu2", or an `Activation`. ``rounding`` is "once", or
    "stepwise" to round each projection, the activation and the product, as eager PyTorch does.
    See `linear` for the rest.
    """
    gating, options = encode(activation, rounding), flags(constant_weights, batch_invariant, quantize_x)
    before = NO_NORM if norm is None else encode_norm(norm)
    result: Tensor = call("gated_linear", x, gate, up, gate_bias, up_bias, gating, options, *before, residual, out)
    return result


def mlp(
    x: Tensor,
    gate: Tensor | Quantized | None,
    up: Tensor | Quantized,
    down: Tensor | Quantized,
    *,
    activation: str | Activation = "silu",
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    rounding: str = "once",
    out_dtype: Any = None,
    constant_weights: bool = False,
    batch_invariant: bool = False,
    quantize_x: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """``scale * hidden @ down.T + down_bias + residual``, where ``hidden`` is the result of `gated_linear`.

    With ``gate=None`` it is that of `linear` with ``up`` and the activation. ``down`` may be float32 if ``out_dtype``
    is. ``out`` may be ``x``. On a CPU, values below 7.5e-37 that come from a very negative gate are zero in ``hidden``.
    See those two for the rest.
    """
    gating, options = encode(activation, rounding), flags(constant_weights, batch_invariant, quantize_x)
    code = 0 if out_dtype is None else dtype_code(out_dtype, "out_dtype")
    before = NO_NORM if norm is None else encode_norm(norm)
    after = (residual, gate is not None, code, scale if type(scale) is float else number("scale", scale))
    result: Tensor = call(
        "mlp", x, gate, up, down, gate_bias, up_bias, down_bias, gating, options, *before, *after, out
    )
    return result


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    out_dtype: Any = None,
    constant_weights: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """``alpha * a @ b + beta * c``, for ``a`` of ``[..., K]`` and ``b`` of ``[K, N]``. Either may be a transposed view.

    With ``beta=0``, ``c`` is not read; with ``alpha=0``, ``a`` and ``b`` are not. ``out`` may be ``c``.
    ``constant_weights`` is about ``b``. See `linear` for the rest.
    """
    code = 0 if out_dtype is None else dtype_code(out_dtype, "out_dtype")
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = number("alpha", alpha), number("beta", beta)
    result: Tensor = call("gemm", a, b, c, alpha, beta, code, flags(constant_weights, batch_invariant), out)
    return result


def act_and_mul(
    x: Tensor,
    *,
    activation: str | Activation = "silu",
    interleaved: bool = False,
    rounding: str = "once",
    out: Tensor | None = None,
) -> Tensor:
    """``activation(gate) * up``, from ``[..., 2 * d]`` to ``[..., d]``.

    The gate is the first half of ``x``, or its even columns if ``interleaved``. See `gated_linear` for the rest.
    """
    result: Tensor = call("act_and_mul", x, encode(activation, rounding), interleaved, out)
    return result
