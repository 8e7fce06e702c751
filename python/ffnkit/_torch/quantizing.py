"""`quantize` as an operator."""

from typing import Any

import torch
from torch import Tensor

from ffnkit._encoding import allocate, encode
from ffnkit._packed import Layout
from ffnkit._torch.checks import check_readable


def _run(weight: Tensor, layout: list[int]) -> list[Tensor]:
    with torch._C.DisableTorchFunction():
        check_readable("weight", weight, in_kernel=True)
        return [array.to(weight.device) for array in encode(weight.cpu(), Layout(*layout))]  # only a CPU quantises


def define(library: Any) -> None:
    library.define("quantize(Tensor weight, SymInt[] layout) -> Tensor[]")
    library.impl("quantize", _run, "CompositeExplicitAutograd")
    torch.library.register_fake(
        "ffnkit::quantize", lambda weight, layout: allocate(weight, Layout(*layout)), lib=library
    )


def quantize(weight: Tensor, layout: Layout) -> Any:
    check_readable("weight", weight)
    return torch.ops.ffnkit.quantize(weight.detach(), list(layout))
