"""The way from the public operations to the extension."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from ffnkit import _native
from ffnkit._imports import when_imported

Tensor = TypeVar("Tensor")  # torch.Tensor or numpy.ndarray, the same throughout a call
_DIRECT = _native.direct

_is_compiling: Callable[[], bool] = bool  # False until there is a torch to ask


def _ask_torch() -> None:
    global _is_compiling
    _is_compiling = sys.modules["torch"].compiler.is_dynamo_compiling


when_imported("torch", _ask_torch)


def call(operation: str, *arguments: Any) -> Any:
    if not _is_compiling():
        result = _DIRECT[operation](*arguments)
        if result is not NotImplemented:
            return result
    from ffnkit._torch.dispatch import dispatch

    return dispatch(operation, *arguments)


def number(name: str, value: Any) -> Any:
    """A factor as a float. It may come as any real number, or as a tensor of one element that needs no derivative."""
    if type(value) is float or type(value) is int:
        return float(value)
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        from ffnkit._torch.checks import check_no_derivative

        check_no_derivative(name, value)
    try:
        if not isinstance(value, (str, bytes)) and not getattr(value, "mask", False):
            return float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(f"{name}: expected a number, got {value!r}")
