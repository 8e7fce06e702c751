"""The plan for a router, its experts and any shared expert together."""

from typing import Any

import torch
from torch import nn

from ffnkit._experts import moe_block
from ffnkit._models.dense import Surroundings
from ffnkit._models.expressions import Matrix, Tensors
from ffnkit._models.layers import Layer, check_dtype, match_layer
from ffnkit._models.norms import match_input
from ffnkit._models.packed import Options
from ffnkit._models.plans import Plan
from ffnkit._models.routers import match_routing
from ffnkit._models.stand_ins import NotEquivalent

_OTHER_FORM = "its forward is not a router, its experts and a shared expert"


def _match_shared(term: tuple[list[Any], float], x: Any, dtype: torch.dtype) -> tuple[Layer, Matrix | None]:
    """The shared expert, and the projection that weighs it."""
    match sorted(term[0], key=lambda factor: factor[0]), term[1]:
        case [projection], 1:
            share = None
        case [projection, ("sigmoid", ("project", same, Matrix(bias=None) as share))], 1 if same == x:
            pass
        case _:
            raise NotEquivalent(_OTHER_FORM)
    layer, its_x, multiplier = match_layer(projection, dtype)
    check_dtype(layer.down, dtype)
    if its_x != x or multiplier != 1 or any(matrix.bias for matrix in layer.matrices):
        raise NotEquivalent("its shared expert has a bias, a multiplier or another input")
    return layer, share


class Block(Plan):
    shared: Layer | None = None
    shared_gate: Matrix | None = None

    def __init__(self, around: Surroundings) -> None:
        match sorted(around.terms, key=lambda term: [factor[0] for factor in term[0]] != ["experts"]):
            case [([("experts", x, ids, weights, layer)], multiplier), *others] if len(others) < 2:
                self.routing = match_routing(ids, weights, multiplier)
            case _:
                raise NotEquivalent(_OTHER_FORM)
        _, routed_x, self.router = self.routing.logits
        if routed_x != x:
            raise NotEquivalent("its router and its experts read different inputs")
        around.norm = match_input(x)
        self.around, self.layer = around, layer
        if others:
            self.shared, self.shared_gate = _match_shared(others[0], x, around.x_dtype)
        if self.shared and self.shared.activation != layer.activation:
            raise NotEquivalent("its shared expert has another activation")
        self.description = "ffnkit.moe_block" + around.describe(layer.describe(), *["a shared expert"] * len(others))

    def run(self, module: nn.Module, tensors: Tensors, options: Options, *inputs: Any) -> Any:
        router, router_bias = self.router.read(tensors)
        (gate, up, down), keywords = self.layer.read(tensors)
        result = moe_block(
            inputs[0],
            router,
            gate,
            up,
            down,
            self.routing.top_k,
            router_bias=router_bias,
            logits_dtype=self.router.dtype,
            shared=None if self.shared is None else self.shared.read(tensors)[0],
            shared_gate=None if self.shared_gate is None else self.shared_gate.read(tensors)[0],
            **keywords,
            **self.routing.keywords(tensors),
            **self.around.keywords(tensors, inputs),
            **options.keywords,
        )
        return self.around.returned(result)
