"""Matches what a layer's first products read: the input, or its norm."""

from typing import Any, NamedTuple

from ffnkit._models.expressions import INPUT, Tensors, factors, is_number
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._norm import Norm


class NormForm(NamedTuple):
    kind: str
    eps: float
    weight: str | None = None
    bias: str | None = None
    offset: float = 0.0

    def read(self, tensors: Tensors) -> Norm:
        weight, bias = (None if name is None else tensors[name] for name in (self.weight, self.bias))
        return Norm(weight, eps=self.eps, kind=self.kind, bias=bias, offset=self.offset)


def _with_gain(form: NormForm, gain: Any) -> NormForm | None:
    match gain:
        case None:
            return form
        case ("parameter", name):
            return form._replace(weight=name)
        case ("plus", ("parameter", name), offset) if is_number(offset):
            return form._replace(weight=name, offset=offset)
    return None


def _match(expression: Any) -> NormForm | None:
    match expression:
        case ("norm", x, kind, gain, None, eps) if x == INPUT:
            return _with_gain(NormForm(kind, eps), gain)
        case ("norm", x, kind, gain, ("parameter", bias), eps) if x == INPUT:
            return _with_gain(NormForm(kind, eps, bias=bias), gain)
    product, number = factors(expression)
    others = [factor for factor in product if factor != INPUT]
    if number != 1 or len(others) != len(product) - 1:
        return None
    match sorted(others, key=lambda factor: factor[0] != "rsqrt"):
        case [("rsqrt", ("plus", ("mean", ("square", x)), eps)), *gains] if (
            x == INPUT and is_number(eps) and len(gains) < 2
        ):
            return _with_gain(NormForm("rms", eps), gains[0] if gains else None)
    return None


def match_input(expression: Any) -> NormForm | None:
    """None for the input itself."""
    if expression == INPUT:
        return None
    if expression[0] == "wide":
        raise NotEquivalent("it multiplies in a wider dtype than that of its input")
    if (form := _match(expression)) is None:
        raise NotEquivalent("its forward is not down(activation(gate(x)) * up(x)), where x is the input or its norm")
    return form
