"""Checks the arrays of a quantised weight as a checkpoint holds them, and works out the layout from their shapes."""

import operator
from typing import Any

from ffnkit import _arrays
from ffnkit._frameworks import describe_type
from ffnkit._packed import FORMATS, Format, Layout, Parts, ceil_div, rows_under_a_zero

NAMES = tuple(name for name in FORMATS if name != "int8_packed")  # which is "int8" with int32 data
TRANSPOSED = ("gptq", "gptq_v2", "awq")

_FLOATS = ("float32", "float16", "bfloat16")
_E4M3 = ("float8_e4m3fn", "uint8")
_E8M0 = ("float8_e8m0fnu", "uint8")
_E2M1 = ("uint8", "float4_e2m1fn_x2")
_WORDS = ("int32",)

# The dtypes that each part may have. A part that is not listed must be absent.
_WORD_PARTS = {"data": _WORDS, "scales": _FLOATS, "zeros": _WORDS, "order": _WORDS}
_PARTS: dict[str, dict[str, tuple[str, ...]]] = {
    "int4": _WORD_PARTS,
    "int8": {"data": ("int8", "int32"), "scales": _FLOATS, "zeros": ("int8", "int32"), "order": _WORDS},
    "gptq": _WORD_PARTS,
    "gptq_v2": _WORD_PARTS,
    "awq": _WORD_PARTS,
    "fp8": {"data": _E4M3, "scales": _FLOATS + _E8M0},
    "mxfp4": {"data": _E2M1, "scales": _E8M0},
    "nvfp4": {"data": _E2M1, "scales": _E4M3, "tensor_scale": ("float32",)},
    "nf4": {"data": ("uint8",), "scales": _FLOATS},
}
_GGUF_PARTS = {"data": ("uint8",)}


def has_scales(name: str) -> bool:
    """In an array of their own."""
    return name in _PARTS


def fixed_block(name: str) -> tuple[int, int] | None:
    if not has_scales(name):
        return 1, FORMATS[name].pack_columns
    return {"mxfp4": (1, 32), "nvfp4": (1, 16)}.get(name)


def checked_block(name: str, block: Any) -> tuple[int, int] | None:
    """What the caller or the format says that one scale covers."""
    fixed = fixed_block(name)
    if block is None:
        return fixed
    if not isinstance(block, (tuple, list)) or len(block) != 2 or not all(hasattr(n, "__index__") for n in block):
        raise TypeError(f"block: expected two integers, (rows, columns), got {block!r}")
    rows, columns = operator.index(block[0]), operator.index(block[1])
    if not (0 < rows < 2**31 and 0 < columns < 2**31):
        raise ValueError(f"block: expected sizes from 1 to 2^31 - 1, got {block!r}")
    if fixed and (rows, columns) != fixed:
        raise ValueError(f"block: expected {fixed} in the format {name}, got {block!r}")
    return rows, columns


def check_array(name: str, array: Any, dtypes: tuple[str, ...], context: str = "") -> None:
    if not _arrays.is_torch(array):
        describe_type(type(array), name)  # which refuses all but plain NumPy arrays
    if _arrays.dtype_name(array) not in dtypes:
        raise TypeError(f"{name}: expected dtype {' or '.join(dtypes)}{context}, got {_arrays.dtype_name(array)}")


def _check_kinds(name: str, given: Parts) -> None:
    allowed = {**_PARTS.get(name, _GGUF_PARTS), "permutation": _WORDS}
    required = ("data", "scales", "zeros")[: 1 + has_scales(name) + (name in TRANSPOSED)]
    for part, array in zip(Parts._fields, given, strict=True):
        if array is None:
            if part in required:
                raise TypeError(f"{part}: expected an array in the format {name}, got None")
            continue
        if part not in allowed:
            raise ValueError(f"{part}: expected None in the format {name}, got a {type(array).__name__}")
        check_array(part, array, allowed[part], f" in the format {name}")
        if _arrays.is_torch(array) != _arrays.is_torch(given.data):
            raise TypeError(f"{part}: expected a {type(given.data).__name__}, like data, got a {type(array).__name__}")
        device, expected = _arrays.device_of(array), _arrays.device_of(given.data)
        if device != expected:
            raise ValueError(f"{part}: expected device {expected}, like data, got {device}")


def _rows_of_packs(name: str, data: Any, scales: Any) -> Any:
    if _arrays.dtype_name(data) == "float4_e2m1fn_x2":
        data = _arrays.viewed_as(data, "uint8")
    if name == "mxfp4" and data.ndim == scales.ndim + 1 and data.ndim > 2:
        *leading, blocks, width = data.shape
        if width != 16:
            raise ValueError(f"data: expected blocks of 16 bytes, or as many dimensions as scales, got {width} bytes")
        block_stride, byte_stride = _arrays.strides(data)[-2:]
        if blocks > 1 and block_stride != width * byte_stride:
            raise ValueError("data: expected the blocks of a row to have no gaps between them")
        data = data.reshape(*leading, blocks * width)
    if data.ndim not in (2, 3):
        raise ValueError(f"data: expected 2 dimensions, or 3 with experts, got shape {tuple(data.shape)}")
    if data.ndim == 3 and data.shape[0] == 0:
        raise ValueError("data: expected at least 1 expert, got 0")
    return data.swapaxes(-1, -2) if name in TRANSPOSED else data


def _columns_in(format: Format, data: Any, given: int | None) -> int:
    length, is_gguf = data.shape[-1], format.pack_bytes > 4
    if is_gguf and length % format.pack_bytes:
        raise ValueError(
            f"data: expected rows of whole {format.name} blocks, of {format.pack_bytes} bytes, got {length} bytes"
        )
    if is_gguf and length and _arrays.strides(data)[-1] != 1:
        raise ValueError("data: expected rows whose bytes have no gaps")
    most: int = (length // format.pack_bytes if is_gguf else length) * format.pack_columns
    if given is None:
        return most
    if not hasattr(given, "__index__"):
        raise TypeError(f"columns: expected an integer, got {given!r}")
    least = most if is_gguf else max(most - format.pack_columns + 1, 0)
    if not least <= operator.index(given) <= most:
        raise ValueError(f"columns: expected {least} to {most}, to match data, got {given}")
    return operator.index(given)


def _as_one(array: Any, leading: tuple[int, ...], dimensions: int) -> Any:
    """Gives one value for each expert its full number of dimensions."""
    own = tuple(array.shape[len(leading) :])
    is_one = tuple(array.shape[: len(leading)]) == leading and len(own) < dimensions and all(n == 1 for n in own)
    return array.reshape(*leading, *(1,) * dimensions) if is_one else array


def _shaped(part: str, array: Any, leading: tuple[int, ...], own: tuple[int, ...], transposed: bool = False) -> Any:
    """The array as [along N, along K], if it has the shape that a checkpoint would give it."""
    expected = (*leading, *(own[::-1] if transposed else own))
    result = _as_one(array, leading, len(own))
    if tuple(result.shape) != expected:
        raise ValueError(f"{part}: expected shape {expected}, got {tuple(array.shape)}")
    return result.swapaxes(-1, -2) if transposed else result


def _even_block(name: str, format: Format, shape: tuple[int, ...], given: Parts) -> tuple[int, int]:
    """The block that the shape of the scales implies."""
    *leading, rows, columns = shape
    scales = _as_one(given.scales, tuple(leading), 2)
    if scales.ndim != len(shape):
        raise ValueError(f"scales: expected {len(shape)} dimensions, like data, got shape {tuple(scales.shape)}")
    down, across = scales.shape[-2:][::-1] if name in TRANSPOSED else scales.shape[-2:]
    shares_rows = name == "fp8" or (name == "int8" and down == 1 and across == 1)
    block_rows = rows // down if shares_rows and rows and down else 1
    block_columns = ceil_div(columns, across) if columns and across else 1
    is_even = columns == block_columns * across and (across <= 1 or block_columns % format.pack_columns == 0)
    if (shares_rows and rows and rows != block_rows * down) or (columns and given.order is None and not is_even):
        raise ValueError(
            f"scales: expected a shape that divides the weight's {shape} evenly, got {tuple(given.scales.shape)}; "
            "if the last block is short, pass block=(rows, columns)"
        )
    return block_rows, block_columns


def _with_scales(name: str, given: Parts, layout: Layout, has_block: bool) -> Parts:
    leading, transposed = tuple(given.data.shape[:-2]), name in TRANSPOSED
    groups = ceil_div(layout.columns, layout.block_columns)
    if not has_block and given.scales.ndim == given.data.ndim:  # an order may use any number
        groups = given.scales.shape[-2 if transposed else -1]
    scales = _shaped("scales", given.scales, leading, (ceil_div(layout.rows, layout.block_rows), groups), transposed)
    if given.zeros is None:
        return given._replace(scales=scales)
    is_one_row = layout.block_rows >= layout.rows and _arrays.dtype_name(given.zeros) == "int8"
    if layout.block_rows != 1 and not is_one_row:
        raise ValueError(
            f"zeros: expected scales for each row, or int8 for all, got blocks of {layout.block_rows} rows"
        )
    rows = ceil_div(layout.rows, rows_under_a_zero(layout, given.zeros))
    return given._replace(scales=scales, zeros=_shaped("zeros", given.zeros, leading, (rows, groups), transposed))


def _check_range(part: str, indices: Any, limit: int) -> None:
    least, most = int(indices.min()), int(indices.max())
    if least < 0 or most >= limit:
        raise ValueError(f"{part}: expected values from 0 to {limit - 1}, got {least if least < 0 else most}")


def even_run(order: Any, groups: int) -> int | None:
    """The number of columns in a group, if `order` only counts off runs of so many."""
    columns = order.shape[-1]
    run = int((order.reshape(-1, columns)[0] == 0).sum())
    is_even = run and ceil_div(columns, run) == groups and (order == _arrays.count_to(order, columns) // run).all()
    return run if is_even else None


def _with_lists(parts: Parts, layout: Layout) -> tuple[Parts, Layout]:
    leading, columns = tuple(parts.data.shape[:-2]), layout.columns
    order, tensor_scale, permutation = parts.order, parts.tensor_scale, parts.permutation
    if tensor_scale is not None:
        tensor_scale = _shaped("tensor_scale", tensor_scale, leading, (1,))
    if permutation is not None:
        permutation = _shaped("permutation", permutation, leading, (columns,))
    if order is not None:
        order = _shaped("order", order, leading, (columns,))

    if permutation is not None and columns and _arrays.values_are_known(permutation):
        _check_range("permutation", permutation, columns)
        if not (_arrays.sort(permutation)[0] == _arrays.count_to(permutation, columns)).all():
            raise ValueError("permutation: expected each column once, got one twice")
    if order is not None and columns and _arrays.values_are_known(order):
        _check_range("order", order, parts.scales.shape[-1])
        run = even_run(order, parts.scales.shape[-1])
        if run:  # GPTQ stores an order even where it says nothing, and the tuned kernels take none
            order, layout = None, layout._replace(block_columns=run)
    return Parts(parts.data, parts.scales, parts.zeros, order, tensor_scale, permutation), layout


def describe(name: str, given: Parts, block: Any, columns: int | None) -> tuple[Parts, Layout]:
    if name not in NAMES:
        raise ValueError(f"format: expected one of {', '.join(NAMES)}, got {name!r}")
    _check_kinds(name, given)
    data = _rows_of_packs(name, given.data, given.scales)
    format = FORMATS["int8_packed" if name == "int8" and _arrays.dtype_name(data) == "int32" else name]
    shape = (*data.shape[:-2], data.shape[-2] * format.pack_rows, _columns_in(format, data, columns))
    known_block = checked_block(name, block)
    block_rows, block_columns = known_block or _even_block(name, format, shape, given)
    layout = Layout(format.code, shape[0] if len(shape) == 3 else 0, shape[-2], shape[-1], block_rows, block_columns)
    parts = given._replace(data=data)
    if has_scales(name):
        parts = _with_scales(name, parts, layout, known_block is not None)
    return _with_lists(parts, layout)
