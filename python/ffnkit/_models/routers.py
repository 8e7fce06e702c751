"""Shows that a module's forward is a softmax router, as in Mixtral, Qwen and OLMoE. See symbols.py."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ffnkit._models.symbols import NotEquivalent, Symbol, trace


@dataclass(frozen=True)
class RouterLayout:
    """The forward returns the logits, the chosen experts' weights and their ids."""

    columns: int
    top_k: int
    renormalize: bool
    casts: bool  # the weights, from float32 to the dtype of the logits
    settings: tuple[tuple[str, int], ...]  # the attributes that all this follows from


class _Symbol(Symbol):
    def __init__(self, *expression: Any) -> None:
        super().__init__(*expression)
        self.dtype = ("dtype", expression)
        self.may_be_aliased = expression[0] != "best"

    def reshape(self, *shape: int) -> "_Symbol":
        return _Symbol("reshape", self.expression, *shape)

    def linear(self, weight: Symbol) -> "_Symbol":
        return _Symbol("linear", self.expression, weight.expression)

    def to(self, dtype: object) -> "_Symbol":
        self.may_be_aliased = True
        return _Symbol("to", self.expression, dtype)

    def float(self) -> "_Symbol":
        return self.to(torch.float32)

    def softmax(self, dim: int, *, dtype: object = None) -> "_Symbol":
        return _Symbol("softmax", (self.to(dtype) if dtype else self).expression, dim)

    def topk(self, k: int, dim: int = -1) -> tuple["_Symbol", "_Symbol"]:
        return _Symbol("best", self.expression, k, dim), _Symbol("ids", self.expression, k, dim)

    def sum(self, dim: int, keepdim: bool = False) -> "_Symbol":
        return _Symbol("sum", self.expression, dim, keepdim)

    def __itruediv__(self, other: Symbol) -> "_Symbol":
        if self.may_be_aliased:
            raise NotEquivalent("changes a tensor in place")
        self.expression = ("divide", self.expression, other.expression)
        return self


_FUNCTIONAL = SimpleNamespace(linear=_Symbol.linear, softmax=_Symbol.softmax)
_MODULES = {
    "torch.nn.functional": _FUNCTIONAL,
    "torch": SimpleNamespace(
        nn=SimpleNamespace(functional=_FUNCTIONAL), topk=_Symbol.topk, float=torch.float32, float32=torch.float32
    ),
}


def recognize_router(module: nn.Module) -> RouterLayout:
    settings: dict[str, int] = {}

    def attribute(name: str) -> object:
        if name == "weight":
            return _Symbol("weight")
        if type(module.__dict__.get(name)) not in (int, bool):
            raise NotEquivalent(f"depends on self.{name}")
        return settings.setdefault(name, module.__dict__[name])

    match trace(type(module).forward, "forward", _Symbol("input"), attribute, _MODULES):
        case (
            "tuple",
            ("linear", ("reshape", ("input",), -1, int() as columns), ("weight",)) as logits,
            weights,
            ("ids", scores, int() as top_k, -1),
        ) if scores == ("softmax", ("to", logits, torch.float32), -1):
            best = ("best", scores, top_k, -1)
            for renormalize, value in ((False, best), (True, ("divide", best, ("sum", best, -1, True)))):
                if weights in (value, ("to", value, ("dtype", logits))):
                    return RouterLayout(columns, top_k, renormalize, weights != value, tuple(settings.items()))
    raise NotEquivalent("its forward is not the top-k of a softmax")
