"""compressed-tensors. Its config is read as plain JSON, since each of its versions rejects files of others."""

import re
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from ffnkit._owners.reader import Config, Layer, Reader, expect
from ffnkit._quantized import Quantized

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp8-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
)


def best_target(targets: Iterable[str], names: Sequence[str], classes: Sequence[str]) -> str | None:
    """Of those that match a module: its name comes before a pattern, and a pattern before its class."""
    ordered = sorted(targets)
    patterns = [target for target in ordered if target.startswith("re:")]
    matches = [target for target in ordered if target in names]
    matches += [target for target in patterns if any(re.match(target.removeprefix("re:"), name) for name in names)]
    matches += [target for target in ordered if target in classes]
    return matches[0] if matches else None


def _block(layer: Layer, weights: Config) -> tuple[int, int]:
    rows, columns = layer.shape
    size = weights.get("group_size") or 0
    strategy = weights.get("strategy") or ("group" if size > 0 else "channel" if size < 0 else "tensor")
    blocks = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "group": (1, size),
        "tensor_group": (1, size),
        "block": weights.get("block_structure"),
    }
    expect("strategy", strategy, *blocks)
    block = blocks[strategy]
    if not block:
        raise ValueError("block_structure: expected the rows and columns of a block, got none")
    return tuple(map(int, block.split("x"))) if isinstance(block, str) else block  # type: ignore[return-value]


def _zeros(layer: Layer, weights: Config) -> Tensor | None:
    if not weights.get("symmetric", True):
        return layer["weight_zero_point"]
    if "weight_zero_point" in layer.tensors and layer["weight_zero_point"].float().any():
        raise ValueError("weight_zero_point: expected zeros, since the config says symmetric, got other values")
    return None


def _order(layer: Layer, weights: Config) -> Tensor | None:
    if weights.get("actorder") in (True, "group", "dynamic"):
        return layer["weight_g_idx"]
    order = layer.tensors.get("weight_g_idx")
    return None if order is None or (order == -1).all() else order  # -1 is what it starts as


def _integers(layer: Layer, weights: Config) -> Quantized:
    scales, block = layer["weight_scale"], _block(layer, weights)
    if "weight_packed" in layer.tensors:
        expect("num_bits", weights.get("num_bits"), 4, 8)
        format, data = f"int{weights['num_bits']}", layer["weight_packed"]
    else:  # a byte each, however few of its bits are used
        format, data = "int8", layer["weight"]
        expect("weight", data.dtype, torch.int8)
    if format == "int4" and block == layer.shape and scales.numel() == 1:  # int4 has a scale for each row
        scales, block = scales.reshape(1, 1).repeat(block[0], 1), (1, block[1])
    zeros, order = _zeros(layer, weights), _order(layer, weights)
    return Quantized(format, data, scales, zeros=zeros, order=order, block=block, columns=layer.shape[1])


def _floats(layer: Layer, weights: Config) -> Quantized:
    expect("num_bits", weights.get("num_bits"), 4, 8)
    expect("symmetric", weights.get("symmetric", True), True)
    _zeros(layer, weights)
    scales, block, order = layer["weight_scale"], _block(layer, weights), _order(layer, weights)
    if weights["num_bits"] == 8:
        expect("weight", layer["weight"].dtype, torch.float8_e4m3fn)
        return Quantized("fp8", layer["weight"], scales, order=order, block=block)
    if weights.get("strategy") != "tensor_group":
        return Quantized("mxfp4", layer["weight_packed"], scales, order=order, block=block)
    expect("weight_scale", scales.dtype, torch.float8_e4m3fn)
    factor = layer["weight_global_scale"].float().reciprocal()  # the owner divides by it
    return Quantized("nvfp4", layer["weight_packed"], scales, order=order, tensor_scale=factor, block=block)


class CompressedTensors(Reader):
    marks = ("weight_scale", "weight_packed")
    parts = ("weight", "weight_shape", "weight_zero_point", "weight_g_idx", "weight_global_scale")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        expect("sparsity_config", (config.get("sparsity_config") or {}).get("format", "dense"), "dense")
        self.groups: dict[str, Config] = {}  # by target
        for name, group in (config.get("config_groups") or {}).items():
            if not isinstance(group, dict):
                raise ValueError(f"config_groups: expected the settings of {name}, got only its targets")
            if group.get("weights"):
                expect("format", group.get("format") or config.get("format"), *_FORMATS, "mixed-precision")
            self.groups |= dict.fromkeys(group["targets"], group)

    def copies(self, parts: Collection[str]) -> bool:
        return "weight_g_idx" in parts

    def _read(self, layer: Layer) -> Quantized:
        target = best_target(self.groups, (layer.name, *layer.other_names), layer.classes)
        weights = self.groups[target].get("weights") if target else None
        if not weights:
            raise ValueError("it is quantised, but none of config_groups says how")
        if "weight_shape" in layer.tensors:
            expect("weight_shape", tuple(layer["weight_shape"].tolist()), layer.shape)
        expect("type", weights.get("type", "int"), "int", "float")
        weight = _floats(layer, weights) if weights.get("type") == "float" else _integers(layer, weights)
        if "weight_global_scale" in layer.tensors and weight.format != "nvfp4":
            raise ValueError(f"weight_global_scale: expected none in the format {weight.format}")
        return weight
