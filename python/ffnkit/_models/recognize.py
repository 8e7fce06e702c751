"""Shows that a module's forward is a gated MLP, whatever the module and its parts are called. See symbols.py."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import nn

from ffnkit._models.plain import activation_name, class_name
from ffnkit._models.symbols import NotEquivalent, Symbol, trace


@dataclass(frozen=True)
class GatedLayout:
    """The names of a gated MLP's children."""

    gate: str
    up: str  # the same as gate if one projection holds both
    down: str
    activation: str
    gate_half: int | None  # which half of that projection
    dropouts: tuple[str, ...]
    casts: bool  # the hidden layer is converted to the dtype of down, where that differs


@dataclass(frozen=True)
class _Dtype:
    owner: str


class _Symbol(Symbol):
    def __init__(self, *expression: Any) -> None:
        super().__init__(*expression)
        self.dtype = _Dtype(expression[1] if expression[0] == "weight" else "")

    def __mul__(self, other: object) -> "_Symbol":
        if not isinstance(other, _Symbol):
            raise NotEquivalent("has an extra multiplier")
        return _Symbol("times", self.expression, other.expression)

    def chunk(self, chunks: int, dim: int = 0) -> tuple["_Symbol", "_Symbol"]:
        if (chunks, dim) != (2, -1):
            raise NotEquivalent("splits a tensor other than into halves")
        return _Symbol("half", 0, self.expression), _Symbol("half", 1, self.expression)

    def to(self, dtype: _Dtype) -> "_Symbol":
        return _Symbol("cast", dtype.owner, self.expression)


class _Child:
    def __init__(self, name: str, module: nn.Module, mixed_dtypes: bool, calls: list[str]) -> None:
        self._name, self._module, self._calls = name, module, calls
        self.weight = _Symbol("weight", name if mixed_dtypes else "")

    def __call__(self, x: _Symbol) -> _Symbol:
        self._calls.append(self._name)
        if type(self._module) in (nn.Dropout, nn.Identity):
            return x
        return _Symbol("activate" if activation_name(self._module) else "call", self._name, x.expression)


_MODULES = {"torch": SimpleNamespace(Tensor=_Symbol, chunk=_Symbol.chunk, int8=_Dtype("int8"))}


def _trace(module: nn.Module, mixed_dtypes: bool) -> tuple[Any, list[str]]:
    calls: list[str] = []

    def child(name: str) -> _Child:
        if (found := module._modules.get(name)) is None:
            raise NotEquivalent(f"depends on self.{name}")
        return _Child(name, found, mixed_dtypes, calls)

    return trace(type(module).forward, "forward", _Symbol("input"), child, _MODULES), calls


def _projection(expression: Any) -> tuple[str, int | None] | None:
    match expression:
        case ("call", name, ("input",)):
            return name, None
        case ("half", half, ("call", name, ("input",))):
            return name, half
    return None


def _match(module: nn.Module, expression: Any) -> tuple[str, str, str, str, int | None]:
    """The gate, up, down and activation children, and the gate's half."""
    match expression:
        case ("call", down, ("times", ("activate", activation, g), u) | ("times", u, ("activate", activation, g))):
            gate, up = _projection(g), _projection(u)
            if gate and up and ((gate[1], up[1]) == (None, None) or (gate[0] == up[0] and {gate[1], up[1]} == {0, 1})):
                return gate[0], up[0], down, activation, gate[1]
        case (
            "call",
            _,
            ("times", ("call", name, ("call" | "half", *_)), _) | ("times", _, ("call", name, ("call" | "half", *_))),
        ):
            raise NotEquivalent(f"{name} is a {class_name(module._modules[name])}, which is no activation of ffnkit's")
        case ("call", _, ("activate", _, ("call", _, ("input",)))):
            raise NotEquivalent("it has no gate")
    raise NotEquivalent("its forward is not down(activation(gate(x)) * up(x))")


def recognize(module: nn.Module) -> GatedLayout:
    expression, calls = _trace(module, mixed_dtypes=False)
    gate, up, down, activation, gate_half = _match(module, expression)
    dropouts = tuple(name for name in calls if type(module._modules[name]) in (nn.Dropout, nn.Identity))
    if extra := set(calls) - {gate, up, down, activation, *dropouts}:
        raise NotEquivalent(f"its forward also calls {', '.join(sorted(extra))}")
    casts = _trace(module, mixed_dtypes=True)[0] == ("call", down, ("cast", down, expression[2]))
    return GatedLayout(gate, up, down, activation, gate_half, dropouts, casts)
