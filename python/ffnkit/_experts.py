"""The operations of a mixture of experts."""

from typing import Any

from ffnkit._activation import Activation, encode
from ffnkit._calls import Tensor, call, number
from ffnkit._frameworks import dtype_code
from ffnkit._norm import NO_NORM, Norm, encode_norm
from ffnkit._options import choice, flags, positive
from ffnkit._quantized import Quantized


def grouped_linear(
    x: Tensor,
    weight: Tensor | Quantized,
    offsets: Tensor,
    counts: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    constant_weights: bool = False,
    batch_invariant: bool = False,
    quantize_x: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`linear` with ``weight[e]`` and ``bias[e]`` on each group e, which is ``counts[e]`` rows from ``offsets[e]``.

    Without ``counts``, ``offsets`` holds E + 1 boundaries. Both are int32 or int64, on the device of ``x``. Groups are
    clamped to the rows that exist, and may not overlap, which a CPU checks. Rows in no group are zero, or are left
    alone in ``out``.
    """
    options = flags(constant_weights, batch_invariant, quantize_x)
    result: Tensor = call("grouped_linear", x, weight, offsets, counts, bias, options, out)
    return result


def _routing(
    top_k: int,
    scoring: str,
    renormalize: bool,
    bias: Any,
    groups: int,
    top_groups: int,
    group_scoring: str,
    scale: float,
) -> tuple[Any, ...]:
    return (
        top_k,
        choice("scoring", scoring, ("softmax", "sigmoid")),
        renormalize,
        bias,
        positive("groups", groups),
        positive("top_groups", top_groups),
        choice("group_scoring", group_scoring, ("top2", "max")),
        number("scale", scale),
    )


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_scoring: str = "top2",
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Each token's ``top_k`` best experts, best first: their float32 weights, and their int64 ids.

    ``scoring`` is "softmax" or "sigmoid". ``bias`` is added to the scores for choosing only. With ``groups``, only the
    best ``top_groups`` are chosen from, a group scoring the sum of its two best ("top2") or its best ("max"). Ties go
    to the lower id. The chosen scores are divided by their sum if ``renormalize``, and multiplied by ``scale``.
    """
    routing = _routing(top_k, scoring, renormalize, bias, groups, top_groups, group_scoring, scale)
    result: tuple[Tensor, Tensor] = call("route", logits, *routing)
    return result


def moe(
    x: Tensor,
    gate: Tensor | Quantized | None,
    up: Tensor | Quantized,
    down: Tensor | Quantized,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: str | Activation = "silu",
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    rounding: str = "once",
    out_dtype: Any = None,
    constant_weights: bool = False,
    batch_invariant: bool = False,
    quantize_x: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """For each token, the sum over j of ``weights[..., j]`` times the `mlp` of expert ``ids[..., j]``.

    The weight matrices are ``[E, N, K]`` with any strides, and the biases ``[E, N]``. An id outside ``[0, E)`` is
    skipped, and a repeated one counts twice. ``weights`` is float32 or has the dtype of ``x``. See `mlp` for the rest.
    """
    gating, options = encode(activation, rounding), flags(constant_weights, batch_invariant, quantize_x)
    code = 0 if out_dtype is None else dtype_code(out_dtype, "out_dtype")
    layer = (gate, up, down, ids, weights, gate_bias, up_bias, down_bias, gating)
    result: Tensor = call("moe", x, *layer, options, residual, gate is not None, code, out)
    return result


def moe_block(
    x: Tensor,
    router: Tensor | Quantized,
    gate: Tensor | Quantized | None,
    up: Tensor | Quantized,
    down: Tensor | Quantized,
    top_k: int,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    router_bias: Tensor | None = None,
    logits_dtype: Any = None,
    shared: tuple[Tensor | Quantized | None, Tensor | Quantized, Tensor | Quantized] | None = None,
    shared_gate: Tensor | Quantized | None = None,
    scoring: str = "softmax",
    renormalize: bool = False,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_scoring: str = "top2",
    scale: float = 1.0,
    activation: str | Activation = "silu",
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    rounding: str = "once",
    out_dtype: Any = None,
    constant_weights: bool = False,
    batch_invariant: bool = False,
    quantize_x: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """A whole layer of experts: the norm, the router's `linear`, `route`, `moe`, a shared expert and the residual.

    ``router`` is ``[E, K]``, of any dtype. Its logits are float32 unless ``logits_dtype`` rounds them. ``shared`` is
    the ``(gate, up, down)`` of a dense MLP whose result is added to every token's. With ``shared_gate``, a ``[1, K]``
    weight, that result is multiplied by the sigmoid of this projection. See `route` and `moe` for the rest.
    """
    if shared is not None and (not isinstance(shared, (tuple, list)) or len(shared) != 3):
        raise TypeError(f"shared: expected a tuple of gate, up and down, got {type(shared).__name__}")
    result: Tensor = call(
        "moe_block",
        x,
        router,
        gate,
        up,
        down,
        *((None, None, None) if shared is None else shared),
        shared_gate,
        router_bias,
        0 if logits_dtype is None else dtype_code(logits_dtype, "logits_dtype"),
        *_routing(top_k, scoring, renormalize, bias, groups, top_groups, group_scoring, scale),
        gate_bias,
        up_bias,
        down_bias,
        encode(activation, rounding),
        0 if out_dtype is None else dtype_code(out_dtype, "out_dtype"),
        flags(constant_weights, batch_invariant, quantize_x),
        *(NO_NORM if norm is None else encode_norm(norm)),
        residual,
        out,
    )
    return result
