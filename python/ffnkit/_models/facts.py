"""All that a trace read besides its inputs. What the trace showed holds for as long as these do.

They hold no reference to the module, so they serve its copies too.
"""

import functools
import types
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

CONSTANTS = (type(None), bool, int, float, str, torch.dtype)


def fingerprint(value: Any) -> Any:
    """As much of an attribute as a trace can depend on."""
    if isinstance(value, (*CONSTANTS, types.FunctionType, types.BuiltinFunctionType)):
        return value
    if isinstance(value, types.MethodType):
        return ("method", value.__func__)
    if isinstance(value, functools.partial):
        return ("partial", fingerprint(value.func), len(value.args), tuple(value.keywords.items()))
    return ("object", type(value))


@dataclass
class Facts:
    # Modules are numbered in the order of `children`, from 1. The traced one is 0.
    children: list[tuple[int, str, type]] = field(default_factory=list)  # parent, name and class
    settings: list[tuple[int, tuple[str, ...], Any]] = field(default_factory=list)  # module, path and fingerprint
    shared: list[tuple[object, str, object]] = field(default_factory=list)  # attributes of classes and Python modules

    def find_modules(self, module: nn.Module) -> list[nn.Module] | None:
        """The module and the children that the trace reached, or None if a fact no longer holds."""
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
        return modules
