"""Reads a layer's quantised parameters as vLLM's loaders leave them: sharded and merged, but not repacked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config_or_none

from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._quantized import Quantized
from ffnkit._vllm.engine import vllm_class


@dataclass
class Stored:
    """One matrix of a layer, or one for each expert."""

    layer: nn.Module
    prefix: str  # of its parameters' names
    merged_rows: list[int]  # of each matrix that was merged into it
    columns: int

    def get(self, name: str) -> Tensor | None:
        parameter = self.layer._parameters.get(self.prefix + name)
        return None if parameter is None else parameter.data

    def __getitem__(self, name: str) -> Tensor:
        if (tensor := self.get(name)) is None:
            raise NotEquivalent(f"it has no {self.prefix}{name}")
        return tensor

    def group(self, size: int | None) -> tuple[int, int]:
        """The block of so many columns. -1 is a whole row."""
        return 1, size if size and size > 0 else self.columns


def _order(stored: Stored, name: str) -> Tensor:
    config = get_current_vllm_config_or_none()
    if config and config.load_config.load_format == "dummy":
        raise NotEquivalent("its act-order, on which its layout depends, is not loaded yet")
    return stored[name]


def _integers(bits: int, data: Tensor, scales: Tensor, block: tuple[int, int], **others: Any) -> Quantized:
    if bits not in (4, 8):
        raise NotEquivalent(f"it has {bits} bits")
    order = others["order"]
    if order is not None and order.shape[-1] < scales.shape[-1] * block[1]:
        raise NotEquivalent("its act-order is split between ranks, which leaves uneven groups")
    return Quantized(f"int{bits}", data, scales, block=block, **others)


def _compressed_integers(stored: Stored, scheme: Any) -> Quantized:
    data = stored.layer.get_parameter(f"{stored.prefix}weight_packed")
    parts = [stored["weight_packed"], stored["weight_scale"], stored.get("weight_zero_point")]
    if getattr(data, "is_transposed", False):  # as experts are in some versions
        parts = [None if part is None else part.mT for part in parts]
    codes, scales, zeros = parts
    assert codes is not None and scales is not None

    if stored.prefix:  # experts have a g_idx even if nothing is loaded into it
        bits, has_order = scheme.num_bits, getattr(scheme, "actorder", None) in ("group", "dynamic")
    else:
        bits, has_order = scheme.quant_type.size_bits, stored.get("weight_g_idx") is not None
    order = _order(stored, "weight_g_idx") if has_order else None
    return _integers(bits, codes, scales, stored.group(scheme.group_size), zeros=zeros, order=order)


def _gptq(stored: Stored, method: Any) -> Quantized:
    """vLLM takes only symmetric ones, and never reads their zero points."""
    config = method.quant_config
    if not config.is_sym:
        raise NotEquivalent("it is GPTQ with zero points")
    order = _order(stored, "g_idx") if getattr(config, "desc_act", False) else None
    block = stored.group(config.group_size)
    return _integers(config.weight_bits, stored["qweight"].mT, stored["scales"].mT, block, order=order)


def _awq(stored: Stored, method: Any) -> Quantized:
    config = method.quant_config
    if config.weight_bits != 4 or not config.zero_point:
        raise NotEquivalent("it is AWQ, but not with 4 bits and zero points")
    block = stored.group(config.group_size)
    return Quantized("awq", stored["qweight"], stored["scales"], zeros=stored["qzeros"], block=block)


def _scales_of_rows(stored: Stored, scales: Tensor) -> Tensor:
    """From one for each merged matrix. If they were merged in the checkpoint, the later ones keep a negative mark."""
    scales = scales.reshape(*stored["weight"].shape[:-2], len(stored.merged_rows))
    scales = torch.where(scales == torch.finfo(torch.float32).min, scales[..., :1], scales)
    counts = torch.tensor(stored.merged_rows, device=scales.device)
    return scales.repeat_interleave(counts, dim=-1).unsqueeze(-1)


def _fp8(stored: Stored, method: Any) -> Quantized:
    data, scales = stored["weight"], stored.get("weight_scale_inv")
    scales = stored["weight_scale"] if scales is None else scales
    if getattr(method, "weight_scale_refine", None):
        raise NotEquivalent("its blocks are split between ranks")
    if block := getattr(stored.layer, "weight_block_size", None):
        return Quantized("fp8", data, scales, block=(block[0], block[1]))
    if scales.ndim < data.ndim:
        scales = _scales_of_rows(stored, scales)
    return Quantized("fp8", data, scales, block=stored.group(None))


def _compressed_mxfp4(stored: Stored, method: Any) -> Quantized:
    return Quantized("mxfp4", stored["weight_packed"], stored["weight_scale"])


def _padded_mxfp4(stored: Stored, method: Any) -> Quantized:
    """Without the zeros that vLLM's kernels need around it. Gate and up alternate, so theirs come last too."""
    rows = slice(sum(stored.merged_rows))
    data = stored["weight"][:, rows, : stored.columns // 2]
    return Quantized("mxfp4", data, stored["weight_scale"][:, rows, : stored.columns // 32])


class Format(NamedTuple):
    read: Callable[[Stored, Any], Quantized]  # with the layer's method, or its scheme
    quantize_x: bool = False  # whether the checkpoint asks for activations in 8 bits
    cuts_padding: bool = False


# By the class of a layer's method or, in compressed-tensors' linear layers, of its scheme.
_FORMATS = {
    "AutoAWQLinearMethod": Format(_awq),
    "AutoAWQMarlinLinearMethod": Format(_awq),
    "AutoAWQMoEMethod": Format(_awq),
    "AutoGPTQLinearMethod": Format(_gptq),
    "AutoGPTQMoEMethod": Format(_gptq),
    "CompressedTensorsW4A4Mxfp4": Format(_compressed_mxfp4),
    "CompressedTensorsW4A4Mxfp4MoEMethod": Format(_compressed_mxfp4),
    "CompressedTensorsW8A16Fp8": Format(_fp8),
    "CompressedTensorsW8A8Fp8": Format(_fp8, quantize_x=True),
    "CompressedTensorsW8A8Fp8MoEMethod": Format(_fp8, quantize_x=True),
    "CompressedTensorsWNA16": Format(_compressed_integers),
    "CompressedTensorsWNA16MarlinMoEMethod": Format(_compressed_integers),
    "CompressedTensorsWNA16MoEMethod": Format(_compressed_integers),
    "Fp8LinearMethod": Format(_fp8, quantize_x=True),
    "Fp8MoEMethod": Format(_fp8, quantize_x=True),
    "GptOssMxfp4MoEMethod": Format(_padded_mxfp4, cuts_padding=True),
    "PackedMxfp4MoEMethod": Format(_compressed_mxfp4),
}

# A parameter of any other name may change what the weight means.
_NAMES = {"weight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx"}
_NAMES |= {"qweight", "qzeros", "scales", "g_idx", "bias", "e_score_correction_bias"}
_NAMES |= {"weight_shape", "input_scale", "g_idx_sort_indices", "w_zp"}  # which only vLLM's kernels need


def format_of(layer: Any) -> tuple[Format, Any]:
    """With the object that has its settings."""
    method = layer.quant_method
    if vllm_class(method) == "CompressedTensorsLinearMethod":
        method = layer.scheme
    if (format := _FORMATS.get(vllm_class(method) or "")) is None:
        raise NotEquivalent(f"its method is {type(method).__name__}")
    for name, _ in layer.named_parameters():
        if name.removeprefix("w13_").removeprefix("w2_") not in _NAMES:
            raise NotEquivalent(f"it has a parameter {name}, which ffnkit does not read")
    return format, method
