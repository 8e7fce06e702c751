"""A quantised weight as the extension and the operators take it: six arrays, eight integers, and views of both."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from ffnkit import _native
from ffnkit._arrays import dtype_name, is_torch, viewed_as


class Format(NamedTuple):
    """A row of the library's table. A pack is the smallest piece of the data."""

    name: str
    code: int
    pack_rows: int
    pack_columns: int
    pack_bytes: int


FORMATS = {name: Format(name, *row) for name, row in _native.dtypes.items() if row[0] >= _native.dtypes["int4"][0]}
_BY_CODE = {format.code: format for format in FORMATS.values()}


class Parts(NamedTuple):
    """With experts, each has one more leading dimension. All but the first may be None."""

    # These three are [along N, along K], even where a checkpoint has them transposed.
    data: Any
    scales: Any = None
    zeros: Any = None
    order: Any = None  # [K]
    tensor_scale: Any = None  # [1]
    permutation: Any = None  # [K]


class Layout(NamedTuple):
    """As in ffn_weight. Exported programs hold these integers, so their order is fixed."""

    code: int
    experts: int  # 0 if there is no dimension for them
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    first_row: int = 0
    row_step: int = 1

    @property
    def format(self) -> Format:
        return _BY_CODE[int(self.code)]


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def rows_under_a_zero(layout: Layout, zeros: Any) -> int:
    """How many rows of the weight one row of `zeros` serves."""
    if dtype_name(zeros) != "int32":
        return layout.block_rows
    return 4 if layout.format.name.startswith("int8") else 8


def _bounds(index: slice, length: int) -> tuple[int, int, int]:
    """The first index that a slice takes, how many it takes, and its step."""
    taken = range(int(length))[index]  # older versions of torch.compile cannot trace slice.indices
    start, stop, step = taken.start, taken.stop, taken.step
    if step < 0:
        raise ValueError(f"index: expected a positive step, got {step}")
    count = max(ceil_div(stop - start, step), 0)
    return (start if count else 0), count, (step if count > 1 else 1)


class Packed:
    def __init__(self, parts: Parts, layout: Layout) -> None:
        self.parts, self.layout = parts, layout

    @classmethod
    def of(cls, parts: Parts, layout: Layout) -> Self:
        """Whatever a subclass's constructor takes."""
        weight = object.__new__(cls)
        weight.parts, weight.layout = parts, layout
        return weight

    def __getstate__(self) -> tuple[list[tuple[Any, str | None]], Layout]:
        """torch cannot unpickle its 8-bit floats, so they travel as bytes."""
        names = [dtype_name(part) if is_torch(part) and "float8" in dtype_name(part) else None for part in self.parts]
        pairs = zip(self.parts, names, strict=True)
        return [(viewed_as(part, "uint8") if name else part, name) for part, name in pairs], self.layout

    def __setstate__(self, state: tuple[list[tuple[Any, str | None]], Layout]) -> None:
        pairs, self.layout = state
        self.parts = Parts(*(viewed_as(part, name) if name else part for part, name in pairs))

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical one: ``(N, K)``, or ``(E, N, K)``."""
        layout = self.layout
        return (layout.experts, layout.rows, layout.columns) if layout.experts else (layout.rows, layout.columns)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Self]:
        return iter([self[expert] for expert in range(len(self))])

    def __getitem__(self, index: Any) -> Self:
        """A view of some rows or experts."""
        *experts, rows, columns = self._index_for_each_dimension(index)
        if not isinstance(rows, slice):
            raise TypeError(f"index: expected a slice of rows, got {type(rows).__name__}")
        if not isinstance(columns, slice) or _bounds(columns, self.layout.columns)[1] != self.layout.columns:
            raise ValueError("index: expected all columns, since a quantised weight has views of rows and experts only")
        weight = self._experts(experts[0]) if experts else self
        return weight if rows == slice(None) else weight._rows(*_bounds(rows, self.layout.rows))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        """Views of runs of rows or experts, as `torch.chunk` makes them."""
        if not -self.ndim <= dim < self.ndim or dim % self.ndim == self.ndim - 1:
            raise ValueError(f"dim: expected the dimension of the rows or the experts, got {dim}")
        if chunks < 1:
            raise ValueError(f"chunks: expected a positive integer, got {chunks}")
        before, length = (slice(None),) * (dim % self.ndim), self.shape[dim]
        size = ceil_div(length, chunks)
        starts = range(0, length, size) if length else [0] * chunks
        return tuple(self[(*before, slice(start, start + size))] for start in starts)

    def _index_for_each_dimension(self, index: Any) -> list[Any]:
        given = list(index) if isinstance(index, tuple) else [index]
        gaps = [place for place, each in enumerate(given) if each is Ellipsis]
        place = gaps[0] if gaps else len(given)
        before, after = given[:place], given[place + 1 :]
        missing = self.ndim - len(before) - len(after)
        if missing < 0:
            raise IndexError(f"index: expected at most {self.ndim} dimensions, got {self.ndim - missing}")
        return before + [slice(None)] * missing + after

    def _experts(self, index: Any) -> Self:
        experts = self.layout.experts
        if isinstance(index, slice):
            first, count, step = _bounds(index, experts)
            if not count:
                raise ValueError("index: expected at least 1 expert, got 0")
            index = slice(first, first + count * step, step)
        elif isinstance(index, bool) or not hasattr(index, "__index__") or getattr(index, "ndim", 0) > 0:
            raise TypeError(f"index: expected an integer or a slice of experts, got {type(index).__name__}")
        else:
            index, count = operator.index(index), 0
            if not -experts <= index < experts:
                raise IndexError(f"index: expected one of {experts} experts, got {index}")
        parts = Parts(*(None if part is None else part[index] for part in self.parts))
        return self.of(parts, self.layout._replace(experts=count))

    def _rows(self, first: int, count: int, step: int) -> Self:
        """Cuts the arrays as closely as their packs and blocks allow, and leaves the rest to the layout."""
        layout, parts = self.layout, self.parts
        first, step = layout.first_row + first * layout.row_step, step * layout.row_step
        end = first + (count - 1) * step + 1 if count else first

        # How many rows share a row of each array. One that all rows share stays whole.
        sharing = {"data": layout.format.pack_rows}
        if parts.scales is not None and (parts.scales.shape[-2] > 1 or layout.block_rows == 1):
            sharing["scales"] = layout.block_rows
        if parts.zeros is not None and (dtype_name(parts.zeros) == "int32" or "scales" in sharing):
            sharing["zeros"] = rows_under_a_zero(layout, parts.zeros)
        unit = max(sharing.values())  # the others are 1 or the same
        start, array_step = first - first % unit, step if unit == 1 else 1
        cut = {
            name: getattr(parts, name)[..., start // rows : ceil_div(end, rows) : array_step, :]
            for name, rows in sharing.items()
        }
        layout = layout._replace(rows=count, first_row=first - start, row_step=step // array_step)
        return self.of(parts._replace(**cut), layout)


_native.set_packed_type(Packed)
