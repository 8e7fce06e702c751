"""The plan for a module that only passes its router's choices to its experts, both of which ffnkit runs.

It gives the bits of calling the two, without the host's time for the calls and the reshaping around them.
"""

from typing import Any

import torch

from ffnkit._models.install import TAKEOVER, has_our_forward
from ffnkit._models.packed import Options
from ffnkit._models.plans import Modules, Plan, Tensors
from ffnkit._models.routers import Router
from ffnkit._models.symbols import INPUT, SIZES, NotEquivalent, Symbol
from ffnkit._models.tracer import Tracer


class Block(Plan):
    def __init__(self, tracer: Tracer) -> None:
        result = tracer.trace_forward(Symbol(INPUT))
        if len(tracer.other_layers) != 2 or tracer.projections or tracer.tensors_read:
            raise NotEquivalent("its forward is not a router and then experts")
        (router, self.router), (experts, self.experts) = tracer.other_layers.items()
        rows = ("reshape", INPUT, -1, SIZES[-1])
        weights, ids = (("result", ("call", router, rows), index) for index in (1, 2))
        if result != ("reshape", ("call", experts, rows, ids, weights), *SIZES):
            raise NotEquivalent("its forward is not a router and then experts")
        children = [tracer.modules[self.router], tracer.modules[self.experts]]
        if not all(TAKEOVER in child.__dict__ and has_our_forward(child) for child in children):
            raise NotEquivalent("ffnkit does not run both its router and its experts")
        if children[0].__dict__[TAKEOVER].kind is not Router:
            raise NotEquivalent("its first child is no router")

    def weights(self, modules: Modules) -> Tensors:
        return {}

    def run(self, modules: Modules, weights: Tensors, options: Options, *inputs: Any) -> Any:
        x, router, experts = inputs[0], modules[self.router], modules[self.experts]
        routing, mixing = router.__dict__.get(TAKEOVER), experts.__dict__.get(TAKEOVER)
        if routing is None or mixing is None:
            return "a child has been unpatched"
        compiling = torch.compiler.is_dynamo_compiling()
        ready = routing.prepare(router, inputs, compiling)
        if isinstance(ready, str) or x.shape[2:] != (ready.plan.columns,):
            return "its router must be called"
        _, shares, ids = ready.plan.choose(x, ready.weights, options)
        ready = mixing.prepare(experts, (x, ids, shares), compiling)
        if isinstance(ready, str) or ready.hooks:
            return "its experts must be called"
        result = ready.plan.run(ready.modules, ready.weights, options, x, ids, shares)
        routing.count(None, compiling)
        mixing.count(None, compiling)
        return result
