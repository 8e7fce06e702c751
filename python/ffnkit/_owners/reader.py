"""What the readers of all owners share."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from ffnkit._quantized import Quantized

Config = Mapping[str, Any]

# These serve the rounding of activations and of the cache, without which the weights are still right.
ACTIVATION_SCALE = re.compile(r"(input|output|activation|q|k|v|kv|prob)_(global_)?(scale|zero_point)(_ub)?")


@dataclass
class Layer:
    """One matrix of a checkpoint, or one for each expert."""

    name: str
    tensors: Mapping[str, Tensor]  # by the rest of their names
    shape: tuple[int, ...]  # what the model expects: [N, K] or [E, N, K]
    other_names: tuple[str, ...] = ()  # by which a config may know it, as its path in the model
    classes: tuple[str, ...] = ("Linear",)

    def __getitem__(self, part: str) -> Tensor:
        if part not in self.tensors:
            raise ValueError(f"expected a tensor {part}, got only {', '.join(sorted(self.tensors))}")
        return self.tensors[part]


class Reader:
    marks: ClassVar[tuple[str, ...]]  # a layer that has one of these tensors is quantised
    parts: ClassVar[tuple[str, ...]]  # the others that it may have

    def __init__(self, config: Config) -> None:
        self.config = config

    def _read(self, layer: Layer) -> Quantized:
        raise NotImplementedError

    def copies(self, parts: Collection[str]) -> bool:
        """Whether a layer with these tensors has a layout that `contiguous` will copy."""
        return False

    def read(self, layer: Layer) -> Quantized:
        """The layer's weight, where it lies."""
        try:
            for part in layer.tensors:
                if part not in (*self.marks, *self.parts, "bias") and not ACTIVATION_SCALE.fullmatch(part):
                    raise ValueError(f"it has a tensor {part}, which ffnkit does not read")
            weight = self._read(layer)
            if weight.shape != layer.shape:
                raise ValueError(f"expected a weight of shape {layer.shape}, got {weight.shape} in {weight.format}")
        except (LookupError, RuntimeError, TypeError, ValueError) as error:  # as from a tensor of the wrong rank
            raise ValueError(f"{layer.name}: {error}") from None
        return weight


def expect(name: str, value: object, *allowed: object) -> None:
    """Refuses a setting that has any other value."""
    if value not in allowed:
        expected = " or ".join(repr(each) for each in allowed if each is not None) or "none"
        raise ValueError(f"{name}: expected {expected}, got {value!r}")
