"""All that a trace read besides its inputs. What the trace showed holds for as long as these do.

They hold no reference to the module, so they serve its copies too.
"""

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from ffnkit._activation import Activation
from ffnkit._models.expressions import Tensors

CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
Modules = list[nn.Module]  # a module and its descendants, as Facts numbers them


def is_constant(value: object) -> bool:
    return all(map(is_constant, value)) if isinstance(value, (tuple, list)) else type(value) in CONSTANTS


def fingerprint(value: Any) -> Any:
    """As much of an attribute as a trace can depend on."""
    if isinstance(value, (*CONSTANTS, Activation, types.FunctionType, types.BuiltinFunctionType)):
        return value
    if isinstance(value, types.MethodType):
        return ("method", value.__func__)
    if isinstance(value, functools.partial):
        return ("partial", fingerprint(value.func), len(value.args), tuple(value.keywords.items()))
    if isinstance(value, (tuple, list, dict)):  # of a dictionary, the keys
        return ("items", *[fingerprint(item) for item in value])
    return ("object", type(value))


class Holding(NamedTuple):
    """A tensor that a module holds, or a projection's weight and bias."""

    module: int
    read: Callable[[nn.Module], tuple[Any, Any]]
    name: str
    dtype: torch.dtype | None
    bias_name: str | None  # None if there is none


@dataclass
class Facts:
    # Modules are numbered in the order of `children`, from 1. The traced one is 0.
    children: list[tuple[int, str, type]] = field(default_factory=list)  # parent, name and class
    settings: list[tuple[int, tuple[str, ...], Any]] = field(default_factory=list)  # module, path and fingerprint
    shared: list[tuple[object, str, object]] = field(default_factory=list)  # attributes of classes and Python modules
    holdings: list[Holding] = field(default_factory=list)
    # Whatever else about a module may rule a call out, though it is no reason to trace again.
    checks: list[tuple[int, Callable[[Any, Any], str | None]]] = field(default_factory=list)

    def find(self, module: nn.Module) -> tuple[Modules, Tensors] | None:
        """The modules that the trace reached and the tensors that it read, or None if a fact no longer holds."""
        modules: list[Any] = [module]
        for parent, name, cls in self.children:
            child = modules[parent]._modules.get(name)
            if type(child) is not cls:
                return None
            modules.append(child)
        for owner, name, value in self.shared:
            if getattr(owner, name, None) is not value:
                return None
        for index, path, expected in self.settings:
            found = modules[index]
            for name in path:
                found = getattr(found, name, None)
            if found is not expected and fingerprint(found) != expected:
                if path == ("training",) and module.training:
                    continue  # the plan is for when it has left training
                return None
        tensors = {}
        for index, read, name, dtype, bias_name in self.holdings:
            tensor, bias = read(modules[index])
            if getattr(tensor, "dtype", None) is not dtype or (bias is None) is not (bias_name is None):
                return None
            tensors[name] = tensor
            if bias_name is not None:
                tensors[bias_name] = bias
        return modules, tensors
