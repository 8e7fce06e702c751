"""The plan for a forward that no operation expresses, but that calls F.linear itself, as most routers do.

The forward runs as it is, and only finds ffnkit's linear under that name.
"""

import builtins
import dis
import types
from typing import Any

import torch
from torch import Tensor, nn

from ffnkit._models.expressions import Tensors
from ffnkit._models.packed import Options, may_autocast
from ffnkit._models.plans import Plan
from ffnkit._models.projections import stored
from ffnkit._models.sandbox import Globals, origin, rebuilt
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._models.tracer import Tracer
from ffnkit._operations import linear


class _Overlay:
    """A namespace with some of its members replaced."""

    def __init__(self, namespace: types.ModuleType, **members: object) -> None:
        self.__dict__.update(members, _namespace=namespace)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._namespace, name)


def _overlays(batch_invariant: bool) -> dict[int, _Overlay]:
    """By the id of the namespace."""

    def our_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if input.dtype is weight.dtype and not may_autocast():
            try:
                return linear(input, weight, bias, batch_invariant=batch_invariant)
            except (TypeError, ValueError, RuntimeError):  # it wrote nothing, and torch may do better
                pass
        return nn.functional.linear(input, weight, bias)

    functional = _Overlay(nn.functional, linear=our_linear)
    return {id(nn.functional): functional, id(nn): _Overlay(nn, functional=functional)}


def _with_overlays(forward: types.FunctionType, overlays: dict[int, _Overlay]) -> types.FunctionType:
    def look_up(name: str) -> object:
        value = forward.__globals__[name]  # a KeyError leads on to the builtins
        return overlays.get(id(value), value)

    scope = Globals(look_up)
    scope["__builtins__"] = builtins
    return rebuilt(forward, scope, forward.__closure__)


def _calls_linear(forward: Any) -> bool:
    if not isinstance(forward, types.FunctionType) or "linear" not in forward.__code__.co_names:
        return False
    sets_globals = dis.opmap["STORE_GLOBAL"] in forward.__code__.co_code[::2]
    names = (forward.__globals__.get(name) for name in forward.__code__.co_names)
    return not sets_globals and any(value is nn or value is nn.functional for value in names)


def _hold_weight(tracer: Tracer) -> None:
    """A router has a weight of its own, or that of its only child. A decoder layer has neither."""
    module = tracer.modules[0]
    if isinstance(stored(module, "weight"), Tensor):
        tracer.held(0, "weight")
    elif [type(child) for child in module.children()] == [nn.Linear]:
        name = next(iter(module._modules))
        tracer.held(0, f"{name}.weight", lambda parent: (getattr(getattr(parent, name, None), "weight", None), None))
    else:
        raise NotEquivalent("it holds no weight")


class InlineLinear(Plan):
    description = "ffnkit.linear, within its own forward"
    is_projection = True

    def __init__(self, tracer: Tracer) -> None:
        forward = tracer.forward_of(0)
        if not _calls_linear(forward) or origin(forward).startswith("torch."):
            raise NotEquivalent("it does not call F.linear")
        if origin(tracer.shared(nn.functional, "linear")) != "torch._C._nn.linear":
            raise NotEquivalent("it calls a linear that has been replaced")
        _hold_weight(tracer)
        self.forwards = {invariant: _with_overlays(forward, _overlays(invariant)) for invariant in (False, True)}
        tracer.facts.checks.append((0, _graph_problem))

    def run(self, module: nn.Module, tensors: Tensors, options: Options, *inputs: Any) -> Any:
        return self.forwards[bool(options.batch_invariant)](module, *inputs)


def _graph_problem(module: nn.Module, x: Tensor) -> str | None:
    return "a graph is being traced" if torch.compiler.is_compiling() else None
