"""Each operation returns NotImplemented for torch tensors that only torch's dispatcher can take."""

from typing import Any

version: str

def linear(x: Any, weight: Any, bias: Any, out_dtype: int, constant_weights: bool, out: Any, /) -> Any: ...
def gated_linear(
    x: Any,
    gate: Any,
    up: Any,
    gate_bias: Any,
    up_bias: Any,
    activation: tuple[float, ...],
    constant_weights: bool,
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
    constant_weights: bool,
    out: Any,
    /,
) -> Any: ...
def gemm(
    a: Any, b: Any, c: Any, alpha: float, beta: float, out_dtype: int, constant_weights: bool, out: Any, /
) -> Any: ...
def act_and_mul(x: Any, activation: tuple[float, ...], interleaved: bool, out: Any, /) -> Any: ...
def describe_device(device: int, index: int, /) -> tuple[str, str, int]: ...
