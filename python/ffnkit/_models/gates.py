"""Shows what an expert class's _apply_gate computes. Its flags do not say, and several models override it.

As in recognize.py, the function runs on symbols. It may also read numbers and activations from the module; those are
looked up on every call, and the answer is kept for each set of their values.
"""

import functools
import types
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from ffnkit._activation import Activation
from ffnkit._models.plain import activation_name, call_problem
from ffnkit._models.recognize import NotEquivalent


class Gate(NamedTuple):
    activation: Activation
    interleaved: bool


def _setting(module: nn.Module, name: str) -> Any:
    """An attribute, as far as the gate can depend on it."""
    value = getattr(module, name)
    if isinstance(value, nn.Module):
        return ("activation", None if call_problem(value) else activation_name(value))
    return value if value is None or type(value) in (int, float, bool) else ("other", None)


def _plain(value: object) -> Any:
    return value.expression if isinstance(value, _Symbol) else value


class _Symbol:
    dtype = "the input's"

    def __init__(self, *expression: Any) -> None:
        self.expression = expression

    def chunk(self, chunks: int, dim: int = 0) -> tuple["_Symbol", "_Symbol"]:
        if (chunks, dim, self.expression) != (2, -1, ("input",)):
            raise NotEquivalent("its gate splits a tensor other than into halves")
        return _Symbol("gate", False), _Symbol("up", False)

    def __getitem__(self, index: object) -> "_Symbol":
        for role, start in (("gate", None), ("gate", 0), ("up", 1)):
            if self.expression == ("input",) and index == (..., slice(start, None, 2)):
                return _Symbol(role, True)
        raise NotEquivalent("its gate slices a tensor other than into even and odd columns")

    def clamp(self, min: float | None = None, max: float | None = None) -> "_Symbol":
        return _Symbol("clamp", self.expression, min, max)

    def __mul__(self, other: object) -> "_Symbol":
        return _Symbol("times", self.expression, _plain(other))

    def __add__(self, other: object) -> "_Symbol":
        return _Symbol("plus", self.expression, _plain(other))

    __rmul__, __radd__ = __mul__, __add__

    def float(self) -> "_Symbol":  # ffnkit computes the gate in float32 anyway
        return self

    def to(self, dtype: object) -> "_Symbol":
        if dtype != self.dtype:
            raise NotEquivalent("its gate converts to another dtype")
        return self

    def __bool__(self) -> NoReturn:
        raise NotEquivalent("its gate branches on a tensor")

    def __getattr__(self, name: str) -> NoReturn:
        raise NotEquivalent(f"its gate uses Tensor.{name}")


def _applying(function: str) -> Any:
    return lambda x: _Symbol("activate", function, x.expression)


class _Self:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.__dict__["_settings"] = settings

    def __getattr__(self, name: str) -> Any:
        value = self._settings.get(name, ("other", None))
        if isinstance(value, tuple) and value[1] is None:
            raise NotEquivalent(f"its gate uses self.{name}, which is no number or activation of ffnkit's")
        return _applying(value[1]) if isinstance(value, tuple) else value

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise NotEquivalent(f"its gate sets self.{name}")


def _globals_for(function: types.FunctionType) -> dict[str, Any]:
    """Stand-ins for torch and torch.nn.functional, under whatever names the function has for them."""
    stand_ins = {
        "torch": types.SimpleNamespace(sigmoid=_applying("sigmoid"), clamp=_Symbol.clamp),
        "torch.nn.functional": types.SimpleNamespace(silu=_applying("silu")),
    }
    modules = {name: value for name, value in function.__globals__.items() if isinstance(value, types.ModuleType)}
    return {"__builtins__": {}} | {
        name: stand_ins[m.__name__] for name, m in modules.items() if m.__name__ in stand_ins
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
    if not isinstance(function, types.FunctionType) or function.__closure__:
        raise NotEquivalent("its gate has been wrapped")
    try:
        result = types.FunctionType(function.__code__, _globals_for(function))(_Self(settings), _Symbol("input"))
        match _plain(result):
            case ("times", tuple() as a, tuple() as b) if form := _match(a, b) or _match(b, a):
                return form
    except NotEquivalent:
        raise
    except Exception as error:
        raise NotEquivalent(f"its gate does more than ffnkit's ({error})") from None
    raise NotEquivalent("its gate is not one of ffnkit's")


@functools.lru_cache(maxsize=256)
def _verdict(function: object, settings: tuple[tuple[str, Any], ...]) -> Gate | str:
    try:
        return Gate(*_recognize(function, dict(settings)))
    except NotEquivalent as reason:
        return str(reason)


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
    settings = tuple((name, _setting(module, name)) for name in _names_used(cls) if hasattr(module, name))
    if not torch.compiler.is_dynamo_compiling():
        return _verdict(cls._apply_gate, settings)
    # A number that has changed before is a symbol to the compiler. Asking for its value makes it recompile instead.
    guard = torch.fx.experimental.symbolic_shapes.guard_scalar
    gate = _verdict_as_constants(
        cls, tuple((name, guard(v) if isinstance(v, (int, float)) else v) for name, v in settings)
    )
    return gate if isinstance(gate, str) else Gate(Activation(*gate[0]), gate[1])
