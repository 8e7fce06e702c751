"""Matches an expression against ffnkit's gate: see Activation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ffnkit._activation import Activation
from ffnkit._models.symbols import NotEquivalent


class Split(NamedTuple):
    """How the columns of one product divide into gate and up."""

    interleaved: bool
    gate_is_first: bool

    def gate_and_up(self, both: Any, dim: int) -> tuple[Any, Any]:
        """Views of a tensor or a `Quantized`."""
        if not self.interleaved:
            first, second = both.chunk(2, dim)
        elif isinstance(both, Tensor):
            first, second = torch.unflatten(both, dim, (-1, 2)).unbind(dim + 1)
        else:
            first, second = both[..., 0::2, :], both[..., 1::2, :]
        return (first, second) if self.gate_is_first else (second, first)


class Gate(NamedTuple):
    activation: Activation
    gate: Any  # the expressions that it is applied to; with a split, both are the one that is split
    up: Any
    split: Split | None

    def argument(self) -> Activation | str:
        """A plain function goes by its name, which a call reads sooner."""
        function = self.activation.function
        return function if self.activation == Activation(function) else self.activation

    def describe(self) -> str:
        return ("" if isinstance(self.argument(), str) else "a modified ") + self.activation.function


def _without_widening(expression: Any) -> Any:
    """ffnkit computes the gate in float32 anyway. What happens before the products is left as it is."""
    match expression:
        case ("to", inner, "float32" | "input"):
            return _without_widening(inner)
        case (str() as operation, *operands) if operation != "project":
            return (operation, *map(_without_widening, operands))
    return expression


def _limited(expression: Any, symmetric: bool) -> tuple[Any, Any]:
    """The expression without an outermost clamp of the right kind, and that clamp's limit."""
    match expression:
        case ("clamp", inner, low, int() | float() as high) if high > 0 and low == (-high if symmetric else None):
            return inner, high
    return expression, None


def _function(expression: Any) -> tuple[str, float, Any] | None:
    """The activation's name, its alpha and its argument."""
    match expression:
        case ("activate", argument, name):
            return name, 1.0, argument
        case ("times", ("sigmoid", scaled), argument) | ("times", argument, ("sigmoid", scaled)):
            if scaled == argument:
                return "silu", 1.0, argument
            if scaled[:2] == ("times", argument) and isinstance(scaled[2], (int, float)):
                return "silu", scaled[2], argument
    return None


def _match_in_order(activated: Any, up: Any) -> Gate | None:
    activated, activated_limit = _limited(activated, symmetric=False)
    if (found := _function(activated)) is None:
        return None
    function, alpha, gate = found
    offset = 0.0
    if up[0] == "plus" and isinstance(up[2], (int, float)):
        _, up, offset = up
    (gate, gate_limit), (up, up_limit) = _limited(gate, symmetric=False), _limited(up, symmetric=True)
    try:
        activation = Activation(function, alpha, gate_limit, activated_limit, up_limit, offset)
    except ValueError as error:
        raise NotEquivalent(f"its gate has a number that ffnkit refuses ({error})") from None
    if gate[0] in ("half", "alternate") and up == (*gate[:2], 1 - gate[2]):
        return Gate(activation, gate[1], gate[1], Split(gate[0] == "alternate", gate[2] == 0))
    return Gate(activation, gate, up, None)


def match_gate(expression: Any) -> Gate:
    expression = _without_widening(expression)
    match expression:
        case ("times", tuple() as a, tuple() as b) if gate := _match_in_order(a, b) or _match_in_order(b, a):
            return gate
        case ("times", _, int() | float()):
            raise NotEquivalent("its gate has an extra multiplier")
    if (found := _function(expression)) and found[2][0] == "project":
        raise NotEquivalent("it has no gate")
    raise NotEquivalent("its gate is not activation(gate) * up")
