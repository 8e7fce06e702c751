"""Matches an expression against ffnkit's gate, with or without something to multiply by: see Activation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ffnkit._activation import Activation
from ffnkit._models.expressions import factors, is_number
from ffnkit._models.stand_ins import NotEquivalent

_DEGREES = {"silu": 1, "relu": 1, "relu2": 2}  # of the functions from which a positive factor can be taken out


class Split(NamedTuple):
    """How the columns of one product divide into gate and up."""

    interleaved: bool
    gate_is_first: bool

    def gate_and_up(self, both: Any, dim: int) -> tuple[Any, Any]:
        """Views of a tensor or a `Quantized`. `dim` is -2 for a weight and -1 for a bias."""
        if not self.interleaved:
            first, second = both.chunk(2, dim)
        elif isinstance(both, Tensor):
            first, second = torch.unflatten(both, dim, (-1, 2)).unbind(dim)
        else:
            first, second = both[..., 0::2, :], both[..., 1::2, :]
        return (first, second) if self.gate_is_first else (second, first)


class Gate(NamedTuple):
    """multiplier · activation(gate, up)"""

    activation: Activation | str  # a plain function goes by its name, which a call reads sooner
    multiplier: float
    gate: Any  # the expressions that it is applied to; with a split, both are the one that is split
    up: Any  # None if there is only the first
    split: Split | None


def describe(activation: Activation | str) -> str:
    return activation if isinstance(activation, str) else f"a modified {activation.function}"


def _limited(expression: Any, symmetric: bool) -> tuple[Any, Any]:
    """The expression without an outermost clamp of the right kind, and that clamp's limit."""
    match expression:
        case ("clamp", inner, low, int() | float() as high) if high > 0 and low == (-high if symmetric else None):
            return inner, high
    return expression, None


def _without(expressions: list[Any], one: Any) -> list[Any]:
    place = expressions.index(one)
    return expressions[:place] + expressions[place + 1 :]


def _function(product: list[Any]) -> tuple[dict[str, Any], Any, list[Any]] | None:
    """Finds an activation among some factors. Returns its fields, its argument and the other factors."""
    for factor in product:
        others = _without(product, factor)
        match factor:
            case ("activate", argument, name):
                return {"function": name}, argument, others
            case ("square", ("activate", argument, "relu")):
                return {"function": "relu2"}, argument, others
            case ("sigmoid", scaled):
                match factors(scaled):
                    case [argument], alpha if argument in others:
                        return {"function": "silu", "alpha": alpha}, argument, _without(others, argument)
        inner, limit = _limited(factor, symmetric=False)
        within, number = factors(inner)
        if (
            limit
            and number == 1
            and (found := _function(within))
            and not found[2]
            and "activated_limit" not in found[0]
        ):
            return found[0] | {"activated_limit": limit}, found[1], others
    return None


def _take_out_multiplier(fields: dict[str, Any], gate: Any) -> tuple[Any, float]:
    """silu(m g) is m times a silu with a larger alpha, and the rest are alike."""
    (inner, *others), number = factors(gate)
    if others or number == 1 or number <= 0 or fields["function"] not in _DEGREES or "activated_limit" in fields:
        return gate, 1.0
    if fields["function"] == "silu":
        fields["alpha"] = fields.get("alpha", 1.0) * number
    return inner, number ** _DEGREES[fields["function"]]


def match_gate(expression: Any) -> Gate:
    product, multiplier = factors(expression)
    if (found := _function(product)) is None or len(found[2]) > 1:
        raise NotEquivalent("its gate is not activation(gate) * up")
    fields, gate, others = found
    gate, taken_out = _take_out_multiplier(fields, gate)
    gate, fields["gate_limit"] = _limited(gate, symmetric=False)
    up = others[0] if others else None
    if up and up[0] == "plus" and is_number(up[2]):
        _, up, fields["up_offset"] = up
    up, fields["up_limit"] = _limited(up, symmetric=True)
    try:
        activation = Activation(**fields)
    except ValueError as error:
        raise NotEquivalent(f"its gate has a number that ffnkit refuses ({error})") from None

    argument = activation.function if activation == Activation(activation.function) else activation
    if gate[0] in ("half", "alternate") and up == (*gate[:2], 1 - gate[2]):
        return Gate(argument, multiplier * taken_out, gate[1], gate[1], Split(gate[0] == "alternate", gate[2] == 0))
    return Gate(argument, multiplier * taken_out, gate, up, None)
