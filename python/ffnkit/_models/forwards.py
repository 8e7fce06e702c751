"""The forwards that patch installs.

Each is an attribute of its module and reads the weights anew on every call, so it follows .to(), load_state_dict,
deepcopy and pickle. Anything that it cannot show to be equivalent goes to the class's own forward.
"""

from types import CodeType
from typing import Any

from torch import Tensor, nn

from ffnkit._experts import route
from ffnkit._models import experts
from ffnkit._models.blocks import BlockLayout
from ffnkit._models.plain import (
    activation_name,
    call_problem,
    can_run,
    has_global_hooks,
    linear_problem,
    weight_problem,
)
from ffnkit._models.recognize import GatedLayout
from ffnkit._models.routers import RouterLayout
from ffnkit._operations import gated_linear, linear, mlp


def _can_run(x: object, layers: tuple[Any, ...]) -> bool:
    return can_run(
        x, [layer._parameters["weight"] for layer in layers], [layer._parameters["bias"] for layer in layers]
    )


class Forward:
    from_ffnkit = True

    def __init__(self, module: nn.Module, batch_invariant: bool) -> None:
        self.module, self.batch_invariant = module, batch_invariant

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.run(arguments[0]) if len(arguments) == 1 and not keywords else None
        return type(self.module).forward(self.module, *arguments, **keywords) if result is None else result

    @property
    def __code__(self) -> CodeType:
        """torch.export expects the root's forward to have it."""
        return type(self.module).forward.__code__

    def run(self, x: Any) -> Any:
        """None if the original forward has to do it."""
        raise NotImplementedError


class LinearForward(Forward):
    def run(self, x: Any) -> Tensor | None:
        if linear_problem(self.module) or not _can_run(x, (self.module,)):
            return None
        parameters: dict[str, Any] = self.module._parameters
        result: Tensor = linear(x, parameters["weight"], parameters["bias"], batch_invariant=self.batch_invariant)
        return result


class RouterForward(Forward):
    """Two launches for six, which counts where the host's time limits decoding."""

    def __init__(self, module: nn.Module, batch_invariant: bool, layout: RouterLayout) -> None:
        super().__init__(module, batch_invariant)
        self.layout = layout

    def choose(self, x: Any, dimensions: int) -> tuple[Tensor, Tensor, Tensor] | None:
        """The logits, float32 weights and ids."""
        layout, weight = self.layout, self.module._parameters.get("weight")
        if weight is None or weight_problem(weight, None) or not can_run(x, [weight], []):
            return None
        if x.shape[dimensions - 1 :] != (layout.columns,):
            return None
        if any(getattr(self.module, name) != was for name, was in layout.settings):
            return None
        logits: Tensor = linear(x, weight, batch_invariant=self.batch_invariant)
        return logits, *route(logits, layout.top_k, renormalize=layout.renormalize)

    def run(self, x: Any) -> tuple[Tensor, Tensor, Tensor] | None:
        if (chosen := self.choose(x, 2)) is None:
            return None
        logits, weights, ids = chosen
        return logits, weights.to(logits.dtype) if self.layout.casts else weights, ids


class BlockForward(Forward):
    """A router and its experts, without the host's time for calling them, reshaping and casting."""

    def __init__(self, module: nn.Module, batch_invariant: bool, layout: BlockLayout) -> None:
        super().__init__(module, batch_invariant)
        self.layout = layout
        self.experts_class = type(module._modules[layout.experts])

    def is_ready(self) -> bool:
        """Whether both children, as they are now, would run on ffnkit and do nothing else."""
        children: dict[str, Any] = self.module._modules
        router, layer = children[self.layout.router], children[self.layout.experts]
        return (
            isinstance(router.__dict__.get("forward"), RouterForward)
            and not (call_problem(router) or call_problem(layer))
            and type(layer) is self.experts_class
            and experts.is_selected(layer)
        )

    def run(self, x: Any) -> Tensor | None:
        children: dict[str, Any] = self.module._modules
        if self.module.training or not self.is_ready():
            return None
        if (chosen := children[self.layout.router].forward.choose(x, 3)) is None:
            return None
        _, weights, ids = chosen
        return experts.run(children[self.layout.experts], x, ids, weights, self.batch_invariant)


class GatedForward(Forward):
    def __init__(self, module: nn.Module, batch_invariant: bool, layout: GatedLayout) -> None:
        super().__init__(module, batch_invariant)
        self.layout = layout
        self.linears = tuple(dict.fromkeys((layout.gate, layout.up, layout.down)))
        self.other_classes = {name: type(module._modules[name]) for name in (layout.activation, *layout.dropouts)}

    def problem(self) -> str | None:
        """What, in the children as they are now, rules ffnkit out."""
        children: dict[str, Any] = self.module._modules
        for name in self.linears:
            if problem := linear_problem(children[name]) or call_problem(children[name]):
                return f"{name} {problem}"
        for name, known_class in self.other_classes.items():
            if (
                problem := "has been replaced"
                if type(children[name]) is not known_class
                else call_problem(children[name])
            ):
                return f"{name} {problem}"
        return None

    def run(self, x: Any) -> Tensor | None:
        layout = self.layout
        children: dict[str, Any] = self.module._modules
        layers = (children[layout.gate], children[layout.up], children[layout.down])
        if has_global_hooks() or self.problem() or not _can_run(x, layers):
            return None
        if any(children[name].training and getattr(children[name], "p", 0) for name in layout.dropouts):
            return None

        gate, up, down = (layer._parameters["weight"] for layer in layers)
        gate_bias, up_bias, down_bias = (layer._parameters["bias"] for layer in layers)
        if up.dtype != x.dtype or (down.dtype != x.dtype and not layout.casts):
            return None
        if layout.gate_half is not None:
            gate, up = _halves(gate, layout.gate_half)
            if gate_bias is not None:
                gate_bias, up_bias = _halves(gate_bias, layout.gate_half)
        options: dict[str, Any] = {
            "activation": activation_name(children[layout.activation]),
            "gate_bias": gate_bias,
            "up_bias": up_bias,
            "batch_invariant": self.batch_invariant,
        }

        if down.dtype == x.dtype:
            result: Tensor = mlp(x, gate, up, down, down_bias=down_bias, **options)
        else:
            hidden = gated_linear(x, gate, up, **options)
            result = linear(hidden.to(down.dtype), down, down_bias, batch_invariant=self.batch_invariant)
        return result


def _halves(both: Tensor, first: int) -> tuple[Tensor, Tensor]:
    halves = both.chunk(2)
    return halves[first], halves[1 - first]
