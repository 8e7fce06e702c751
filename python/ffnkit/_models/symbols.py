"""Runs a method on symbols, to learn everything that it does.

The method is cut off from its globals, and from every attribute that it is not given. A symbol has no shape and no
value, so a method that depends on anything else raises. If it returns, the expression holds for every input.
"""

import types
from collections.abc import Callable, Mapping
from typing import Any, NoReturn


class NotEquivalent(Exception):
    """Says why, in words for the report."""


class Symbol:
    """A tensor, as the expression that made it. Subclasses add the operations that they understand."""

    def __init__(self, *expression: Any) -> None:
        self.expression = expression

    def __bool__(self) -> NoReturn:
        raise NotEquivalent("branches on a tensor")

    def __getattr__(self, name: str) -> NoReturn:
        raise NotEquivalent(f"uses Tensor.{name}")


def expression_of(value: object) -> Any:
    if isinstance(value, tuple):
        return ("tuple", *map(expression_of, value))
    return value.expression if isinstance(value, Symbol) else value


def _stand_in_for_self(attribute: Callable[[str], object]) -> object:
    class Self:
        def __getattribute__(self, name: str) -> object:
            return attribute(name)

        def __setattr__(self, name: str, value: object) -> NoReturn:
            raise NotEquivalent(f"sets self.{name}")

    return Self()


def trace(
    method: object, title: str, x: Symbol, attribute: Callable[[str], object], modules: Mapping[str, object]
) -> Any:
    """The expression of method(self, x). `modules` has stand-ins by their real names, such as "torch"."""
    if not isinstance(method, types.FunctionType) or method.__closure__ or method.__code__.co_argcount != 2:
        raise NotEquivalent(f"its {title} is wrapped, or takes more than one input")
    imported = {
        name: value.__name__ for name, value in method.__globals__.items() if isinstance(value, types.ModuleType)
    }
    scope = {name: modules[real] for name, real in imported.items() if real in modules}
    scope["__builtins__"] = {"isinstance": isinstance}
    try:
        return expression_of(types.FunctionType(method.__code__, scope)(_stand_in_for_self(attribute), x))
    except NotEquivalent as reason:
        raise NotEquivalent(f"its {title} {reason}") from None
    except Exception as error:
        raise NotEquivalent(f"its {title} does more than ffnkit's ({error})") from None
