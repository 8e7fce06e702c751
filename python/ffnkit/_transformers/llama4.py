"""The plan for Llama 4's block of experts, which is known by name.

Its forward runs every expert on every token, times a score that is zero unless the expert was chosen. An input of
zeros gives zeros, so this runs only the chosen ones.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ffnkit._experts import moe
from ffnkit._models.expressions import INPUT, Tensors
from ffnkit._models.layers import Layer, match_layer
from ffnkit._models.packed import Options
from ffnkit._models.plans import Plan
from ffnkit._models.sandbox import origin
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._models.symbols import Symbol, matrix_of, operand_of
from ffnkit._models.tracer import Tracer, blaming
from ffnkit._operations import linear, mlp
from ffnkit._transformers.experts import read_matrix, trace_gate

_HOME = "transformers.models.llama4.modeling_llama4"
# Every name that each forward uses. One that a later version has rewritten is unlikely to have the same.
_FORWARDS = {
    "Llama4TextMoe": "add_ experts hidden_dim repeat reshape router shape shared_expert sum transpose",
    "Llama4Router": "dtype float forward full_like functional nn scatter_ sigmoid super to top_k topk torch",
    "Llama4TextExperts": "act_fn bmm chunk down_proj gate_up_proj hidden_size shape torch view",
}


def is_llama4_block(module: nn.Module) -> bool:
    return any((cls.__module__, cls.__name__) == (_HOME, "Llama4TextMoe") for cls in type(module).__mro__)


def _check_forward(tracer: Tracer, index: int, class_name: str) -> None:
    forward = tracer.forward_of(index)
    is_its_own = origin(forward) == f"{_HOME}.{class_name}.forward"
    if not is_its_own or sorted(forward.__code__.co_names) != _FORWARDS[class_name].split():
        raise NotEquivalent(
            f"{tracer.paths[index] or 'it'} has another forward than the {class_name} that ffnkit knows"
        )


class Llama4Block(Plan):
    def __init__(self, tracer: Tracer) -> None:
        x, module = tracer.inputs()[0], tracer.proxy(0)
        router, experts = tracer.child(0, "router"), tracer.child(0, "experts")
        for index, class_name in zip((0, router, experts), _FORWARDS, strict=True):
            _check_forward(tracer, index, class_name)
        tracer.check_projection("router", nn.Linear)

        def gate(both: Symbol) -> Any:
            first, second = both.chunk(2, -1)
            return second * module.experts.act_fn(first)

        form = trace_gate(x, gate, is_split=True)
        both, down = (read_matrix(tracer, experts, name, x, True)[0] for name in ("gate_up_proj", "down_proj"))
        self.layer = Layer(None, both, down, form.activation, form.split)
        with blaming("its forward"):
            self.router = matrix_of(module.router.weight, x)[0]._replace(bias=tracer.optional(router, "bias"))
            self.top_k, shared = module.router.top_k, operand_of(module.shared_expert(x))
        self.shared, shared_x, multiplier = match_layer(shared, x.dtype)
        if shared_x != INPUT or multiplier != 1:
            raise NotEquivalent("its shared expert has a norm or a multiplier")
        self.description = f"ffnkit.moe with {self.layer.describe()}, and its shared expert by ffnkit.mlp"

    def run(self, module: nn.Module, tensors: Tensors, options: Options, *inputs: Any) -> tuple[Tensor, Tensor]:
        x = inputs[0].reshape(-1, inputs[0].shape[-1])
        logits = linear(x, *self.router.read(tensors), batch_invariant=options.batch_invariant)
        best, ids = logits.topk(self.top_k)
        scaled = x[:, None] * best.float().sigmoid().to(x.dtype)[..., None]  # a token for each choice
        (gate, up, down), keywords = self.layer.read(tensors)
        routed = moe(
            scaled, gate, up, down, ids[..., None], torch.ones_like(best)[..., None], **keywords, **options.keywords
        )
        (gate, up, down), keywords = self.shared.read(tensors)
        return mlp(x, gate, up, down, residual=routed.sum(1), **keywords, **options.keywords), logits
