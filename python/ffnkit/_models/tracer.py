"""Runs a module's forward on symbols, to learn everything that it does.

The forward reaches its globals, its closure and its module only through the tracer, which lets it see constants,
children, weights and the functions that symbols know, and writes each down as a fact. Anything else raises. So if it
returns, its expression holds for every input of that signature, for as long as the facts do.
"""

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ffnkit._models import sandbox
from ffnkit._models.expressions import Matrix
from ffnkit._models.facts import Facts, Holding, fingerprint, is_constant
from ffnkit._models.install import forward_owner, original_class
from ffnkit._models.projections import PROJECTIONS, stored
from ffnkit._models.sandbox import TENSOR_TYPES, Proxy, class_name, origin
from ffnkit._models.shapes import Count
from ffnkit._models.signatures import NONE, Signature
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._models.symbols import Call, Parameter, Symbol, input_symbol, project
from ffnkit._models.vocabulary import FUNCTIONS

MOST_MODULES = 32  # in one trace; more would be several layers

# Modules whose forward is not traced but known. Each entry says whether a module is one, and what stands in for its
# forward, which takes the tracer, the module's number and the inputs.
KNOWN_MODULES: list[tuple[Callable[[nn.Module], bool], Callable[..., Any]]] = []


class _Explained(NotEquivalent):
    """It already says whose fault it is."""


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Turns any failure into a reason that begins with the subject."""
    try:
        yield
    except _Explained:
        raise
    except NotEquivalent as reason:
        raise _Explained(f"{subject} {reason}") from None
    except Exception as error:
        raise _Explained(f"{subject} does more than ffnkit's ({error})") from None


@contextmanager
def explained(path: str) -> Iterator[None]:
    """For reasons that are whole sentences about the module at this path."""
    try:
        yield
    except NotEquivalent as reason:
        raise _Explained(f"of {path}, {reason}" if path else str(reason)) from None


def _read_stored(name: str, module: nn.Module) -> tuple[Any, None]:
    return stored(module, name), None


class Tracer:
    def __init__(self, module: nn.Module, signature: Signature) -> None:
        self.facts, self.signature = Facts(), signature
        self.modules, self.paths = [module], [""]

    def inputs(self) -> list[Any]:
        first = self.signature[0]
        if isinstance(first, str) or first[1] == 0:
            raise NotEquivalent(f"its input is a {first if isinstance(first, str) else 'scalar'}, not a plain tensor")
        dtype, dimensions, is_cuda = first
        call = Call(dtype, tuple(map(Count, range(dimensions - 1))), "cuda" if is_cuda else "cpu")
        inputs = []
        for place, kind in enumerate(self.signature):
            if kind != NONE and (isinstance(kind, str) or kind[1] != dimensions):
                raise NotEquivalent("it was called with other arguments")
            inputs.append(None if isinstance(kind, str) else input_symbol(place, kind[0], call))
        return inputs

    # Facts.

    def name_in(self, index: int, name: str) -> str:
        return f"{self.paths[index]}.{name}".removeprefix(".")

    def shared(self, owner: object, name: str) -> Any:
        value = getattr(owner, name, None)
        if not any(known[0] is owner and known[1] == name for known in self.facts.shared):
            self.facts.shared.append((owner, name, value))
        return value

    def setting(self, index: int, *path: str) -> Any:
        value: Any = functools.reduce(getattr, path, self.modules[index])
        if path == ("training",) and self.modules[0].training:
            value = False  # a plan runs only in evaluation, though it may be made before
        if (index, path) not in (known[:2] for known in self.facts.settings):
            self.facts.settings.append((index, path, fingerprint(value)))
        return value

    def held(self, index: int, name: str, read: Callable[[Any], tuple[Any, Any]] | None = None) -> tuple[Holding, Any]:
        """A tensor or a quantised weight, which may come with a bias."""
        read = read or functools.partial(_read_stored, name)
        tensor, bias = read(self.modules[index])
        bias_name = None if bias is None else self.name_in(index, "bias")
        holding = Holding(index, read, self.name_in(index, name), getattr(tensor, "dtype", None), bias_name)
        if (holding.name, bias_name) not in ((known.name, known.bias_name) for known in self.facts.holdings):
            self.facts.holdings.append(holding)
        return holding, tensor

    def optional(self, index: int, name: str) -> str | None:
        """The name of a tensor that may be None."""
        is_absent = stored(self.modules[index], name) is None
        return self.setting(index, name) if is_absent else self.held(index, name)[0].name

    def child(self, parent: int, name: str) -> int:
        path = self.name_in(parent, name)
        if path not in self.paths:
            if len(self.modules) == MOST_MODULES:
                raise NotEquivalent("calls more modules than one layer has")
            self.modules.append(self.modules[parent].get_submodule(name))
            self.paths.append(path)
            self.facts.children.append((parent, name, type(self.modules[-1])))
        return self.paths.index(path)

    def forward_of(self, index: int) -> Any:
        """The one that the module would run without ffnkit."""
        if index:  # the traced module's own type has had its turn by the time that a plan runs
            self.shared(type(self.modules[index]), "forward")
        return self.shared(forward_owner(self.modules[index]), "forward")

    # Stand-ins.

    def run(self, function: Any, *arguments: object, **keywords: object) -> Any:
        if origin(function) in FUNCTIONS:  # a method's stand-in takes no self
            return FUNCTIONS[origin(function)](*(each for each in arguments if type(each) is not Proxy), **keywords)
        return sandbox.run(self._look, function, *arguments, **keywords)

    def _look(self, owner: object, name: str, label: str) -> object:
        value = getattr(owner, name)
        is_submodule = (
            isinstance(value, types.ModuleType) and value.__name__ == f"{getattr(owner, '__name__', '')}.{name}"
        )
        return self._stand_in(value if is_submodule else self.shared(owner, name), label)

    def _stand_in(self, value: Any, label: str) -> object:
        if is_constant(value):
            return list(value) if isinstance(value, list) else value
        if value is Tensor:
            return TENSOR_TYPES
        if isinstance(value, types.ModuleType):
            return Proxy(label, lambda name: self._look(value, name, f"{label}.{name}"))
        if type(value) is functools.partial and not value.args and origin(value.func) in FUNCTIONS:
            return functools.partial(FUNCTIONS[origin(value.func)], **value.keywords)
        if origin(value) in FUNCTIONS:
            return FUNCTIONS[origin(value)]
        if isinstance(value, types.FunctionType) and not origin(value).startswith("torch."):
            return functools.partial(self.run, value)
        raise NotEquivalent(f"uses {label}")

    def proxy(self, index: int) -> Any:
        return Proxy(self.paths[index] or "self", functools.partial(self._member, index))

    def _member(self, index: int, name: str) -> object:
        module = self.modules[index]
        if name == "__call__" and index:
            return functools.partial(self._call_child, index)
        if name == "__iter__" and type(module).__iter__ is nn.Sequential.__iter__:  # type: ignore[attr-defined]
            return lambda: iter([self._member(index, child) for child in self.setting(index, "_modules")])
        if module._modules.get(name) is not None:
            return self.proxy(self.child(index, name))
        if isinstance(getattr(module, name), Tensor):
            holding, tensor = self.held(index, name)
            if not isinstance(tensor, Tensor):
                raise NotEquivalent(f"reads {holding.name}, which is computed, not stored")
            return Parameter(holding.name, tensor)
        return self._attribute(index, (name,))

    def _attribute(self, index: int, path: tuple[str, ...]) -> object:
        value, label = self.setting(index, *path), self.name_in(index, ".".join(path))
        if isinstance(value, types.MethodType) and value.__self__ is self.modules[index]:
            if origin(value).startswith("torch.") or path[-1] == "__call__":
                raise NotEquivalent(f"uses {label}")
            return functools.partial(self.run, value.__func__, self.proxy(index))
        if callable(value) or is_constant(value) or isinstance(value, Tensor):
            return self._stand_in(value, label)
        return Proxy(label, lambda name: self._attribute(index, (*path, name)))

    # Calls.

    def check_projection(self, subject: str, cls: type) -> None:
        """That calling the class's forward does what the table of projections says."""
        row = PROJECTIONS[cls]
        if origin(self.shared(cls, "forward")) != row.forward:
            raise _Explained(f"{subject} has had its class's forward replaced")
        if row.calls and origin(self.shared(*row.calls[:2])) != row.calls[2]:
            raise _Explained(f"{subject} calls a {row.calls[1]} that has been replaced")

    def _project(self, index: int, input: Symbol) -> Symbol:
        cls = original_class(self.modules[index])
        self.forward_of(index)
        self.check_projection(self.paths[index] or "it", cls)
        holding, weight = self.held(index, "weight", PROJECTIONS[cls].weight_and_bias)
        if holding.dtype not in (None, input.dtype):
            raise _Explained(f"{holding.name} is {holding.dtype}, unlike the input, which is {input.dtype}")
        matrix = Matrix(holding.name, input.dtype, holding.dtype, bias=holding.bias_name)
        return project(input, matrix, tuple(weight.shape) if getattr(weight, "ndim", 0) == 2 else (None, None))

    def call(self, index: int, *inputs: Any, **keywords: Any) -> Any:
        """What the module's forward returns."""
        module = self.modules[index]
        if type(module).__call__ is not nn.Module.__call__:
            raise _Explained(f"{self.paths[index] or 'it'} has a __call__ of its own")
        if original_class(module) in PROJECTIONS:
            return self._project(index, *inputs, **keywords)
        for is_one, stand_in in KNOWN_MODULES:
            if is_one(module):
                return stand_in(self, index, *inputs, **keywords)
        return self.run(self.forward_of(index), self.proxy(index), *inputs, **keywords)

    def _call_child(self, index: int, *inputs: Any, **keywords: Any) -> Any:
        child = self.modules[index]
        subject = f"{self.paths[index]} is a {class_name(child)}"
        if hasattr(child, "in_features"):
            subject += ", not a plain nn.Linear: its forward"
        elif child._modules or child._parameters or child._buffers:
            subject += " whose forward"
        else:
            subject += ", which is no activation of ffnkit's: it"
        with blaming(subject):
            return self.call(index, *inputs, **keywords)
