"""The operations of a mixture of experts."""

from ffnkit._activation import Activation, encode
from ffnkit._calls import Tensor, call, number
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
    result: tuple[Tensor, Tensor] = call(
        "route",
        logits,
        top_k,
        choice("scoring", scoring, ("softmax", "sigmoid")),
        renormalize,
        bias,
        positive("groups", groups),
        positive("top_groups", top_groups),
        choice("group_scoring", group_scoring, ("top2", "max")),
        number("scale", scale),
    )
    return result


def moe(
    x: Tensor,
    gate: Tensor | Quantized,
    up: Tensor | Quantized,
    down: Tensor | Quantized,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: str | Activation = "silu",
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    rounding: str = "once",
    constant_weights: bool = False,
    batch_invariant: bool = False,
    quantize_x: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """For each token, the sum over j of ``weights[..., j]`` times the `mlp` of expert ``ids[..., j]``.

    The weight matrices are ``[E, N, K]`` with any strides, and the biases ``[E, N]``. An id outside ``[0, E)`` is
    skipped, and a repeated one counts twice. ``weights`` is float32 or has the dtype of ``x``.
    """
    gating, options = encode(activation, rounding), flags(constant_weights, batch_invariant, quantize_x)
    result: Tensor = call("moe", x, gate, up, down, ids, weights, gate_bias, up_bias, down_bias, gating, options, out)
    return result
