"""Puts packed weights into a model that transformers is loading, which then loads the other tensors around them."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ffnkit._models.experts import Experts
from ffnkit._models.packed import Options, PackedWeight, QuantizedExperts, QuantizedLinear
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._models.takeover import Takeover
from ffnkit._quantized import Quantized
from ffnkit._transformers.experts import are_experts
from ffnkit._transformers.planner import plan

Weights = Sequence[Quantized]  # of one module: one, or as QuantizedExperts takes them


def shapes_of_experts(module: Any) -> dict[str, tuple[int, ...]]:
    """As [E, N, K]."""
    weights = {name: getattr(module, name) for name in ("gate_up_proj", "down_proj")}
    return {name: tuple((weight.mT if module.is_transposed else weight).shape) for name, weight in weights.items()}


def packed_experts(module: Any, weights: Weights) -> QuantizedExperts:
    """Three weights are the first half of the module's gate_up_proj, its second half, and its down_proj."""
    found = Takeover(plan, Options()).likely_plan(module)[1]
    if not isinstance(found, Experts) or (split := found.layer.split) is None:
        raise NotEquivalent("it has no gate")
    if len(weights) == 3:
        if split.interleaved:
            raise NotEquivalent("its gate and up alternate, but are stored apart")
        weights = weights if split.gate_is_first else [weights[1], weights[0], weights[2]]
    biases = [getattr(module, name) if module.has_bias else None for name in ("gate_up_proj_bias", "down_proj_bias")]
    return QuantizedExperts(weights, biases, found.layer.activation, split).train(module.training)


def _decoded(module: Any, weights: Weights, dtype: torch.dtype) -> dict[str, Tensor]:
    *first, last = (weight.dequantize().to(dtype) for weight in weights)
    if not first:
        return {"weight": last}
    tensors = {"gate_up_proj": torch.cat(first, 1), "down_proj": last}
    return {name: tensor.mT.contiguous() if module.is_transposed else tensor for name, tensor in tensors.items()}


def _untie(model: Any, path: str) -> None:
    """A head that is quantised has values of its own, whatever the config says."""
    if f"{path}.weight" in model.all_tied_weights_keys.values():
        raise ValueError(f"{path}: it is quantised, and another layer is tied to it")
    if model.all_tied_weights_keys.pop(f"{path}.weight", None):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except NotEquivalent as reason:
        raise ValueError(f"{path}: ffnkit cannot run it packed, since {reason}") from None


class Placer:
    """While transformers loads, a weight is a buffer that is no part of the state.

    So transformers looks for it in no file, but counts it in a device map and makes room for it on its device.
    With `decode`, every weight is expanded instead, which gives a stock model to compare with.
    """

    def __init__(self, model: Any, decode: bool) -> None:
        self.model, self.decode = model, decode
        self._packed: list[tuple[str, PackedWeight, Quantized]] = []
        self._dense: list[tuple[nn.Module, str, Tensor]] = []

    def place(self, path: str, weights: Weights, has_bias: bool = False) -> None:
        module = self.model.get_submodule(path)
        _untie(self.model, path)
        if has_bias and getattr(module, "bias", False) is None:
            module.bias = nn.Parameter(module.weight.new_empty(len(weights[0])))
        if are_experts(module) and not self.decode:
            with _naming(path):
                module = self._pack(path, packed_experts(module, weights))
        elif type(module) is nn.Linear and not self.decode:
            module = self._pack(path, QuantizedLinear(weights[0], module.bias, module.weight.dtype))
        else:  # a router, an embedding or the like, which uses its weight in a way of its own
            if isinstance(module, nn.Linear) and not self.decode:
                warnings.warn(f"ffnkit decodes each {type(module).__name__}, which is no plain nn.Linear", stacklevel=1)
            self._expand(module, weights)
        module._is_hf_initialized = True

    def _pack(self, path: str, module: nn.Module) -> nn.Module:
        self.model.set_submodule(path, module)
        for holder in module.modules():
            if isinstance(holder, PackedWeight):
                self._packed.append((path, holder, holder.packed))
                holder._non_persistent_buffers_set.update(holder._buffers)
        return module

    def _expand(self, module: Any, weights: Weights) -> None:
        dtype = (module.down_proj if are_experts(module) else module.weight).dtype
        for name, tensor in _decoded(module, weights, dtype).items():
            delattr(module, name)
            module.register_buffer(name, tensor, persistent=False)
            self._dense.append((module, name, tensor))

    def finish(self) -> None:
        """Fills the room that has been made."""
        places = set(getattr(self.model, "hf_device_map", {}).values())
        runs_on_gpus = any(str(place) not in ("cpu", "disk") for place in places)
        while self._packed:
            path, holder, weight = self._packed.pop()
            if runs_on_gpus and holder.packed.device.type == "cpu":
                raise ValueError(f"device_map: it offloads {path}, but a packed layer must be where it runs")
            holder.hold(weight.to(holder.packed.device))
        while self._dense:
            module, name, tensor = self._dense.pop()
            device = getattr(module, name).device
            delattr(module, name)
            setattr(module, name, nn.Parameter(tensor.to(device)))
