"""Each operation returns NotImplemented for torch tensors that only torch's dispatcher can take."""

from typing import Any

version: str

def linear(x: Any, weight: Any, bias: Any, out_dtype: int, flags: int, out: Any, /) -> Any: ...
def gated_linear(
    x: Any,
    gate: Any,
    up: Any,
    gate_bias: Any,
    up_bias: Any,
    activation: tuple[float, ...],
    flags: int,
    out: Any,
    /,
) -> Any: ...
def mlp(
    x: Any,
    gate: Any,
    up: Any,
    down: Any,
    gate_bias: Any,
    up_bias: Any,
    down_bias: Any,
    activation: tuple[float, ...],
    flags: int,
    out: Any,
    /,
) -> Any: ...
def gemm(a: Any, b: Any, c: Any, alpha: float, beta: float, out_dtype: int, flags: int, out: Any, /) -> Any: ...
def act_and_mul(x: Any, activation: tuple[float, ...], interleaved: bool, out: Any, /) -> Any: ...
def grouped_linear(x: Any, weight: Any, offsets: Any, counts: Any, bias: Any, flags: int, out: Any, /) -> Any: ...
def route(
    logits: Any,
    top_k: int,
    scoring: int,
    renormalize: bool,
    bias: Any,
    groups: int,
    top_groups: int,
    group_scoring: int,
    scale: float,
    /,
) -> Any: ...
def moe(
    x: Any,
    gate: Any,
    up: Any,
    down: Any,
    ids: Any,
    weights: Any,
    gate_bias: Any,
    up_bias: Any,
    down_bias: Any,
    activation: tuple[float, ...],
    flags: int,
    out: Any,
    /,
) -> Any: ...
def hadamard(
    x: Any, scale: float, family: int, order: int, matrix: Any, block: int, transpose: bool, out: Any, /
) -> Any: ...
def describe_device(device: int, index: int, /) -> tuple[str, str, int]: ...
