"""Walks a model, and installs or removes ffnkit's forwards."""

import contextlib
import re

from torch import nn

from ffnkit._models import experts
from ffnkit._models.blocks import recognize_block
from ffnkit._models.forwards import BlockForward, Forward, GatedForward, LinearForward, RouterForward
from ffnkit._models.plain import activation_name, linear_problem, weight_problem
from ffnkit._models.recognize import recognize
from ffnkit._models.routers import recognize_router
from ffnkit._models.symbols import NotEquivalent

_FEED_FORWARD_NAME = re.compile(r"mlp|ffn|feed_?forward|ActDense|Experts", re.IGNORECASE)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")


def _check_own_forward(module: nn.Module) -> None:
    if "forward" in module.__dict__ and not isinstance(module.forward, Forward):
        raise NotEquivalent("something else has replaced its forward, as offloading does")


def _looks_like_feed_forward(module: nn.Module) -> bool:
    """Only decides whether a module that was left alone is worth a line in the report."""
    holds_another = any(_FEED_FORWARD_NAME.search(type(child).__name__) for child in module.children())
    return not holds_another and (
        bool(_FEED_FORWARD_NAME.search(type(module).__name__)) or hasattr(module, "down_proj")
    )


def _gated_forward(module: nn.Module, batch_invariant: bool) -> GatedForward:
    forward = GatedForward(module, batch_invariant, recognize(module))
    _check_own_forward(module)
    if problem := forward.problem():
        raise NotEquivalent(problem)
    return forward


def _linear_forward(module: nn.Module, batch_invariant: bool) -> LinearForward:
    _check_own_forward(module)
    if problem := linear_problem(module):
        raise NotEquivalent(f"it {problem}")
    return LinearForward(module, batch_invariant)


def _router_forward(module: nn.Module, batch_invariant: bool) -> RouterForward:
    _check_own_forward(module)
    layout, weight = recognize_router(module), module.get_parameter("weight")
    if problem := weight_problem(weight, None):
        raise NotEquivalent(f"it {problem}")
    return RouterForward(module, batch_invariant, layout)


def _join_router_and_experts(module: nn.Module, batch_invariant: bool) -> None:
    """The report has a line for each of the two already."""
    with contextlib.suppress(NotEquivalent):
        _check_own_forward(module)
        forward = BlockForward(module, batch_invariant, recognize_block(module))
        if forward.is_ready():
            module.__dict__["forward"] = forward


def _products_left_to_torch(name: str, block: nn.Module) -> dict[str, str]:
    """Beside invariant experts, a router that ffnkit does not run still makes the block depend on the batch."""
    return {
        f"{name}.{part}".removeprefix("."): f"{type(child).__name__}: it stays in torch, so it is not batch invariant"
        for part, child in block.named_children()
        if child._parameters.get("weight") is not None and not isinstance(child.__dict__.get("forward"), Forward)
    }


def install(
    model: nn.Module, linears: bool, batch_invariant: bool, replaced: dict[str, str], skipped: dict[str, str]
) -> None:
    _check_model(model)
    uninstall(model)
    fused: set[nn.Module] = set()
    for name, module in model.named_modules():
        if experts.interface_of(module) is not None:
            try:
                replaced[name] = (
                    f"{type(module).__name__} by ffnkit.moe with {experts.select(model, module, batch_invariant)}"
                )
            except NotEquivalent as reason:
                skipped[name] = f"{type(module).__name__}: {reason}"
            continue
        is_linear = isinstance(module, nn.Linear)
        if (is_linear and not linears) or module in fused:
            continue
        has_weight = module._parameters.get("weight") is not None
        make = _linear_forward if is_linear else _router_forward if has_weight else _gated_forward
        try:
            forward = make(module, batch_invariant)
        except NotEquivalent as reason:
            if is_linear or _looks_like_feed_forward(module):
                skipped[name] = f"{type(module).__name__}: {reason}"
            continue
        module.__dict__["forward"] = forward
        replaced[name] = f"{type(module).__name__} by ffnkit.{'linear' if is_linear else 'route'}"
        if isinstance(forward, GatedForward):
            fused.update(module.get_submodule(child) for child in forward.linears)
            activation = activation_name(module.get_submodule(forward.layout.activation))
            replaced[name] = f"{type(module).__name__} by ffnkit.mlp with {activation}"
    for name, module in model.named_modules():
        if any(experts.is_selected(child) for child in module.children()):
            _join_router_and_experts(module, batch_invariant)
            if batch_invariant:
                skipped.update(_products_left_to_torch(name, module))


def uninstall(model: nn.Module) -> int:
    _check_model(model)
    patched = [module for module in model.modules() if isinstance(module.__dict__.get("forward"), Forward)]
    forwards = [module.__dict__.pop("forward") for module in patched]
    return sum(not isinstance(forward, BlockForward) for forward in forwards) + experts.deselect(model)
