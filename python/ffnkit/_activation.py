"""The gate's activation, and its encoding for the extension."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from ffnkit import _native
from ffnkit._options import choice

NAMES = tuple(name for name, _ in _native.activations)
# The other names are presets: one of these with other defaults.
FUNCTIONS = tuple(name for name, (function, *_) in _native.activations if NAMES[function] == name)
ROUNDINGS = ("once", "stepwise")
_FLOAT32_TINY, _FLOAT32_MAX = 2.0**-126, 3.4e38


@dataclass(frozen=True)
class Activation:
    """``min(function(min(g, gate_limit)), activated_limit) * (clamp(u, -up_limit, up_limit) + up_offset)``.

    ``alpha`` makes silu ``g * sigmoid(alpha * g)``. A limit of None is no limit.
    """

    function: str = "silu"
    alpha: float = 1.0
    gate_limit: float | None = None
    activated_limit: float | None = None
    up_limit: float | None = None
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        choice("function", self.function, FUNCTIONS)
        for name in ("alpha", "gate_limit", "activated_limit", "up_limit", "up_offset"):
            value = getattr(self, name)
            if value is None and name.endswith("limit"):
                continue
            if not isinstance(value, Real):
                raise TypeError(f"{name}: expected a number, got {value!r}")
            if name != "up_offset" and not float(value) >= _FLOAT32_TINY:  # to the library, zero means the default
                raise ValueError(f"{name}: expected a positive number, got {value!r}")
            if not name.endswith("limit") and not abs(float(value)) <= _FLOAT32_MAX:
                raise ValueError(f"{name}: expected a finite number, got {value!r}")
        if self.alpha != 1 and self.function != "silu":
            raise ValueError(f"alpha: expected 1, since only silu takes it, got {self.alpha!r}")


_NAMED = {
    rounding: {name: (float(code), 0.0, 0.0, 0.0, 0.0, 0.0, float(stepwise)) for code, name in enumerate(NAMES)}
    for stepwise, rounding in enumerate(ROUNDINGS)
}


def encode(activation: str | Activation, rounding: str) -> tuple[float, ...]:
    """The fields of an ffn_activation, and then the rounding."""
    if rounding not in ROUNDINGS:
        choice("rounding", rounding, ROUNDINGS)
    if isinstance(activation, str):
        if activation not in NAMES:
            choice("activation", activation, NAMES)
        return _NAMED[rounding][activation]
    if not isinstance(activation, Activation):
        raise TypeError(f"activation: expected a name or an ffnkit.Activation, got {activation!r}")
    a, named = activation, _NAMED[rounding][activation.function]
    numbers = (a.alpha, a.gate_limit or 0, a.activated_limit or 0, a.up_limit or 0, a.up_offset)
    return (named[0], *map(float, numbers), named[-1])


def decode(encoded: Sequence[float]) -> Activation:
    """The inverse of `encode`, without the rounding."""
    code, *given, _ = encoded
    function, *defaults = _native.activations[int(code)][1]
    alpha, *limits, up_offset = (value or default for value, default in zip(given, defaults, strict=True))
    gate_limit, activated_limit, up_limit = (limit or None for limit in limits)
    return Activation(NAMES[int(function)], alpha or 1, gate_limit, activated_limit, up_limit, up_offset)
