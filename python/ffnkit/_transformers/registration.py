"""Makes experts_implementation="ffnkit" known to transformers, which must have been imported."""

import sys
import warnings
from typing import Any

import torch
from torch import nn

from ffnkit._models.compiling import real
from ffnkit._models.install import TAKEOVER
from ffnkit._models.packed import Options
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._models.takeover import Takeover
from ffnkit._transformers.experts import MODULE, NAME, asks_for_float32, eager_forward
from ffnkit._transformers.planner import plan

_SELECTED = "_ffnkit_selected"  # a module's takeover for this route, and whether it falls back to its eager forward


def _select(module: nn.Module) -> None:
    if _SELECTED in module.__dict__:
        return
    takeover = Takeover(plan, Options())
    module.__dict__[_SELECTED] = takeover, asks_for_float32(eager_forward(module))
    try:
        takeover.examine(module)
    except NotEquivalent as reason:
        if TAKEOVER not in module.__dict__:  # or patch's report tells
            warnings.warn(f"ffnkit leaves {type(module).__name__} to transformers: {reason}", stacklevel=1)


def _run_eagerly(module: Any, *arguments: Any, **keywords: Any) -> Any:
    forward = type(module).forward
    while hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__
    return forward(module, *arguments, **keywords)


def forward(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.comptime.comptime(lambda context: _select(real(context, "module")))
    else:
        _select(module)
    takeover, is_eager = module.__dict__[_SELECTED]
    fallback = _run_eagerly if is_eager else _implementations["grouped_mm"]
    if TAKEOVER in module.__dict__:  # which has just declined this call
        return fallback(module, *arguments, **keywords)
    return takeover.forward(module, fallback, arguments, keywords)


_implementations = sys.modules[MODULE].ALL_EXPERTS_FUNCTIONS
sys.modules[MODULE].ExpertsInterface.register(NAME, forward)
