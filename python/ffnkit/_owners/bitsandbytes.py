"""bitsandbytes' NF4."""

import functools
import json
import math
from typing import Any

import torch
from torch import Tensor

from ffnkit._owners.reader import Config, Layer, Reader, expect
from ffnkit._packed import ceil_div
from ffnkit._quantized import Quantized

_STATE = "weight.quant_state.bitsandbytes__nf4"
_SHORTEST_RUN = 16  # columns for each scale, below which the scales would outweigh half the data


@functools.cache
def _table() -> list[float]:
    every_code = torch.tensor([[16 * code + code + 1 for code in range(0, 16, 2)]], dtype=torch.uint8, device="cpu")
    values: list[float] = Quantized("nf4", every_code, torch.ones(1, 1, device="cpu")).dequantize()[0].tolist()
    return values


def _flat(layer: Layer, part: str, length: int, dtype: torch.dtype) -> Tensor:
    tensor = layer[part]
    if tensor.numel() != length or tensor.dtype is not dtype:
        raise ValueError(f"{part}: expected {length} of {dtype}, got {tensor.numel()} of {tensor.dtype}")
    return tensor.reshape(-1)


def _scales(layer: Layer, state: dict[str, Any]) -> Tensor:
    """One for each block of the flattened weight."""
    blocks = ceil_div(math.prod(layer.shape), state["blocksize"])
    if "nested_blocksize" not in state:
        return _flat(layer, "weight.absmax", blocks, torch.float32)
    codes = _flat(layer, "weight.absmax", blocks, torch.uint8)
    table = _flat(layer, "weight.nested_quant_map", 256, torch.float32)
    run = state["nested_blocksize"]
    factors = _flat(layer, "weight.nested_absmax", ceil_div(blocks, run), torch.float32)
    return table[codes.int()].mul_(factors.repeat_interleave(run)[:blocks]).add_(float(state["nested_offset"]))


class Bitsandbytes(Reader):
    marks = ("weight.absmax",)
    parts = ("weight", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map", _STATE)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        expect("load_in_8bit", config.get("load_in_8bit", False), False)
        expect("bnb_4bit_quant_type", config.get("bnb_4bit_quant_type", "fp4"), "nf4")

    def _read(self, layer: Layer) -> Quantized:
        state = json.loads(bytes(layer[_STATE].tolist()))
        expect("quant_type", state.get("quant_type"), "nf4")
        expect("shape", tuple(state.get("shape", ())), layer.shape)
        expect("blocksize", state.get("blocksize"), *(2**power for power in range(5, 13)))
        if layer["weight.quant_map"].tolist() != _table():
            raise ValueError("weight.quant_map: expected NF4's table, got other values")

        rows, columns = layer.shape
        run = math.gcd(columns, state["blocksize"])
        if run < _SHORTEST_RUN:
            raise ValueError(f"blocksize: blocks of {state['blocksize']} cross the rows of {columns} too unevenly")
        scales = _scales(layer, state)
        if run != state["blocksize"]:  # blocks cross rows, but shorter runs do not
            scales = scales.repeat_interleave(state["blocksize"] // run)[: rows * columns // run]
        data = layer["weight"].reshape(-1).view(torch.uint8)  # bnb_4bit_quant_storage may type it as anything
        if len(data) != rows * columns // 2:
            raise ValueError(f"weight: expected {rows * columns // 2} bytes, got {len(data)}")
        return Quantized("nf4", data.view(rows, -1), scales.view(rows, -1), block=(1, run))
