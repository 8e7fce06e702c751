"""Runs a Python function so that it reaches nothing outside itself but what it is handed."""

import dis
import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from ffnkit._models.facts import is_constant
from ffnkit._models.stand_ins import NotEquivalent, StandIn
from ffnkit._models.symbols import Parameter, Symbol

TENSOR_TYPES = (Symbol, Parameter)  # which stand for torch.Tensor
Look = Callable[[object, str, str], object]  # from an owner, an attribute's name and its label, to a stand-in


def class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def origin(function: object) -> str:
    """Where a function was defined. Unlike its name, this does not pass to a wrapper."""
    if isinstance(function, types.MethodType):
        function = function.__func__
    if isinstance(function, types.FunctionType):
        return f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"
    if isinstance(function, types.BuiltinFunctionType):
        return f"{function.__module__}.{function.__name__}"
    return class_name(function)


class Proxy(StandIn):
    """Stands for a module, a config or a namespace. Attributes are looked up by name, as are __call__ and __iter__."""

    def __init__(self, label: str, attribute: Callable[[str], Any]) -> None:
        object.__setattr__(self, "parts", (label, attribute))

    def __getattribute__(self, name: str) -> Any:
        return Proxy if name == "__class__" else object.__getattribute__(self, "parts")[1](name)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise NotEquivalent(f"sets {object.__getattribute__(self, 'parts')[0]}.{name}")

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        return Proxy.__getattribute__(self, "__call__")(*arguments, **keywords)

    def __iter__(self) -> Any:
        return Proxy.__getattribute__(self, "__iter__")()


class Globals(dict[str, object]):
    def __init__(self, look_up: Callable[[str], object]) -> None:
        self.look_up = look_up

    def __missing__(self, name: str) -> object:
        return self.look_up(name)


class _Namespace:
    """The globals of a function that belongs to no module, as attributes."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


def _isinstance(value: object, cls: Any) -> bool:
    if cls is not TENSOR_TYPES and not is_constant(value):
        raise NotEquivalent("branches on a type")
    return isinstance(value, cls)


_BUILTINS = {"isinstance": _isinstance, "float": float, "str": str}


@functools.lru_cache(1024)
def _catches_exceptions(code: types.CodeType) -> bool:
    """It could hide a refusal. A with statement cannot, since its context is a stand-in."""
    names = [step.opname for step in dis.get_instructions(code)] if code.co_exceptiontable else []
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START") or any(map(_catches_exceptions, inner))


def rebuilt(function: types.FunctionType, scope: Globals, cells: Any) -> types.FunctionType:
    copy = types.FunctionType(function.__code__, scope, argdefs=function.__defaults__, closure=cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def run(look: Look, function: Any, *arguments: object, **keywords: object) -> Any:
    """Its globals and its closure come through `look`."""
    if not isinstance(function, types.FunctionType) or _catches_exceptions(function.__code__):
        raise NotEquivalent("is wrapped, or catches exceptions")
    if not is_constant([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]):
        raise NotEquivalent("has a default that is no constant")
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    namespace = home if home and vars(home) is function.__globals__ else _Namespace(function.__globals__)

    def look_up(name: str) -> object:
        if name in function.__globals__:
            return look(namespace, name, name)
        if name not in _BUILTINS:
            raise NotEquivalent(f"uses {name}")
        return _BUILTINS[name]

    scope = Globals(look_up)
    scope["__builtins__"] = {}
    free = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    contents = [look(cell, "cell_contents", name) for name, cell in free]
    cells = tuple(map(types.CellType, contents))
    result = rebuilt(function, scope, cells)(*arguments, **keywords)
    if len(scope) > 1 or any(cell.cell_contents is not was for cell, was in zip(cells, contents, strict=True)):
        raise NotEquivalent("sets a variable outside itself")
    return result
