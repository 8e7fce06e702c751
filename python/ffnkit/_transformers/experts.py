"""The plan for transformers' experts.

Their forward only chooses among implementations that all mean the same, given a few flags and the class's
_apply_gate. The flags do not describe the gate, and several models override it, so it is traced.
"""

import dis
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ffnkit._experts import moe
from ffnkit._models.conditions import weights_problem
from ffnkit._models.gates import match_gate
from ffnkit._models.install import forward_owner
from ffnkit._models.packed import Options
from ffnkit._models.plans import Modules, Plan, Tensors
from ffnkit._models.projections import stored
from ffnkit._models.routers import count_problem
from ffnkit._models.symbols import INPUT, NotEquivalent, Symbol
from ffnkit._models.tracer import Tracer, origin
from ffnkit._transformers import activations  # noqa: F401

MODULE = "transformers.integrations.moe"
NAME = "ffnkit"  # as an experts_implementation


def _closure_of(module: nn.Module) -> Mapping[str, Any]:
    """What transformers' decorator gave the class's forward. Empty if it has another."""
    forward = forward_owner(module).forward
    return inspect.getclosurevars(forward).nonlocals if origin(forward).startswith(f"{MODULE}.") else {}


def are_experts(module: nn.Module) -> bool:
    return "has_gate" in module.__dict__ and hasattr(module, "_apply_gate")


def eager_forward(module: nn.Module) -> Callable[..., Any] | None:
    return _closure_of(module).get("original_forward")


def asks_for_float32(forward: Callable[..., Any] | None) -> bool:
    """Whether it names a wider type other than to make a sum in, which ffnkit does too."""
    if not inspect.isfunction(forward):
        return False
    names = [(step.argval, step.positions and step.positions.lineno) for step in dis.get_instructions(forward)]
    sums = {line for name, line in names if name in ("zeros", "zeros_like")}
    return any(name in ("float", "float32", "double", "float64") and line not in sums for name, line in names)


class Experts(Plan):
    inputs = 3  # x, ids and their weights

    def __init__(self, tracer: Tracer) -> None:
        module = tracer.modules[0]
        tracer.shared(forward_owner(module), "forward")
        self.implementations = sys.modules[MODULE].ALL_EXPERTS_FUNCTIONS
        if not (closure := _closure_of(module)):
            raise NotEquivalent("its class's forward has been replaced")
        if closure["experts_interface"] is not self.implementations:
            raise NotEquivalent("it has implementations of its own, as quantised experts do")
        if origin(tracer.shared(nn.functional, "linear")) != "torch._C._nn.linear":
            raise NotEquivalent("its eager forward calls a linear that has been replaced")
        if not tracer.setting(0, "has_gate"):
            raise NotEquivalent("it has no gate")
        if hasattr(module, "has_post_expert_norm") and tracer.setting(0, "has_post_expert_norm"):
            raise NotEquivalent("it normalises each expert's output")

        method = tracer.setting(0, "_apply_gate")
        if getattr(method, "__self__", None) is not module:
            raise NotEquivalent("its gate has been replaced")
        form = match_gate(tracer.trace("gate", method.__func__, Symbol(INPUT)))
        if form.split is None or form.gate != INPUT or tracer.tensors_read or tracer.projections or tracer.other_layers:
            raise NotEquivalent("its gate is not activation(gate) * up")

        self.activation, self.split = form.argument(), form.split
        self.description = f"ffnkit.moe with {form.describe()}"
        self.is_transposed = tracer.setting(0, "is_transposed")
        biases = ("gate_up_proj_bias", "down_proj_bias") if tracer.setting(0, "has_bias") else ()
        self.names = ("gate_up_proj", "down_proj", *biases)
        self.stock = {name: f for name, f in self.implementations.items() if origin(f).startswith("transformers.")}
        self.asks_for_float32 = asks_for_float32(closure["original_forward"])

    def weights(self, modules: Modules) -> Tensors:
        return {name: stored(modules[0], name) for name in self.names}

    def module_problem(self, module: Any, x: Tensor) -> str | None:
        """generate() changes the implementation as it goes, so that is no fact of the plan."""
        chosen = module.config._experts_implementation
        if chosen in (None, "eager", NAME):
            return "it asks for float32 arithmetic" if self.asks_for_float32 and x.dtype is not torch.float32 else None
        if chosen in self.stock and self.implementations[chosen] is self.stock[chosen]:
            return None
        return f"another library implements {chosen}"

    def weights_problem(self, like: Tensor, weights: Tensors) -> str | None:
        return weights_problem(like, weights) or count_problem(weights["down_proj"])

    def run(self, modules: Modules, weights: Tensors, options: Options, *inputs: Any) -> Any:
        x, ids, shares = inputs
        both, down, both_biases = weights["gate_up_proj"], weights["down_proj"], weights.get("gate_up_proj_bias")
        if self.is_transposed:
            both, down = both.mT, down.mT
        gate, up = self.split.gate_and_up(both, 1)
        gate_bias, up_bias = (None, None) if both_biases is None else self.split.gate_and_up(both_biases, 1)
        return moe(
            x,
            gate,
            up,
            down,
            ids,
            shares if shares.dtype in (x.dtype, torch.float32) else shares.float(),
            activation=self.activation,
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=weights.get("down_proj_bias"),
            batch_invariant=options.batch_invariant,
        )
