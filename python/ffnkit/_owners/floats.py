"""The methods "fp8", "mxfp8" and "mxfp4", which transformers owns."""

import torch

from ffnkit._owners.reader import Config, Layer, Reader, expect
from ffnkit._quantized import Quantized


class Fp8(Reader):
    marks = ("weight_scale_inv", "weight_scale")  # both multiply
    parts = ("weight",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        expect("fmt", config.get("fmt", "e4m3"), "e4m3")
        expect("scale_fmt", config.get("scale_fmt"), None, "float", "ue8m0")
        is_mx = config.get("quant_method") == "mxfp8"
        self.has_exponents = is_mx or config.get("scale_fmt") == "ue8m0"
        self.block = config.get("weight_block_size") or ((1, 32) if is_mx else None)

    def _read(self, layer: Layer) -> Quantized:
        if all(mark in layer.tensors for mark in self.marks):
            raise ValueError("expected weight_scale or weight_scale_inv, got both")
        data = layer["weight"]
        scales = layer["weight_scale" if "weight_scale" in layer.tensors else "weight_scale_inv"]
        if data.dtype in (torch.int8, torch.float4_e2m1fn_x2):  # two E2M1 values a byte
            return Quantized("mxfp4", data.view(torch.uint8), scales)
        expect("weight", data.dtype, torch.float8_e4m3fn)
        if scales.dtype is torch.uint8 and not self.has_exponents:
            raise ValueError("expected floats for scales, since scale_fmt is not 'ue8m0', got uint8")
        if self.block:
            return Quantized("fp8", data, scales, block=self.block)

        rows, columns = layer.shape
        if scales.shape not in ((), (1,), (1, 1), (rows,), (rows, 1)):
            raise ValueError(f"scales of shape {tuple(scales.shape)} need a weight_block_size, and the config has none")
        return Quantized("fp8", data, scales.reshape(-1, 1), block=(rows // scales.numel(), columns))


class Mxfp4(Reader):
    """gpt-oss's experts, whose blocks are [E, N, K] although its dense weights are [E, K, N]."""

    marks = ("blocks",)
    parts = ("scales",)

    def _read(self, layer: Layer) -> Quantized:
        return Quantized("mxfp4", layer["blocks"], layer["scales"])
