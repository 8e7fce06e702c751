"""Stand-ins for tensors, which record what is done to them as expressions.

A symbol has a dtype and a number of dimensions, but no value and no size that can be looked at. Code that depends on
either raises.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch

from ffnkit._models.expressions import Matrix, is_number
from ffnkit._models.shapes import Count, Shape, Width, agree, known
from ffnkit._models.stand_ins import NotEquivalent, StandIn


class Call(NamedTuple):
    """What all symbols of one trace know of its first input."""

    dtype: torch.dtype
    counts: tuple[Count, ...]
    device_type: str


@dataclass(frozen=True, eq=False)
class Value:
    expression: Any
    dtype: torch.dtype
    shape: Shape
    call: Call
    is_narrow: bool  # the input's dtype holds it exactly

    @property
    def is_rows(self) -> bool:
        """As against having the input's leading dimensions."""
        return len(self.shape.counts) != len(self.call.counts)


@dataclass
class _Memory:
    """What a symbol shares with its views."""

    is_borrowed: bool = False
    changes: int = 0


class Best(NamedTuple):
    values: "Symbol"
    indices: Any


class _Tensor(StandIn):
    def __getattr__(self, name: str) -> NoReturn:
        raise NotEquivalent(f"uses Tensor.{name}")

    def to(self, dtype: torch.dtype) -> Any:
        raise NotImplementedError

    def type(self, dtype: torch.dtype) -> Any:
        return self.to(dtype)

    def type_as(self, other: Any) -> Any:
        return self.to(other.dtype)

    def float(self) -> Any:
        return self.to(torch.float32)


def _checked_dtype(dtype: object) -> torch.dtype:
    if not isinstance(dtype, torch.dtype):
        raise NotEquivalent("moves a tensor to a device")
    return dtype


def _promoted(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """torch.promote_types would become part of a graph that torch.export is tracing."""
    if first is not second and not {first, second} <= {torch.float16, torch.bfloat16, torch.float32}:
        raise NotEquivalent(f"combines {first} and {second}")
    return first if first is second else torch.float32


class Parameter(_Tensor):
    """A tensor that a module holds, or its transpose."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self._name, self._sizes, self._stored_dtype, self._is_transposed = (
            name,
            tuple(tensor.shape),
            tensor.dtype,
            False,
        )
        self.dtype = tensor.dtype

    def _copy(self, **changes: object) -> "Parameter":
        copy = object.__new__(Parameter)
        copy.__dict__.update(self.__dict__, **changes)
        return copy

    def to(self, dtype: torch.dtype) -> "Parameter":
        widens = _checked_dtype(dtype) is torch.float32 and self._stored_dtype in (torch.float16, torch.bfloat16)
        if dtype is not self._stored_dtype and not widens:
            raise NotEquivalent(f"converts {self._name} to {dtype}")
        return self._copy(dtype=dtype)

    def t(self) -> "Parameter":
        return self._copy(_sizes=self._sizes[::-1], _is_transposed=not self._is_transposed)

    T = mT = property(t)

    def __add__(self, other: Any) -> Any:
        if not is_number(other):
            return other + self
        return self._copy(_offset=self.__dict__.get("_offset", 0) + other)

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, Symbol):
            raise NotEquivalent(f"computes with {self._name}")
        return other * self

    __radd__, __rmul__ = __add__, __mul__


def vector_of(parameter: Parameter) -> Any:
    if len(parameter._sizes) != 1:
        raise NotEquivalent(f"takes {parameter._name} for a vector")
    expression = ("parameter", parameter._name)
    return ("plus", expression, parameter._offset) if "_offset" in parameter.__dict__ else expression


def matrix_of(weight: Parameter, x: "Symbol") -> tuple[Matrix, tuple[int, ...]]:
    """With its sizes, as [N, K]."""
    if not isinstance(weight, Parameter) or len(weight._sizes) != 2 or "_offset" in weight.__dict__:
        raise NotEquivalent("multiplies by something that is not a weight")
    if weight.dtype is not x.dtype:
        raise NotEquivalent(
            f"multiplies by {weight._name}, which is {weight.dtype}, unlike the input, which is {x.dtype}"
        )
    return Matrix(weight._name, x.dtype, weight._stored_dtype, weight._is_transposed), weight._sizes


class Symbol(_Tensor):
    def __init__(self, value: Value, memory: _Memory | None = None) -> None:
        self._value, self._memory = value, memory or _Memory()
        self._changes_seen = self._memory.changes

    def _read(self) -> Value:
        if self._changes_seen != self._memory.changes:
            raise NotEquivalent("reads a tensor after changing a view of it in place")
        return self._value

    def _derive(self, operation: str, *operands: object, shape: Shape | None = None, dtype: Any = None) -> "Symbol":
        own = self._read()
        expression, dtype = (operation, own.expression, *operands), dtype or own.dtype
        return Symbol(Value(expression, dtype, shape or own.shape, own.call, dtype is own.call.dtype))

    def _view(self, shape: Shape, *operation: object) -> "Symbol":
        own = self._read()
        expression = (operation[0], own.expression, *operation[1:]) if operation else own.expression
        return Symbol(replace(own, expression=expression, shape=shape), self._memory)

    def _along_last(
        self, dim: int, operation: str, *operands: object, widths: Any = None, dtype: Any = None
    ) -> "Symbol":
        """`widths` replace the last."""
        shape = self._read().shape
        shape.check_last(dim)
        if widths is not None:
            shape = Shape(shape.counts, (*shape.widths[:-1], *widths))
        return self._derive(operation, *operands, shape=shape, dtype=dtype)

    def _combine(self, operation: str, other: Any) -> "Symbol":
        if is_number(other):
            return self._derive(operation, other)
        dtype = _promoted(self.dtype, other.dtype)
        if isinstance(other, Parameter):
            return self._derive(operation, vector_of(other), dtype=dtype)
        shape = self._read().shape.broadcast(other._read().shape)
        return self._derive(operation, other._read().expression, shape=shape, dtype=dtype)

    def _become(self, result: "Symbol") -> "Symbol":
        if self._memory.is_borrowed:
            raise NotEquivalent("changes its input or a weight in place")
        self._value = result.to(self.dtype)._read()
        self._memory.changes += 1
        self._changes_seen = self._memory.changes
        return self

    # What it is.

    @property
    def dtype(self) -> torch.dtype:
        return self._value.dtype

    @property
    def device(self) -> "_Device":
        return _Device(self._value.call.device_type)

    @property
    def shape(self) -> tuple[Count | Width, ...]:
        return self._value.shape.sizes

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    # Casts and views.

    def to(self, dtype: torch.dtype) -> "Symbol":
        own = self._read()
        if _checked_dtype(dtype) is own.dtype:
            return self
        if dtype not in (torch.float32, own.call.dtype) or not own.dtype.is_floating_point:
            return self._derive("cast", dtype, dtype=dtype)
        return Symbol(replace(own, dtype=dtype, is_narrow=own.is_narrow or dtype is own.call.dtype))

    def bool(self) -> "Symbol":
        return self.to(torch.bool)

    def reshape(self, *sizes: Any) -> "Symbol":
        own = self._read()
        given = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes
        shape = own.shape.reshaped(given, own.call.counts)
        if len(shape.widths) == len(own.shape.widths) == 1:
            return self._view(shape)
        return self._view(shape, "view", *map(known, shape.widths))

    view = reshape

    def unsqueeze(self, dim: int) -> "Symbol":
        if dim != -1:
            raise NotEquivalent("adds a dimension before the last")
        shape = self._read().shape
        return self._view(Shape(shape.counts, (*shape.widths, Width(1))), "unsqueeze")

    def expand(self, *sizes: int) -> "Symbol":
        shape = self._read().shape
        kept, widths = sizes[: len(shape.counts)], sizes[len(shape.counts) :]
        if set(kept) != {-1} or len(widths) != len(shape.widths):
            raise NotEquivalent("expands a tensor across its tokens")
        return self._view(shape.with_widths(*widths), "expand", *widths)

    def _half(self, operation: str, which: int) -> "Symbol":
        shape = self._read().shape
        width = known(shape.widths[0]) if len(shape.widths) == 1 else None
        return self._view(shape.with_widths(width and width // 2), operation, which)

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Symbol", "Symbol"]:
        self._read().shape.check_last(dim)
        if chunks != 2:
            raise NotEquivalent("splits a tensor other than into halves")
        return self._half("half", 0), self._half("half", 1)

    def __getitem__(self, index: object) -> "Symbol":
        for start in (None, 0, 1):
            if index == (..., slice(start, None, 2)):
                return self._half("alternate", start or 0)
        raise NotEquivalent("slices a tensor other than into even and odd columns")

    # Arithmetic.

    def __mul__(self, other: object) -> "Symbol":
        if is_number(other) and other == 1:
            return Symbol(self._read())
        return self._combine("times", other)

    def __add__(self, other: object) -> "Symbol":
        result = self._combine("plus", other)
        match result._value.expression:
            case ("plus", ("project", x, Matrix(bias=None) as matrix), ("parameter", bias)):
                return Symbol(replace(result._value, expression=("project", x, matrix._replace(bias=bias))))
        return result

    def __truediv__(self, other: Any) -> "Symbol":
        return self * (1 / other) if is_number(other) else self._combine("divide", other)

    __rmul__ = mul = __mul__
    __radd__ = __add__

    def __imul__(self, other: object) -> "Symbol":
        return self._become(self * other)

    def __iadd__(self, other: object) -> "Symbol":
        return self._become(self + other)

    def __itruediv__(self, other: Any) -> "Symbol":
        return self._become(self / other)

    def __matmul__(self, weight: Parameter) -> "Symbol":
        return project(self, *matrix_of(weight.t(), self))

    matmul = __matmul__

    def __invert__(self) -> "Symbol":
        return self._derive("not")

    def clamp(self, min: object = None, max: object = None) -> "Symbol":
        if not all(limit is None or is_number(limit) for limit in (min, max)):
            raise NotEquivalent("clamps to a tensor")
        return self._derive("clamp", min, max)

    def pow(self, exponent: object) -> "Symbol":
        if exponent not in (2, -0.5):
            raise NotEquivalent(f"raises to the power {exponent}")
        return self.square() if exponent == 2 else self.rsqrt()

    __pow__ = pow

    def square(self) -> "Symbol":
        return self._derive("square")

    def rsqrt(self) -> "Symbol":
        return self._derive("rsqrt")

    def sigmoid(self) -> "Symbol":
        return self._derive("sigmoid")

    # Along the last dimension.

    def softmax(self, dim: int, *, dtype: Any = None) -> "Symbol":
        return self.to(dtype or self.dtype)._along_last(dim, "softmax")

    def sum(self, dim: int, keepdim: Any = False) -> "Symbol":
        return self._along_last(dim, "sum", widths=[Width(1)] * keepdim)

    def mean(self, dim: int, keepdim: Any = False) -> "Symbol":
        return self._along_last(dim, "mean", widths=[Width(1)] * keepdim)

    def max(self, dim: int) -> Best:
        return Best(self._along_last(dim, "max", widths=[]), StandIn())

    def topk(self, k: int, dim: int = -1, *, sorted: Any = True) -> Best:
        """Unsorted, any order is right."""
        ids = self._along_last(dim, "ids", k, widths=[Width(k)], dtype=torch.int64)
        return Best(self._along_last(dim, "best", k, widths=[Width(k)]), ids)

    def gather(self, dim: int, index: "Symbol") -> "Symbol":
        return self._along_last(dim, "gather", index._read().expression, widths=index._read().shape.widths[-1:])

    def scatter_(self, dim: int, index: "Symbol", value: int) -> "Symbol":
        return self._become(self._along_last(dim, "scatter", index._read().expression, operand_of(value)))

    def masked_fill(self, mask: "Symbol", value: object) -> "Symbol":
        self._read().shape.broadcast(mask._read().shape)
        return self._derive("fill", mask._read().expression, operand_of(value))


class _Device(StandIn):
    def __init__(self, type: str) -> None:
        self.type = type


def input_symbol(place: int, dtype: torch.dtype, call: Call) -> Symbol:
    shape = Shape(call.counts, (Width(),))
    return Symbol(Value(("input", place), dtype, shape, call, dtype is call.dtype), _Memory(is_borrowed=True))


def value_of(result: object) -> Any:
    """Of a symbol, or of each in a tuple."""
    if type(result) is tuple:
        return tuple(map(value_of, result))
    return result._read() if isinstance(result, Symbol) else result


def operand_of(value: object) -> Any:
    if isinstance(value, Parameter):
        return vector_of(value)
    return value._read().expression if isinstance(value, Symbol) else value


def as_argument(x: Symbol) -> Any:
    """Of a product. ffnkit's products read the input's dtype, so one that needs more matches nothing."""
    value = x._read()
    return value.expression if value.is_narrow and len(value.shape.widths) == 1 else ("wide", value.expression)


def derived(like: Symbol, expression: Any, *widths: int | None) -> Symbol:
    """A new tensor with the same tokens and dtype."""
    own = like._read()
    return Symbol(
        replace(own, expression=expression, shape=own.shape.with_widths(*widths), is_narrow=own.dtype is own.call.dtype)
    )


def project(x: Symbol, matrix: Matrix, sizes: tuple[Any, ...]) -> Symbol:
    """The sizes are the weight's, as [N, K]. Either may be None."""
    if not agree(x._read().shape.widths[-1], Width(sizes[1])):
        raise NotEquivalent(f"multiplies by {matrix.weight}, though they differ in shape")
    return derived(x, ("project", as_argument(x), matrix._replace(rows=sizes[0])), sizes[0])
