"""The layers that only multiply by a weight and add a bias, and where each class keeps the two."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from ffnkit._models import packed

ABSENT = object()  # for a tensor that the module does not hold: a property may compute it


def stored(module: nn.Module, name: str) -> Any:
    """The tensor, None or ABSENT. DataParallel and FSDP put plain attributes in place of parameters."""
    attributes = module.__dict__
    if name in attributes:
        return attributes[name]
    if name in attributes["_parameters"]:
        return attributes["_parameters"][name]
    if name in attributes["_buffers"]:
        return attributes["_buffers"][name]
    return ABSENT


def _weight_and_bias(layer: nn.Module) -> tuple[Any, Any]:
    return stored(layer, "weight"), stored(layer, "bias")


def _packed_weight_and_bias(layer: Any) -> tuple[Any, Any]:
    return layer.packed, stored(layer, "bias")


class Projection(NamedTuple):
    forward: str  # where the class's own is defined
    calls: tuple[object, str, str] | None  # the function that does its work: namespace, name, and where it is defined
    weight_and_bias: Callable[[nn.Module], tuple[Any, Any]]  # the weight as [N, K], or a string on why not


# By exact class: a subclass may compute anything.
PROJECTIONS: dict[type, Projection] = {
    nn.Linear: Projection(
        "torch.nn.modules.linear.Linear.forward",
        (nn.functional, "linear", "torch._C._nn.linear"),
        _weight_and_bias,
    ),
    packed.QuantizedLinear: Projection(
        "ffnkit._models.packed.QuantizedLinear.forward",
        (packed, "call", "ffnkit._calls.call"),
        _packed_weight_and_bias,
    ),
}
