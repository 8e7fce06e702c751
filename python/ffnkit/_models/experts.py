"""transformers' experts_implementation="ffnkit", and how patch selects it."""

import inspect
import sys
import warnings
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from ffnkit._activation import Activation
from ffnkit._experts import moe
from ffnkit._models.gates import Gate, gate_of
from ffnkit._models.plain import PLAIN_TENSORS, can_run, has_attribute, has_global_hooks, weight_problem
from ffnkit._models.registration import EXPERTS_MODULE, NAME
from ffnkit._models.symbols import NotEquivalent

# patch leaves (the previous implementation, batch_invariant) on a module under this name.
_SELECTED = "_ffnkit_selected"
_FALLBACK = "grouped_mm"


def _layout_problem(module: Any) -> str | None:
    if not module.has_gate:
        return "it has no gate"
    if has_attribute(module, "has_post_expert_norm") and module.has_post_expert_norm:
        return "it normalises each expert's output"
    for name in ("gate_up_proj", "down_proj"):
        weight, bias = module._parameters.get(name), module._parameters.get(f"{name}_bias")
        if weight is None or (module.has_bias and bias is None):
            return f"it computes {name} or its bias"
        if problem := weight_problem(weight, bias):
            return f"{name} {problem}"
    return None


def _gate_or_warn(module: nn.Module) -> Gate | None:
    gate = gate_of(module)
    if not isinstance(gate, str):
        return gate
    if _SELECTED not in module.__dict__ and not torch.compiler.is_dynamo_compiling():  # patch has reported it
        warnings.warn(f"ffnkit leaves {type(module).__name__} to transformers: {gate}", stacklevel=1)
    return None


def _gate_and_up(both: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (both[:, 0::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)


def run(module: Any, x: Tensor, ids: Tensor, weights: Tensor, batch_invariant: bool) -> Tensor | None:
    """None if transformers has to do it."""
    if (
        _layout_problem(module)
        or has_global_hooks()
        or type(ids) not in PLAIN_TENSORS
        or type(weights) not in PLAIN_TENSORS
    ):
        return None
    parameters = module._parameters
    both, down = parameters["gate_up_proj"], parameters["down_proj"]
    biases = [parameters["gate_up_proj_bias"], parameters["down_proj_bias"]] if module.has_bias else [None, None]
    if (
        not can_run(x, [both, down], [weights, *biases])
        or down.dtype != x.dtype
        or (gate := _gate_or_warn(module)) is None
    ):
        return None
    if module.is_transposed:
        both, down = both.mT, down.mT
    gate_weight, up_weight = _gate_and_up(both, gate.interleaved)
    gate_bias, up_bias = (None, None) if biases[0] is None else _gate_and_up(biases[0], gate.interleaved)
    weights = weights if weights.dtype in (x.dtype, torch.float32) else weights.float()
    result: Tensor = moe(
        x,
        gate_weight,
        up_weight,
        down,
        ids,
        weights,
        activation=gate.activation,
        gate_bias=gate_bias,
        up_bias=up_bias,
        down_bias=biases[1],
        batch_invariant=batch_invariant,
    )
    return result


def _closure_of(module: nn.Module) -> Mapping[str, Any]:
    """What transformers' decorator gave the class's forward."""
    function = type(module).forward
    return inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}


def forward(module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    previous, batch_invariant = module.__dict__.get(_SELECTED, (None, False))
    result = run(module, hidden_states, top_k_index, top_k_weights, batch_invariant)
    if result is not None:
        return result
    functions = sys.modules[EXPERTS_MODULE].ALL_EXPERTS_FUNCTIONS
    fallback = (
        _closure_of(module)["original_forward"]
        if previous == "eager"
        else functions[_FALLBACK if previous in (None, NAME) else previous]
    )
    return cast(Tensor, fallback(module, hidden_states, top_k_index, top_k_weights))


def interface_of(module: nn.Module) -> object:
    """The table of implementations that the module's forward chooses from, if it is transformers' experts."""
    return _closure_of(module).get("experts_interface") if hasattr(module, "has_gate") else None


def is_selected(module: Any) -> bool:
    return _SELECTED in module.__dict__ and module.config._experts_implementation == NAME


def select(model: nn.Module, module: Any, batch_invariant: bool) -> str:
    """Selects ffnkit for the module's config, which other layers may share. Returns the activation, for the report."""
    sharers: list[Any] = [
        m for m in model.modules() if getattr(m, "config", None) is module.config and interface_of(m) is not None
    ]
    if any(interface_of(m) is not sys.modules[EXPERTS_MODULE].ALL_EXPERTS_FUNCTIONS for m in sharers):
        raise NotEquivalent("the model's experts have implementations of their own, as quantised ones do")
    if problem := _layout_problem(module):
        raise NotEquivalent(problem)
    if isinstance(gate := gate_of(module), str):
        raise NotEquivalent(gate)
    activation = gate.activation
    if _SELECTED not in module.__dict__:
        for sharer in sharers:
            sharer.__dict__[_SELECTED] = (module.config._experts_implementation, batch_invariant)
        module.config._experts_implementation_internal = NAME
    return activation.function if activation == Activation(activation.function) else f"a clamped {activation.function}"


def deselect(model: nn.Module) -> int:
    """Returns the number of layers that were running on ffnkit."""
    selected: list[Any] = [module for module in model.modules() if _SELECTED in module.__dict__]
    count = sum(not _layout_problem(module) and _gate_or_warn(module) is not None for module in selected)
    for module in selected:
        previous, _ = module.__dict__.pop(_SELECTED)
        if module.config._experts_implementation == NAME:
            module.config._experts_implementation_internal = previous
    return count
