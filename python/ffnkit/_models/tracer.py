"""Runs a module's method on symbols, to learn everything that it does.

The method reaches its globals, its closure and its module only through the tracer, which lets it see constants and the
functions that symbols know, and writes each down as a fact. Anything else raises. So if the method returns, its
expression holds for every input, for as long as the facts do.
"""

import functools
import itertools
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn

from ffnkit._models.facts import CONSTANTS, Facts, fingerprint
from ffnkit._models.install import forward_owner, original_class
from ffnkit._models.projections import PROJECTIONS
from ffnkit._models.symbols import FUNCTIONS, NotEquivalent, StandIn, Symbol, applying, expression_of


def origin(function: object) -> str:
    """Where a function was defined. Unlike its name, this does not pass to a wrapper."""
    if isinstance(function, types.MethodType):
        function = function.__func__
    if isinstance(function, types.FunctionType):
        return f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"
    if isinstance(function, types.BuiltinFunctionType):
        return f"{function.__module__}.{function.__name__}"
    return class_name(function)


def class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


class _Proxy(StandIn):
    """Stands for a module, a config or a namespace."""

    def __init__(self, label: str, attribute: Callable[[str], object], call: Callable[..., Any] | None = None) -> None:
        object.__setattr__(self, "parts", (label, attribute, call))

    def __getattribute__(self, name: str) -> object:
        return _Proxy if name == "__class__" else object.__getattribute__(self, "parts")[1](name)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise NotEquivalent(f"sets {object.__getattribute__(self, 'parts')[0]}.{name}")

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        label, _, call = object.__getattribute__(self, "parts")
        if call is None:
            raise NotEquivalent(f"calls {label}")
        return call(*arguments, **keywords)


class _Globals(dict[str, object]):
    def __init__(self, look_up: Callable[[str], object]) -> None:
        self.look_up = look_up

    def __missing__(self, name: str) -> object:
        return self.look_up(name)


def _is_tensor(value: object, cls: object) -> bool:
    if not isinstance(value, Symbol) or cls is not Symbol:
        raise NotEquivalent("branches on a type")
    return True


def _is_layer(module: nn.Module) -> bool:
    """As against an activation. A quantised one may hold only buffers, or not even those."""
    holds_tensors = any(True for _ in itertools.chain(module.parameters(), module.buffers()))
    return holds_tensors or hasattr(module, "in_features")


class _Namespace:
    """The globals of a function that belongs to no module, as attributes."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


class Tracer:
    """With `mixed_dtypes`, each weight has a dtype of its own. Otherwise all have the input's."""

    def __init__(self, module: nn.Module, facts: Facts, mixed_dtypes: bool = False) -> None:
        self.facts, self.mixed_dtypes = facts, mixed_dtypes
        self.modules = [module]
        for parent, name, _ in facts.children:  # from an earlier trace
            self.modules.append(self.modules[parent].get_submodule(name))
        self.tensors_read: set[str] = set()
        self.projections: dict[str, int] = {}  # the children of each kind that were called, with their numbers
        self.other_layers: dict[str, int] = {}

    def trace_forward(self, *inputs: Symbol) -> Any:
        return self.trace("forward", self.shared(forward_owner(self.modules[0]), "forward"), *inputs)

    def trace(self, title: str, method: object, *inputs: Symbol) -> Any:
        """The expression of method(module, *inputs)."""
        if not isinstance(method, types.FunctionType) or method.__code__.co_argcount != 1 + len(inputs):
            raise NotEquivalent(f"its {title} is wrapped, or takes other arguments")
        try:
            return expression_of(self._run(method, self._module_proxy(0, "self"), *inputs))
        except NotEquivalent as reason:
            raise NotEquivalent(f"its {title} {reason}") from None
        except Exception as error:
            raise NotEquivalent(f"its {title} does more than ffnkit's ({error})") from None

    def shared(self, owner: object, name: str) -> Any:
        value = getattr(owner, name, None)
        if not any(known[0] is owner and known[1] == name for known in self.facts.shared):
            self.facts.shared.append((owner, name, value))
        return value

    def setting(self, index: int, *path: str) -> Any:
        value: Any = functools.reduce(getattr, path, self.modules[index])
        if path == ("training",) and self.modules[0].training:
            value = False  # a plan runs only in evaluation, though it may be made before
        if not isinstance(value, Tensor) and (index, path) not in (known[:2] for known in self.facts.settings):
            self.facts.settings.append((index, path, fingerprint(value)))
        return value

    def projection_problem(self, layer: nn.Module) -> str | None:
        """Why calling the layer is not what the table of projections says."""
        cls = original_class(layer)
        if cls not in PROJECTIONS:
            return f"is a {class_name(layer)}, not a plain nn.Linear"
        if origin(self.shared(cls, "forward")) != PROJECTIONS[cls].forward:
            return "has had its class's forward replaced"
        if (calls := PROJECTIONS[cls].calls) is None:
            return None
        namespace, name, expected = calls
        return None if origin(self.shared(namespace, name)) == expected else f"calls a {name} that has been replaced"

    def _run(self, function: Any, *arguments: object) -> Any:
        if not isinstance(function, types.FunctionType) or function.__code__.co_exceptiontable:
            raise NotEquivalent("is wrapped, or catches exceptions")
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        namespace = home if home and vars(home) is function.__globals__ else _Namespace(function.__globals__)

        def look_up(name: str) -> object:
            if name in function.__globals__:
                return self._stand_in(self.shared(namespace, name), name)
            if name != "isinstance":
                raise NotEquivalent(f"uses {name}")
            return _is_tensor

        scope = _Globals(look_up)
        scope["__builtins__"] = {}
        free = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        contents = [self._stand_in(self.shared(cell, "cell_contents"), name) for name, cell in free]
        cells = tuple(map(types.CellType, contents))
        result = types.FunctionType(function.__code__, scope, closure=cells)(*arguments)
        if len(scope) > 1 or any(cell.cell_contents is not was for cell, was in zip(cells, contents, strict=True)):
            raise NotEquivalent("sets a variable outside itself")
        return result

    def _stand_in(self, value: object, label: str) -> object:
        if type(value) in CONSTANTS:
            return value
        if value is Tensor:
            return Symbol
        if isinstance(value, types.ModuleType):
            return _Proxy(label, lambda name: self._member(value, name, f"{label}.{name}"))
        if type(value) is functools.partial and not value.args and origin(value.func) in FUNCTIONS:
            return functools.partial(FUNCTIONS[origin(value.func)], **value.keywords)
        if origin(value) in FUNCTIONS:
            return FUNCTIONS[origin(value)]
        raise NotEquivalent(f"uses {label}")

    def _member(self, namespace: types.ModuleType, name: str, label: str) -> object:
        value = getattr(namespace, name)
        is_part_of_torch = isinstance(value, types.ModuleType) and value.__name__ == f"{namespace.__name__}.{name}"
        return self._stand_in(value if is_part_of_torch else self.shared(namespace, name), label)

    def _attribute(self, index: int, path: tuple[str, ...], label: str) -> object:
        if len(path) == 1 and self.modules[index]._modules.get(path[0]) is not None:
            return self._module_proxy(self._child(index, path[0]), label)
        value = self.setting(index, *path)
        if isinstance(value, Tensor):
            name = label.removeprefix("self.")
            self.tensors_read.add(name)
            return Symbol(("parameter", name), name if self.mixed_dtypes else "input")
        if callable(value) or type(value) in CONSTANTS:
            return self._stand_in(value, label)
        return _Proxy(label, lambda name: self._attribute(index, (*path, name), f"{label}.{name}"))

    def _child(self, parent: int, name: str) -> int:
        child = self.modules[parent].get_submodule(name)
        if (parent, name) not in (known[:2] for known in self.facts.children):
            self.facts.children.append((parent, name, type(child)))
            self.modules.append(child)
        return 1 + [known[:2] for known in self.facts.children].index((parent, name))

    def _module_proxy(self, index: int, label: str) -> _Proxy:
        call = functools.partial(self._call_child, index, label) if index else None
        return _Proxy(label, lambda name: self._attribute(index, (name,), f"{label}.{name}"), call)

    def _call_child(self, index: int, label: str, *inputs: Symbol) -> Any:
        child, name = self.modules[index], label.removeprefix("self.")
        forward = self.shared(type(child), "forward")
        if type(child).__call__ is not nn.Module.__call__:
            raise NotEquivalent(f"calls {name}, which has a __call__ of its own")
        if origin(forward) in FUNCTIONS:
            return FUNCTIONS[origin(forward)](*inputs)
        if original_class(child) in PROJECTIONS and not self.projection_problem(child):
            self.projections[name] = index
            return applying("project", name)(*inputs)
        if _is_layer(child):
            self.other_layers[name] = index
            return Symbol(("call", name, *map(expression_of, inputs)))
        try:
            return self._run(forward, self._module_proxy(index, label), *inputs)
        except Exception as error:
            raise NotEquivalent(
                f"calls {name}, a {class_name(child)}, which is no activation of ffnkit's (it {error})"
            ) from None
