"""Stand-ins for tensors, which record what is done to them as nested tuples, such as ("times", a, b).

A symbol has no value and no size that can be looked at, so code that depends on either raises.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

INPUT = ("input",)
# Of the input. Only a block's forward may use them, and its input has three dimensions.
SIZES = tuple(("size", dimension) for dimension in range(3))


class NotEquivalent(Exception):
    """Says why, in words for the report."""


class StandIn:
    """Whatever is asked of it could have another answer on another call."""

    __hash__ = None  # type: ignore[assignment]

    def __bool__(self) -> NoReturn:
        raise NotEquivalent("branches on something that is not a setting")

    def __eq__(self, other: object) -> bool:
        return bool(self)


class Dtype(StandIn):
    """Its label is "input", "float32", or the name of a weight that has another dtype than the input."""

    def __init__(self, label: str) -> None:
        self.label = label

    def __eq__(self, other: object) -> bool:
        if isinstance(other, torch.dtype) and not other.is_floating_point:
            return False
        if isinstance(other, Dtype) and (self.label == other.label or "float32" not in (self.label, other.label)):
            return self.label == other.label
        raise NotEquivalent("branches on a dtype")


class _Shape(StandIn):
    def __getitem__(self, index: int) -> "Symbol":
        return Symbol(SIZES[index])

    def __iter__(self) -> Iterator["Symbol"]:
        return map(Symbol, SIZES)


@dataclass
class _Memory:
    """What a symbol shares with its views."""

    is_borrowed: bool
    changes: int = 0


class Symbol(StandIn):
    def __init__(self, expression: Any, dtype: str = "input", memory: _Memory | None = None) -> None:
        self._expression, self._dtype = expression, dtype
        self._memory = memory or _Memory(is_borrowed=expression[0] in ("input", "parameter"))
        self._changes_seen = self._memory.changes

    def __getattr__(self, name: str) -> NoReturn:
        raise NotEquivalent(f"uses Tensor.{name}")

    def _read(self) -> Any:
        if self._changes_seen != self._memory.changes:
            raise NotEquivalent("reads a tensor after changing a view of it in place")
        return self._expression

    def _derive(self, operation: str, *operands: object) -> "Symbol":
        widens = any(isinstance(operand, Symbol) and operand._dtype == "float32" for operand in operands)
        return Symbol((operation, self._read(), *map(expression_of, operands)), "float32" if widens else self._dtype)

    def _view(self, operation: str, *operands: object, dtype: str | None = None) -> "Symbol":
        return Symbol((operation, self._read(), *map(expression_of, operands)), dtype or self._dtype, self._memory)

    def _become(self, value: "Symbol") -> "Symbol":
        if self._memory.is_borrowed:
            raise NotEquivalent("changes its input or a weight in place")
        self._memory.changes += 1
        self._expression, self._changes_seen = value.to(self.dtype)._expression, self._memory.changes
        return self

    @property
    def dtype(self) -> Dtype:
        return Dtype(self._dtype)

    @property
    def shape(self) -> _Shape:
        if self._read() != INPUT:
            raise NotEquivalent("uses Tensor.shape")
        return _Shape()

    def to(self, dtype: object) -> "Symbol":
        if not isinstance(dtype, Dtype) and dtype is not torch.float32:
            raise NotEquivalent("converts to a fixed dtype or device")
        label = dtype.label if isinstance(dtype, Dtype) else "float32"
        return self if label == self._dtype else self._view("to", label, dtype=label)

    def float(self) -> "Symbol":
        return self.to(torch.float32)

    def type_as(self, other: "Symbol") -> "Symbol":
        return self.to(other.dtype)

    def reshape(self, *shape: object) -> "Symbol":
        return self._view("reshape", *shape)

    view = reshape

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Symbol", "Symbol"]:
        if (chunks, dim) != (2, -1):
            raise NotEquivalent("splits a tensor other than into halves")
        return self._view("half", 0), self._view("half", 1)

    def __getitem__(self, index: object) -> "Symbol":
        for start in (None, 0, 1):
            if index == (..., slice(start, None, 2)):
                return self._view("alternate", start or 0)
        raise NotEquivalent("slices a tensor other than into even and odd columns")

    def __iter__(self) -> Iterator["Symbol"]:
        """The three results of a router."""
        return (self._view("result", index) for index in range(3))

    def __mul__(self, other: object) -> "Symbol":
        return self._derive("times", other)

    def __add__(self, other: object) -> "Symbol":
        return self._derive("plus", other)

    def __truediv__(self, other: object) -> "Symbol":
        return self._derive("divide", other)

    __rmul__ = mul = __mul__
    __radd__ = __add__

    def __imul__(self, other: object) -> "Symbol":
        return self._become(self * other)

    def __iadd__(self, other: object) -> "Symbol":
        return self._become(self + other)

    def __itruediv__(self, other: object) -> "Symbol":
        return self._become(self / other)

    def clamp(self, min: object = None, max: object = None) -> "Symbol":
        return self._derive("clamp", min, max)

    def sigmoid(self) -> "Symbol":
        return self._derive("sigmoid")

    def softmax(self, dim: int, *, dtype: object = None) -> "Symbol":
        return (self if dtype is None else self.to(dtype))._derive("softmax", dim)

    def topk(self, k: int, dim: int = -1) -> tuple["Symbol", "Symbol"]:
        return self._derive("best", k, dim), self._derive("ids", k, dim)

    def sum(self, dim: int, keepdim: bool = False) -> "Symbol":
        return self._derive("sum", dim, keepdim)


def expression_of(value: object) -> Any:
    if isinstance(value, tuple):
        return ("tuple", *map(expression_of, value))
    return value._read() if isinstance(value, Symbol) else value


def applying(operation: str, *operands: object) -> Callable[..., Symbol]:
    """A function of one tensor, such as an activation."""

    def apply(input: Symbol, inplace: bool = False) -> Symbol:
        result = input._derive(operation, *operands)
        return input._become(result) if inplace else result

    return apply


def _gelu(input: Symbol, approximate: str = "none") -> Symbol:
    return input._derive("activate", {"none": "gelu", "tanh": "gelu_tanh"}[approximate])


def _linear(input: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
    return input._derive("linear", weight, bias)


def _dropout(input: Symbol, p: float = 0.5, training: bool = True, inplace: bool = False) -> Symbol:
    if training and p:
        raise NotEquivalent("applies dropout")
    return input


# What stands in for a function, by where that is defined.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch._C._nn.gelu": _gelu,
    "torch._C._nn.linear": _linear,
    "torch.chunk": Symbol.chunk,
    "torch.clamp": Symbol.clamp,
    "torch.mul": Symbol.mul,
    "torch.nn.functional.dropout": _dropout,
    "torch.nn.functional.relu": applying("activate", "relu"),
    "torch.nn.functional.sigmoid": Symbol.sigmoid,
    "torch.nn.functional.silu": applying("activate", "silu"),
    "torch.nn.functional.softmax": Symbol.softmax,
    "torch.relu": applying("activate", "relu"),
    "torch.sigmoid": Symbol.sigmoid,
    "torch.softmax": Symbol.softmax,
    "torch.topk": Symbol.topk,
}
