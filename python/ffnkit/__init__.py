"""Fast kernels for the feed-forward layer of language models, for torch tensors and NumPy arrays."""

import importlib

from ffnkit import compat
from ffnkit._activation import Activation
from ffnkit._experts import grouped_linear, moe, moe_block, route
from ffnkit._hadamard import hadamard
from ffnkit._imports import when_imported as _when_imported
from ffnkit._info import Device, Info, info
from ffnkit._load import load
from ffnkit._native import version as __version__
from ffnkit._norm import Norm
from ffnkit._operations import act_and_mul, gated_linear, gemm, linear, mlp
from ffnkit._patch import patch, unpatch
from ffnkit._quantized import Quantized, quantize
from ffnkit._report import PatchReport

__all__ = [
    "Activation",
    "Device",
    "Info",
    "Norm",
    "PatchReport",
    "Quantized",
    "__version__",
    "act_and_mul",
    "compat",
    "gated_linear",
    "gemm",
    "grouped_linear",
    "hadamard",
    "info",
    "linear",
    "load",
    "mlp",
    "moe",
    "moe_block",
    "patch",
    "quantize",
    "route",
    "unpatch",
]

# An exported program needs the operators to load, and from_pretrained needs the name "ffnkit", before any call of ours.
_when_imported("torch", lambda: importlib.import_module("ffnkit._torch.operators"))
_when_imported("transformers.integrations.moe", lambda: importlib.import_module("ffnkit._transformers.registration"))
