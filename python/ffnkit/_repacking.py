"""Copies a quantised weight, without loss, into a layout that the tuned kernels read: dense along K, with no order."""

from typing import Any

from ffnkit import _arrays
from ffnkit._checkpoint import TRANSPOSED, even_run
from ffnkit._packed import FORMATS, Layout, Packed, Parts, ceil_div, rows_under_a_zero

_PIECE = 1 << 21  # elements that are repacked at once; no temporary has more than half as many bytes
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's rows lies


def _unpacked_rows(words: Any, layout: Layout, count: int) -> Any:
    """The fields of words that hold `count` rows each, for the rows that the layout takes."""
    bits = 32 // count
    fields = _arrays.empty(words, (*words.shape[:-2], words.shape[-2] * count, words.shape[-1]))
    for row, place in enumerate(_AWQ_NIBBLES if layout.format.name == "awq" else range(count)):
        fields[..., row::count, :] = (words >> bits * place) & (2**bits - 1)
    return _own_rows(fields, layout)


def _own_rows(array: Any, layout: Layout) -> Any:
    return array[..., layout.first_row :: layout.row_step, :][..., : layout.rows, :]


def _packed_rows(fields: Any, count: int) -> Any:
    words = _arrays.dense(fields[..., 0::count, :])
    for row in range(1, count):
        rows = fields[..., row::count, :]
        words[..., : rows.shape[-2], :] |= rows << 32 // count * row
    return words


def _zero_points(weight: Packed) -> Any:
    """One in each element, for the weight's own rows."""
    zeros, layout = weight.parts.zeros, weight.layout
    if _arrays.dtype_name(zeros) == "int8":
        return zeros
    if layout.format.name == "gptq":
        zeros = zeros + 0x11111111
    return _unpacked_rows(zeros, layout, rows_under_a_zero(layout, zeros))


def _is_symmetric(weight: Packed) -> bool:
    zeros = weight.parts.zeros
    is_packed = _arrays.dtype_name(zeros) == "int32"
    usual = 0 if not is_packed else 8 if rows_under_a_zero(weight.layout, zeros) == 8 else 128
    return all(bool((_zero_points(expert) == usual).all()) for expert in _each_expert(weight))


def _each_expert(weight: Packed) -> list[Packed]:
    return list(weight) if weight.layout.experts else [weight]


def _repack_piece(piece: Packed, columns: Any, out: Any) -> None:
    """Takes `columns` in that order. It works on the transpose, where taking a column moves a run of memory."""
    layout, data = piece.layout, piece.parts.data
    if layout.format.name == "int8":
        out[...] = _own_rows(data, layout)[:, columns]
        return
    count = 4 if layout.format.name == "int8_packed" else 8
    bits = 32 // count
    source = _arrays.dense((data if layout.format.name == "awq" else _own_rows(data, layout)).T)
    words: Any = None
    for place in range(min(count, layout.columns)):
        taken = columns[place::count]
        if layout.format.name == "awq":
            codes = _unpacked_rows(source[taken].T, layout, 8).T
        else:
            codes = (source[taken // count] >> (taken % count * bits)[:, None]) & (2**bits - 1)
        if place == 0:
            words = codes
        else:
            words[: len(codes)] |= codes << bits * place
    out[...] = words.T


def _repacked_data(weight: Packed, format: str, columns: Any) -> Any:
    """`columns` is the stored column that each new one comes from, or None if they keep their places."""
    layout, data = weight.layout, weight.parts.data
    if columns is None and layout.format.name != "awq":
        return _arrays.dense(_own_rows(data, layout))
    result = _arrays.empty(data, (*weight.shape[:-1], ceil_div(layout.columns, FORMATS[format].pack_columns)))
    height = 8 * ceil_div(_PIECE // 8, layout.columns * layout.row_step)
    for index, expert in enumerate(_each_expert(weight)):
        out = result[index] if layout.experts else result
        taken = (
            _arrays.count_to(data, layout.columns) if columns is None else columns.reshape(-1, layout.columns)[index]
        )
        for row in range(0, layout.rows, height):
            _repack_piece(expert[row : row + height], taken, out[row : row + height])
    return result


def _sorted_by_group(parts: Parts) -> tuple[Any, int | None]:
    """Where each column comes from, and the columns in a group. Groups of uneven sizes cannot do without an order."""
    if parts.order is None:
        return None, None
    groups, columns = _arrays.sort(parts.order)
    run = even_run(groups, parts.scales.shape[-1])
    return (columns if run else None), run


def _composed(permutation: Any, columns: Any) -> Any:
    if permutation is None or columns is None:
        return columns if permutation is None else permutation
    if columns.ndim == 1:
        return permutation[columns]
    return permutation[_arrays.count_to(columns, len(columns))[:, None], columns]


def _repacked(weight: Packed, columns: Any, run: int | None) -> tuple[Parts, Layout]:
    parts, layout = weight.parts, weight.layout
    format = "int4" if layout.format.name in TRANSPOSED else layout.format.name
    scales, zeros = parts.scales, parts.zeros
    if layout.block_rows == 1:
        scales = _own_rows(scales, layout)
    elif scales.shape[-2] > 1:  # the rows that remain may start within a block
        rows = layout.first_row + layout.row_step * _arrays.count_to(parts.data, layout.rows)
        scales, layout = scales[..., rows // layout.block_rows, :], layout._replace(block_rows=1)
    if zeros is not None and _arrays.dtype_name(zeros) == "int32":
        zeros = _packed_rows(_zero_points(weight), rows_under_a_zero(layout, zeros))
    data = _repacked_data(weight, format, columns)
    parts = Parts(data, scales, zeros, None if run else parts.order, None, _composed(parts.permutation, columns))
    block_columns = run or layout.block_columns
    return parts, layout._replace(code=FORMATS[format].code, block_columns=block_columns, first_row=0, row_step=1)


def _dense_along_k(array: Any) -> Any:
    is_dense = array is None or array.shape[-1] <= 1 or _arrays.strides(array)[-1] == 1
    return array if is_dense else _arrays.dense(array)


def tuned_layout(weight: Packed) -> tuple[Parts, Layout]:
    """Arrays that need no change are shared."""
    parts, layout = weight.parts, weight.layout
    if layout.rows == 0 or layout.columns == 0:
        return parts, layout
    can_read = _arrays.values_are_known(parts.data)
    if parts.zeros is not None and can_read and _is_symmetric(weight):
        parts = parts._replace(zeros=None)
    columns, run = _sorted_by_group(parts) if can_read else (None, None)
    if run or layout.format.name in TRANSPOSED:
        parts, layout = _repacked(Packed(parts, layout), columns, run)
    return Parts(*(_dense_along_k(part) for part in parts)), layout
