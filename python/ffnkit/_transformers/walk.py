"""Walks a model, and chooses a plan for each of its modules."""

import contextlib
import re

from torch import Tensor, nn

from ffnkit._models.adopted import CompressedLinear, adopt, is_adopted, release
from ffnkit._models.blocks import Block
from ffnkit._models.dense import Linear, Mlp
from ffnkit._models.install import TAKEOVER, install, is_own_forward, uninstall
from ffnkit._models.packed import Options, QuantizedExperts, QuantizedLinear, share_permutations, weights_of
from ffnkit._models.plans import Plan
from ffnkit._models.projections import stored
from ffnkit._models.routers import Router
from ffnkit._models.symbols import NotEquivalent
from ffnkit._models.takeover import Takeover
from ffnkit._report import PatchReport
from ffnkit._transformers.experts import Experts, are_experts
from ffnkit._transformers.quantizing import check_format, quantize_model

_PACKED = (QuantizedLinear, QuantizedExperts)
_FEED_FORWARD_NAME = re.compile(r"mlp|ffn|feed_?forward|glu$|ActDense|Experts", re.IGNORECASE)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")


def _looks_like_feed_forward(module: nn.Module) -> bool:
    """Only decides whether a module that was left alone is worth a line in the report."""
    holds_another = any(_FEED_FORWARD_NAME.search(type(child).__name__) for child in module.children())
    return not holds_another and (
        bool(_FEED_FORWARD_NAME.search(type(module).__name__)) or hasattr(module, "down_proj")
    )


def _has_weight(module: nn.Module) -> bool:
    return isinstance(stored(module, "weight"), Tensor)


def _kind_for(module: nn.Module) -> type[Plan]:
    if are_experts(module):
        return Experts
    if isinstance(module, nn.Linear) or is_adopted(module):
        return Linear
    return Router if _has_weight(module) else Mlp


def _take(module: nn.Module, takeover: Takeover) -> str:
    description = takeover.describe(module)
    attributes = module.__dict__
    # accelerate's forward calls the one that it kept.
    if "forward" in attributes and not is_own_forward(module, attributes.get("_old_forward", module.forward)):
        raise NotEquivalent("something else has replaced its forward")
    install(module, takeover)
    return description


def _products_left_to_torch(name: str, block: nn.Module) -> dict[str, str]:
    """Beside invariant experts, a router that ffnkit does not run still makes the block depend on the batch."""
    return {
        f"{name}.{part}".removeprefix("."): f"{type(child).__name__}: it stays in torch, so it is not batch invariant"
        for part, child in block.named_children()
        if _has_weight(child) and TAKEOVER not in child.__dict__
    }


def _formats_in(module: nn.Module) -> str:
    formats = dict.fromkeys(weight.format for weight in weights_of(module))
    return f", in {' and '.join(formats)}" if formats else ""


def _describe_packed(module: nn.Module) -> str:
    """Its own forward is ffnkit's, so it needs no takeover, and has no calls to count."""
    operation = "moe" if isinstance(module, QuantizedExperts) else "linear"
    return f"{type(module).__name__} by ffnkit.{operation}{_formats_in(module)}"


def _take_layers(model: nn.Module, linears: bool, options: Options, report: PatchReport) -> None:
    fused: set[int] = set()
    for name, module in model.named_modules():
        share_permutations(module)
        if isinstance(module, (*_PACKED, CompressedLinear)):
            module.options = options
            if id(module) not in fused:
                report.replaced[name] = _describe_packed(module)
            continue
        kind = _kind_for(module)
        if (kind is Linear and not linears and not is_adopted(module)) or id(module) in fused:
            continue
        takeover = Takeover(kind, options)
        try:
            report.replaced[name] = f"{type(module).__name__} by {_take(module, takeover)}{_formats_in(module)}"
        except NotEquivalent as reason:
            if kind in (Linear, Experts) or _looks_like_feed_forward(module):
                report.skipped[name] = f"{type(module).__name__}: {reason}"
            continue
        report._outcomes[name] = takeover.outcomes
        report._in_training |= module.training
        if kind is Mlp:
            fused.update(map(id, takeover.modules_and_plan(module)[1]))


def _are_experts_on_ffnkit(module: nn.Module) -> bool:
    return isinstance(module, QuantizedExperts) or (are_experts(module) and TAKEOVER in module.__dict__)


def _join_routers_and_experts(model: nn.Module, options: Options, report: PatchReport) -> None:
    """The report has a line for each of the two already."""
    for name, module in model.named_modules():
        if not any(map(_are_experts_on_ffnkit, module.children())):
            continue
        with contextlib.suppress(NotEquivalent):
            _take(module, Takeover(Block, options))
        if options.batch_invariant:
            report.skipped.update(_products_left_to_torch(name, module))


def _remove_takeovers(model: nn.Module) -> int:
    removed = [uninstall(module) for module in model.modules()]
    release(model)
    return sum(takeover is not None and takeover.kind is not Block for takeover in removed)


def patch_model(model: nn.Module, linears: bool, options: Options, quantize: str | None = None) -> PatchReport:
    _check_model(model)
    if quantize is not None:
        check_format(quantize)
    _remove_takeovers(model)
    report = PatchReport(skipped=adopt(model))
    if quantize is not None:
        report.skipped.update(quantize_model(model, quantize))
    _take_layers(model, linears, options, report)
    _join_routers_and_experts(model, options, report)
    return report


def unpatch_model(model: nn.Module) -> int:
    _check_model(model)
    for name, module in model.named_modules():
        if isinstance(module, _PACKED):
            raise ValueError(
                f"model: {name or 'it'} is packed{_formats_in(module)}, and has no 16-bit weight to return to"
            )
    return _remove_takeovers(model)
