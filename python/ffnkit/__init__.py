"""Fast kernels for the feed-forward layer of language models, for torch tensors and NumPy arrays."""

import sys

from ffnkit import compat
from ffnkit._activation import Activation
from ffnkit._experts import grouped_linear, moe, route
from ffnkit._hadamard import hadamard
from ffnkit._info import Device, Info, info
from ffnkit._models.registration import register_with_transformers as _register_with_transformers
from ffnkit._native import version as __version__
from ffnkit._operations import act_and_mul, gated_linear, gemm, linear, mlp
from ffnkit._patch import PatchReport, patch, unpatch

__all__ = [
    "Activation",
    "Device",
    "Info",
    "PatchReport",
    "__version__",
    "act_and_mul",
    "compat",
    "gated_linear",
    "gemm",
    "grouped_linear",
    "hadamard",
    "info",
    "linear",
    "mlp",
    "moe",
    "patch",
    "route",
    "unpatch",
]

_register_with_transformers()

if sys.modules.get("torch"):  # otherwise the operators are registered when they are first needed
    from ffnkit import _torch_ops  # noqa: F401
