"""Allocates a quantised weight's arrays, and has the library fill them."""

from typing import Any

from ffnkit import _arrays, _native
from ffnkit._checkpoint import checked_block
from ffnkit._packed import FORMATS, Layout, Packed, Parts, ceil_div

# The dtypes of the data and of the scales; "same" is that of the weight.
_DTYPES = {
    "int4": ("int32", "same"),
    "int8": ("int8", "same"),
    "fp8": ("float8_e4m3fn", "float32"),
    "mxfp4": ("uint8", "uint8"),
    "q8_0": ("uint8", None),
    "q4_0": ("uint8", None),
}


def _usual_block(name: str, columns: int) -> tuple[int, int]:
    if name != "int4":
        return 1, max(columns, 1)
    return 1, 128 if columns % 128 == 0 else 64 if columns % 64 == 0 else 32


def layout_for(shape: tuple[int, ...], name: str, block: Any) -> Layout:
    if not isinstance(name, str) or name not in _DTYPES:
        raise ValueError(f"format: expected one of {', '.join(_DTYPES)}, got {name!r}")
    if len(shape) not in (2, 3):
        raise ValueError(f"weight: expected 2 dimensions, or 3 with experts, got {len(shape)}")
    *experts, rows, columns = shape
    if experts == [0]:
        raise ValueError("weight: expected at least 1 expert, got 0")
    format = FORMATS[name]
    block_rows, block_columns = checked_block(name, block) or _usual_block(name, columns)
    if _DTYPES[name][0] == "uint8" and columns % block_columns:
        raise ValueError(f"weight: expected a multiple of {block_columns} columns in the format {name}, got {columns}")
    if block_columns < columns and block_columns % format.pack_columns:
        raise ValueError(f"block: expected a multiple of {format.pack_columns} columns, got {block_columns}")
    return Layout(format.code, experts[0] if experts else 0, rows, columns, block_rows, block_columns)


def allocate(weight: Any, layout: Layout) -> list[Any]:
    """The data, and the scales if they are an array of their own."""
    format, leading = layout.format, tuple(weight.shape[:-2])
    data_dtype, scales_dtype = _DTYPES[format.name]
    if format.name == "fp8" and not _arrays.is_torch(weight):
        data_dtype = "uint8"  # which needs no ml_dtypes
    length = ceil_div(layout.columns, format.pack_columns) * (format.pack_bytes if data_dtype == "uint8" else 1)
    data = _arrays.empty(weight, (*leading, layout.rows, length), data_dtype)
    if scales_dtype is None:
        return [data]
    shape = (*leading, ceil_div(layout.rows, layout.block_rows), ceil_div(layout.columns, layout.block_columns))
    return [data, _arrays.empty(weight, shape, None if scales_dtype == "same" else scales_dtype)]


def encode(weight: Any, layout: Layout) -> list[Any]:
    """For a weight in the CPU's memory."""
    arrays = allocate(weight, layout)
    if _native.quantize(weight, Packed(Parts(*arrays), layout)) is NotImplemented:
        raise TypeError("weight: expected a tensor whose values are in its memory")
    return arrays
