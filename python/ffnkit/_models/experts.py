"""The plan for a module of experts, which is given each token's choices and their weights."""

from typing import Any

import torch
from torch import Tensor, nn

from ffnkit._experts import moe
from ffnkit._models.expressions import Matrix, Tensors
from ffnkit._models.layers import Layer
from ffnkit._models.packed import Options, QuantizedExperts
from ffnkit._models.plans import Plan
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._models.symbols import Symbol, as_argument, derived, operand_of
from ffnkit._models.tracer import KNOWN_MODULES, Tracer
from ffnkit._native import FFN_MAX_EXPERTS


def check_count(count: int) -> None:
    if not 0 < count <= FFN_MAX_EXPERTS:
        raise NotEquivalent(f"it has {count} experts, and ffnkit takes 1 to {FFN_MAX_EXPERTS}")


def mixture(layer: Layer, outputs: int | None, x: Symbol, ids: Symbol, weights: Symbol) -> Symbol:
    return derived(x, ("experts", as_argument(x), operand_of(ids), operand_of(weights), layer), outputs)


class Experts(Plan):
    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.description = f"ffnkit.moe with {layer.describe()}"

    def run(self, module: nn.Module, tensors: Tensors, options: Options, *inputs: Any) -> Tensor:
        x, ids, shares = inputs
        (gate, up, down), keywords = self.layer.read(tensors)
        if shares.dtype not in (x.dtype, torch.float32):
            shares = shares.float()
        result: Tensor = moe(x, gate, up, down, ids, shares, **keywords, **options.keywords)
        return result


def _packed(holder: Any) -> tuple[Any, None]:
    return holder.packed, None


def _trace_quantized(tracer: Tracer, index: int, x: Symbol, ids: Symbol, weights: Symbol) -> Symbol:
    module: Any = tracer.modules[index]
    if tracer.forward_of(index) is not _QUANTIZED_FORWARD:
        raise NotEquivalent("has been replaced")
    holders = [tracer.child(tracer.child(index, "matrices"), name) for name in module.matrices._modules]
    *first, down = (Matrix(tracer.held(holder, "weight", _packed)[0].name, x.dtype, None) for holder in holders)
    both_biases, down_bias = (tracer.optional(index, name) for name in ("gate_up_proj_bias", "down_proj_bias"))
    activation, down = tracer.setting(index, "activation"), down._replace(bias=down_bias)
    if len(first) == 1:
        layer = Layer(None, first[0]._replace(bias=both_biases), down, activation, tracer.setting(index, "split"))
    elif both_biases is None:
        layer = Layer(first[0], first[1], down, activation)
    else:
        raise NotEquivalent("has one bias for two weights")
    return mixture(layer, module.matrices[-1].packed.shape[1], x, ids, weights)


_QUANTIZED_FORWARD = QuantizedExperts.forward
KNOWN_MODULES.append((lambda module: type(module) is QuantizedExperts, _trace_quantized))
