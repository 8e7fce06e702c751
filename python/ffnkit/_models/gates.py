"""Shows what an expert class's _apply_gate computes. Its flags do not say, and several models override it.

It runs on symbols, and may read numbers and activations from the module. Those are looked up on every call, and the
answer is kept for each set of their values.
"""

import functools
import types
from typing import Any, NamedTuple

import torch
from torch import nn

from ffnkit._activation import Activation
from ffnkit._models.plain import activation_name, call_problem, has_attribute
from ffnkit._models.symbols import NotEquivalent, Symbol, expression_of, trace


class Gate(NamedTuple):
    activation: Activation
    interleaved: bool


def _setting(module: nn.Module, name: str) -> Any:
    """An attribute, as far as the gate can depend on it."""
    value = module._modules[name] if name in module._modules else getattr(module, name)
    if isinstance(value, nn.Module):
        return ("activation", None if call_problem(value) else activation_name(value))
    return value if value is None or type(value) in (int, float, bool) else ("other", None)


class _Symbol(Symbol):
    dtype = "the input's"

    def chunk(self, chunks: int, dim: int = 0) -> tuple["_Symbol", "_Symbol"]:
        if (chunks, dim, self.expression) != (2, -1, ("input",)):
            raise NotEquivalent("splits a tensor other than into halves")
        return _Symbol("gate", False), _Symbol("up", False)

    def __getitem__(self, index: object) -> "_Symbol":
        for role, start in (("gate", None), ("gate", 0), ("up", 1)):
            if self.expression == ("input",) and index == (..., slice(start, None, 2)):
                return _Symbol(role, True)
        raise NotEquivalent("slices a tensor other than into even and odd columns")

    def clamp(self, min: float | None = None, max: float | None = None) -> "_Symbol":
        return _Symbol("clamp", self.expression, min, max)

    def __mul__(self, other: object) -> "_Symbol":
        return _Symbol("times", self.expression, expression_of(other))

    def __add__(self, other: object) -> "_Symbol":
        return _Symbol("plus", self.expression, expression_of(other))

    __rmul__, __radd__ = __mul__, __add__

    def float(self) -> "_Symbol":  # ffnkit computes the gate in float32 anyway
        return self

    def to(self, dtype: object) -> "_Symbol":
        if dtype != self.dtype:
            raise NotEquivalent("converts to another dtype")
        return self


def _applying(function: str) -> Any:
    return lambda x: _Symbol("activate", function, x.expression)


_MODULES = {
    "torch": types.SimpleNamespace(sigmoid=_applying("sigmoid"), clamp=_Symbol.clamp),
    "torch.nn.functional": types.SimpleNamespace(silu=_applying("silu")),
}


def _limited(expression: Any, symmetric: bool) -> tuple[Any, Any]:
    """The expression without an outermost clamp of the right kind, and that clamp's limit."""
    match expression:
        case ("clamp", inner, low, int() | float() as high) if high > 0 and low == (-high if symmetric else None):
            return inner, high
    return expression, None


def _match(activated: Any, up: Any) -> tuple[Activation, bool] | None:
    activated, activated_limit = _limited(activated, False)
    match activated:
        case ("times", gate, ("activate", "sigmoid", ("times", same, int() | float() as alpha))) if (
            gate == same and alpha > 0
        ):
            function = "silu"
        case ("activate", function, gate) if function != "sigmoid":
            alpha = 1.0
        case _:
            return None
    offset = 0.0
    match up:
        case ("plus", inner, int() | float() as offset):
            up = inner
    (gate, gate_limit), (up, up_limit) = _limited(gate, False), _limited(up, True)
    if gate[0] != "gate" or up != ("up", gate[1]):
        return None
    return Activation(function, alpha, gate_limit, activated_limit, up_limit, offset), gate[1]


def _recognize(function: object, settings: dict[str, Any]) -> tuple[Activation, bool]:
    def attribute(name: str) -> object:
        value = settings.get(name, ("other", None))
        if isinstance(value, tuple) and value[1] is None:
            raise NotEquivalent(f"uses self.{name}, which is no number or activation of ffnkit's")
        return _applying(value[1]) if isinstance(value, tuple) else value

    match trace(function, "gate", _Symbol("input"), attribute, _MODULES):
        case ("times", tuple() as a, tuple() as b) if form := _match(a, b) or _match(b, a):
            return form
    raise NotEquivalent("its gate is not one of ffnkit's")


@functools.lru_cache(maxsize=256)
def _verdict(function: object, settings: tuple[tuple[str, Any], ...]) -> Gate | str:
    try:
        return Gate(*_recognize(function, dict(settings)))
    except NotEquivalent as reason:
        return str(reason)
    except ValueError as error:
        return f"its gate has a number that ffnkit refuses ({error})"


def _names_used(cls: Any) -> tuple[str, ...]:
    return cls._apply_gate.__code__.co_names if isinstance(cls._apply_gate, types.FunctionType) else ()


def _verdict_as_constants(cls: Any, settings: tuple[tuple[str, Any], ...]) -> Any:
    gate = _verdict(cls._apply_gate, settings)
    return gate if isinstance(gate, str) else (tuple(vars(gate.activation).values()), gate.interleaved)


# What torch.compiler.assume_constant_result does, without importing the compiler.
_names_used.__dict__["_dynamo_marked_constant"] = _verdict_as_constants.__dict__["_dynamo_marked_constant"] = True


def gate_of(module: nn.Module) -> Gate | str:
    """The module's gate, or why it is none of ffnkit's."""
    cls: Any = type(module)
    if "_apply_gate" in module.__dict__:
        return "its gate has been replaced"
    settings = tuple((name, _setting(module, name)) for name in _names_used(cls) if has_attribute(module, name))
    if not torch.compiler.is_dynamo_compiling():
        return _verdict(cls._apply_gate, settings)
    # A number that has changed before is a symbol to the compiler. Asking for its value makes it recompile instead.
    guard = torch.fx.experimental.symbolic_shapes.guard_scalar
    gate = _verdict_as_constants(
        cls, tuple((name, guard(v) if isinstance(v, (int, float)) else v) for name, v in settings)
    )
    return gate if isinstance(gate, str) else Gate(Activation(*gate[0]), gate[1])
