"""What transformers' experts compute.

Their forward only chooses among implementations that all mean the same, given a few flags and the class's
_apply_gate. The flags do not describe the gate, and several models override it, so it is traced.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ffnkit._models.experts import check_count, mixture
from ffnkit._models.expressions import Matrix
from ffnkit._models.gates import Gate, match_gate
from ffnkit._models.install import forward_owner
from ffnkit._models.layers import Layer
from ffnkit._models.sandbox import origin
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._models.symbols import Symbol, derived, operand_of
from ffnkit._models.tracer import KNOWN_MODULES, Tracer, blaming, explained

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


def _implementation_problem(stock: dict[str, Any], wants_float32: bool, module: Any, x: Tensor) -> str | None:
    """generate() changes the implementation as it goes, so that is no fact of the plan."""
    chosen = module.config._experts_implementation
    if chosen in (None, "eager", NAME):
        return "it asks for float32 arithmetic" if wants_float32 and x.dtype is not torch.float32 else None
    if chosen in stock and sys.modules[MODULE].ALL_EXPERTS_FUNCTIONS[chosen] is stock[chosen]:
        return None
    return f"another library implements {chosen}"


def _check_forward(tracer: Tracer, index: int) -> None:
    module, implementations = tracer.modules[index], sys.modules[MODULE].ALL_EXPERTS_FUNCTIONS
    tracer.forward_of(index)
    if not (closure := _closure_of(module)):
        raise NotEquivalent("its class's forward has been replaced")
    if closure["experts_interface"] is not implementations:
        raise NotEquivalent("it has implementations of its own, as quantised experts do")
    if origin(tracer.shared(nn.functional, "linear")) != "torch._C._nn.linear":
        raise NotEquivalent("its eager forward calls a linear that has been replaced")
    if hasattr(module, "has_post_expert_norm") and tracer.setting(index, "has_post_expert_norm"):
        raise NotEquivalent("it normalises each expert's output")
    stock = {
        name: function for name, function in implementations.items() if origin(function).startswith("transformers.")
    }
    check = functools.partial(_implementation_problem, stock, asks_for_float32(closure["original_forward"]))
    tracer.facts.checks.append((index, check))


def trace_gate(x: Symbol, gate: Callable[[Symbol], Symbol], is_split: bool) -> Gate:
    """Of what is applied to the first product."""
    product = ("product",)
    with blaming("its gate"):
        result = operand_of(gate(derived(x, product, None)))
    form = match_gate(result)
    if form.multiplier != 1:
        raise NotEquivalent("its gate has an extra multiplier")
    if form.gate != product or (form.split is not None) != is_split or (form.up is not None) != is_split:
        raise NotEquivalent("its gate is not activation(gate) * up")
    return form


def read_matrix(tracer: Tracer, index: int, name: str, x: Symbol, is_transposed: bool) -> tuple[Matrix, int | None]:
    """A stack of weights, and the outputs of each."""
    holding, weight = tracer.held(index, name)
    outputs = None
    if isinstance(weight, Tensor):
        if weight.dtype is not x.dtype:
            raise NotEquivalent(f"{holding.name} is {weight.dtype}, unlike the input, which is {x.dtype}")
        check_count(weight.shape[0])
        outputs = weight.shape[-1 if is_transposed else -2]
    return Matrix(holding.name, x.dtype, holding.dtype, is_transposed), outputs


def _trace(tracer: Tracer, index: int, hidden_states: Symbol, top_k_index: Symbol, top_k_weights: Symbol) -> Symbol:
    with explained(tracer.paths[index]):
        _check_forward(tracer, index)
        has_gate, module = tracer.setting(index, "has_gate"), tracer.proxy(index)
        form = trace_gate(
            hidden_states, lambda both: (module._apply_gate if has_gate else module.act_fn)(both), has_gate
        )
        matrices = []
        for name in ("gate_up_proj" if has_gate else "up_proj", "down_proj"):
            matrix, outputs = read_matrix(tracer, index, name, hidden_states, tracer.setting(index, "is_transposed"))
            bias = tracer.held(index, f"{name}_bias")[0].name if tracer.setting(index, "has_bias") else None
            matrices.append(matrix._replace(bias=bias))
    layer = Layer(None, matrices[0], matrices[1], form.activation, form.split)
    return mixture(layer, outputs, hidden_states, top_k_index, top_k_weights)


KNOWN_MODULES.append((are_experts, _trace))
