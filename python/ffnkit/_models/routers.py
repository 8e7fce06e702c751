"""The plan for a softmax router, as in Mixtral, Qwen and OLMoE. It is two launches for six."""

from typing import Any

from torch import Tensor

from ffnkit._experts import route
from ffnkit._models.conditions import weights_problem
from ffnkit._models.packed import Options
from ffnkit._models.plans import Modules, Plan, Tensors
from ffnkit._models.projections import stored
from ffnkit._models.symbols import INPUT, NotEquivalent, Symbol
from ffnkit._models.tracer import Tracer
from ffnkit._native import FFN_MAX_EXPERTS
from ffnkit._operations import linear


def count_problem(weight: Tensor) -> str | None:
    """Of a weight with one entry for each expert."""
    count = weight.shape[0]
    return None if 0 < count <= FFN_MAX_EXPERTS else f"it has {count} experts, and ffnkit takes 1 to {FFN_MAX_EXPERTS}"


class Router(Plan):
    """The forward returns the logits, the chosen experts' weights and their ids, for its input as rows."""

    description = "ffnkit.route"

    def __init__(self, tracer: Tracer) -> None:
        match tracer.trace_forward(Symbol(INPUT)):
            case ("tuple", logits, weights, ("ids", scores, int() as top_k, -1)) if (
                tracer.tensors_read == {"weight"} and not tracer.projections and not tracer.other_layers
            ):
                self.top_k = top_k
            case _:
                raise NotEquivalent("its forward is not the top-k of a softmax")
        match logits:
            case ("linear", ("reshape", ("input",), -1, int() as columns), ("parameter", "weight"), None) if scores == (
                "softmax",
                ("to", logits, "float32"),
                -1,
            ):
                self.columns = columns
            case _:
                raise NotEquivalent("its forward is not the top-k of a softmax")

        self.casts = weights[0] == "to" and weights[2] == "input"  # from float32 to the dtype of the logits
        best = ("best", scores, top_k, -1)
        chosen = weights[1] if self.casts else weights
        self.renormalize = chosen == ("divide", best, ("sum", best, -1, True))
        if chosen != best and not self.renormalize:
            raise NotEquivalent("its weights are not the chosen scores")

    def weights(self, modules: Modules) -> Tensors:
        return {"weight": stored(modules[0], "weight")}

    def weights_problem(self, like: Tensor, weights: Tensors) -> str | None:
        return weights_problem(like, weights) or count_problem(weights["weight"])

    def choose(self, x: Tensor, weights: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor]:
        """The forward's results, with the leading dimensions of x."""
        logits = linear(x, weights["weight"], batch_invariant=options.batch_invariant)
        shares, ids = route(logits, self.top_k, renormalize=self.renormalize)
        return logits, shares.to(logits.dtype) if self.casts else shares, ids

    def run(self, modules: Modules, weights: Tensors, options: Options, *inputs: Any) -> Any:
        x = inputs[0]
        is_rows = x.shape[1:] == (self.columns,)
        return self.choose(x if is_rows else x.reshape(-1, self.columns), weights, options)
