"""The norm before a layer, and its encoding for the extension."""

from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from ffnkit._options import choice

KINDS = ("rms", "layer")
NO_NORM = (None, None, None)


@dataclass(frozen=True, eq=False)
class Norm:
    """``x / sqrt(mean(x²) + eps) * (weight + offset) + bias`` along the last dimension, computed in float32.

    ``kind="layer"`` takes the mean from ``x`` first. Gemma's norm has ``offset=1``. ``weight`` and ``bias`` have length
    K and any of the three dtypes. Either may be None.
    """

    weight: Any
    _: KW_ONLY
    eps: float = 1e-6
    kind: str = "rms"
    bias: Any = None
    offset: float = 0.0

    def __post_init__(self) -> None:
        choice("kind", self.kind, KINDS)
        for name, value in (("eps", self.eps), ("offset", self.offset)):
            if type(value) is not float and not isinstance(value, Real):
                raise TypeError(f"{name}: expected a number, got {value!r}")
        if not self.eps >= 0:
            raise ValueError(f"eps: expected 0 or more, got {self.eps!r}")


def encode_norm(norm: Norm) -> tuple[Any, Any, Any]:
    """The extension's three arguments: the kind with its numbers, the weight and the bias."""
    if not isinstance(norm, Norm):
        raise TypeError(f"norm: expected an ffnkit.Norm, got {type(norm).__name__}")
    return (float(KINDS.index(norm.kind)), float(norm.eps), float(norm.offset)), norm.weight, norm.bias
