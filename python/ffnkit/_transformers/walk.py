"""Walks a model, and chooses a plan for each of its modules."""

import itertools
import re
from collections.abc import Iterator

from torch import Tensor, nn

from ffnkit._models.adopted import CompressedLinear, adopt, is_adopted, release
from ffnkit._models.alignment import align
from ffnkit._models.install import install, is_own_forward, uninstall
from ffnkit._models.packed import Options, QuantizedExperts, QuantizedLinear, share_permutations, weights_of
from ffnkit._models.projections import stored
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._models.takeover import Takeover, Traces
from ffnkit._report import PatchReport
from ffnkit._transformers.experts import are_experts
from ffnkit._transformers.planner import plan
from ffnkit._transformers.quantizing import check_format, quantize_model

_PACKED = (QuantizedLinear, QuantizedExperts)
_FEED_FORWARD_NAME = re.compile(r"mlp|ffn|feed_?forward|glu$|ActDense|Experts", re.IGNORECASE)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")


def _has_weight(module: nn.Module) -> bool:
    return isinstance(stored(module, "weight"), Tensor)


def _deserves_a_reason(module: nn.Module, linears: bool) -> bool:
    """Only decides whether a module that was left alone gets a line in the report."""
    if isinstance(module, nn.Linear) or is_adopted(module):
        return linears or is_adopted(module)
    holds_another = any(_FEED_FORWARD_NAME.search(type(child).__name__) for child in module.children())
    is_named_so = bool(_FEED_FORWARD_NAME.search(type(module).__name__)) or hasattr(module, "down_proj")
    return are_experts(module) or (is_named_so and (not holds_another or _has_products(module)))


def _has_products(module: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))


def _tensors_of(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def _formats_in(module: nn.Module) -> str:
    formats = dict.fromkeys(weight.format for weight in weights_of(module))
    return f", in {' and '.join(formats)}" if formats else ""


def _describe_packed(module: nn.Module) -> str:
    """Its own forward is ffnkit's, so it needs no takeover, and has no calls to count."""
    operation = "moe" if isinstance(module, QuantizedExperts) else "linear"
    return f"{type(module).__name__} by ffnkit.{operation}{_formats_in(module)}"


class _Walk:
    """A layer within one that is fused gets a takeover too, for the calls that fall back. A projection does not."""

    def __init__(self, linears: bool, options: Options, report: PatchReport) -> None:
        self.linears, self.options, self.report = linears, options, report
        self.fused: set[int] = set()
        self.routers: set[int] = set()
        self.traces: dict[object, Traces] = {}  # by class and shapes
        self.takeovers: list[Takeover] = []

    def visit(self, name: str, module: nn.Module) -> None:
        share_permutations(module)
        if any(isinstance(child, QuantizedExperts) or are_experts(child) for child in module.children()):
            self.routers.update(id(child) for child in module.children() if _has_weight(child))
        if isinstance(module, (*_PACKED, CompressedLinear)):
            module.options = self.options
            if id(module) not in self.fused or isinstance(module, QuantizedExperts):
                self.report.replaced[name] = _describe_packed(module)
        elif any(True for _ in _tensors_of(module)) or is_adopted(module):
            try:
                self._take(name, module)
            except NotEquivalent as reason:
                self._leave(name, module, str(reason))

    def _take(self, name: str, module: nn.Module) -> None:
        shapes = tuple(tensor.shape for tensor in _tensors_of(module) if not nn.parameter.is_lazy(tensor))
        takeover = Takeover(plan, self.options, self.traces.setdefault((id(type(module)), shapes), {}))
        ready, attributes = takeover.examine(module), module.__dict__
        if ready.plan.is_projection and id(module) in self.fused:
            return
        if ready.plan.is_projection and not self.linears and not is_adopted(module):
            self._leave(name, module, None)
            return
        # accelerate's forward calls the one that it kept.
        if "forward" in attributes and not is_own_forward(module, attributes.get("_old_forward", module.forward)):
            raise NotEquivalent("something else has replaced its forward")
        install(module, takeover)
        self.takeovers.append(takeover)
        self.fused.update(map(id, ready.modules[1:]))
        self.report.replaced[name] = f"{type(module).__name__} by {ready.plan.description}{_formats_in(module)}"
        self.report._outcomes[name] = takeover.outcomes
        self.report._in_training |= module.training

    def _leave(self, name: str, module: nn.Module, reason: str | None) -> None:
        if id(module) in self.fused:
            return
        if id(module) in self.routers and self.options.batch_invariant:
            reason = "it stays in torch, so it is not batch invariant"
        elif not _deserves_a_reason(module, self.linears) and not (id(module) in self.routers and reason):
            return
        if reason:
            self.report.skipped[name] = f"{type(module).__name__}: {reason}"


def _remove_takeovers(model: nn.Module) -> int:
    removed = [uninstall(module) for module in model.modules()]
    release(model)
    return sum(takeover is not None for takeover in removed)


def patch_model(model: nn.Module, linears: bool, options: Options, quantize: str | None = None) -> PatchReport:
    _check_model(model)
    if quantize is not None:
        check_format(quantize)
    _remove_takeovers(model)
    for tensor in _tensors_of(model):
        align(tensor)
    report = PatchReport(skipped=adopt(model))
    if quantize is not None:
        report.skipped.update(quantize_model(model, quantize))
    walk = _Walk(linears, options, report)
    for name, module in model.named_modules():
        walk.visit(name, module)
    for takeover in walk.takeovers:  # they were traced before their children changed class
        takeover.forget()
    return report


def unpatch_model(model: nn.Module) -> int:
    _check_model(model)
    for name, module in model.named_modules():
        if isinstance(module, _PACKED):
            raise ValueError(
                f"model: {name or 'it'} is packed{_formats_in(module)}, and has no 16-bit weight to return to"
            )
    return _remove_takeovers(model)
