"""Matches a choice of experts against `route`, and has the plan for a module that only makes that choice."""

from typing import Any, NamedTuple

import torch
from torch import nn

from ffnkit._experts import route
from ffnkit._models.expressions import Matrix, Tensors, factors, is_number
from ffnkit._models.layers import check_dtype
from ffnkit._models.norms import match_input
from ffnkit._models.packed import Options
from ffnkit._models.plans import Plan
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._models.symbols import Value
from ffnkit._operations import linear

_EPSILON = 1e-20  # that route adds to a sum of weights
_OTHER_FORM = "its choice of experts is not one that ffnkit.route makes"


class Routing(NamedTuple):
    logits: Any  # a projection
    top_k: int
    options: dict[str, Any]  # route's
    bias: str | None

    def keywords(self, tensors: Tensors) -> dict[str, Any]:
        return self.options if self.bias is None else {**self.options, "bias": tensors[self.bias]}


def _without_groups(choice: Any) -> tuple[Any, dict[str, Any], float]:
    """DeepSeek's mask of all but the best groups. Returns the scores, route's options, and the value of the others."""
    match choice:
        case (
            "fill",
            scores,
            ("not", ("cast", ("view", ("expand", ("unsqueeze", mask), *sizes), _), torch.bool)),
            filling,
        ):
            grouped = ("view", scores, *sizes)
        case _:
            return choice, {}, -torch.inf
    match mask:
        case ("scatter", ("zeros",), ("ids", group_scores, int() as top_groups), 1) if len(sizes) == 2:
            for name, form in (("top2", ("sum", ("best", grouped, 2))), ("max", ("max", grouped))):
                if group_scores == form:
                    options = {"groups": sizes[0], "top_groups": top_groups, "group_scoring": name}
                    return scores, options, -torch.inf if top_groups == sizes[0] else filling
    raise NotEquivalent(_OTHER_FORM)


def _is_renormalized(weights: Any, chosen: list[Any]) -> bool:
    """`chosen` has the ways to spell the chosen scores."""
    match weights:
        case ("divide", scores, ("plus", total, epsilon)) if is_number(epsilon) and 0 <= epsilon <= _EPSILON:
            return _is_renormalized(("divide", scores, total), chosen)
        case ("divide", scores, ("sum", same)) if scores in chosen and same in chosen:
            return True
    if weights not in chosen:
        raise NotEquivalent("its weights are not the chosen scores")
    return False


def match_routing(ids: Any, weights: Any, multiplier: float = 1.0) -> Routing:
    match ids, factors(weights):
        case ("ids", choice, int() as top_k), ([weights], scale):
            options: dict[str, Any] = {"scale": float(scale * multiplier)}
        case _:
            raise NotEquivalent(_OTHER_FORM)
    best = ("best", choice, top_k)
    if choice[0] == "project" and weights == ("softmax", best):
        return Routing(choice, top_k, options | {"renormalize": True}, None)

    scores, grouping, filling = _without_groups(choice)
    bias = None
    match scores:
        case ("plus", scores, ("parameter", bias)):
            pass
    match scores:
        case ("softmax" | "sigmoid" as scoring, ("project", _, _) as logits):
            options |= {"scoring": scoring, **grouping}
        case _:
            raise NotEquivalent(_OTHER_FORM)
    if filling != -torch.inf and (filling != 0 or bias is not None):
        raise NotEquivalent("an expert outside its best groups could be chosen")
    chosen = [("gather", scores, ids)] + ([] if bias else [best])
    return Routing(logits, top_k, options | {"renormalize": _is_renormalized(weights, chosen)}, bias)


class Router(Plan):
    """Its forward returns the logits, the chosen experts' weights and their ids, in any order."""

    description = "ffnkit.route"

    def __init__(self, results: tuple[Any, ...]) -> None:
        if len(results) != 3 or not all(isinstance(result, Value) for result in results):
            raise NotEquivalent("it does not return logits, weights and ids")
        order = sorted(range(3), key=lambda place: {"project": 0, "ids": 2}.get(results[place].expression[0], 1))
        logits, weights, ids = (results[place] for place in order)
        self.routing = match_routing(ids.expression, weights.expression)
        if logits.expression != self.routing.logits or match_input(logits.expression[1]):
            raise NotEquivalent("it does not return the logits of its input")
        self.matrix: Matrix = logits.expression[2]
        self.widens = self.matrix.weight_dtype is torch.float32 and logits.call.dtype is not torch.float32
        check_dtype(self.matrix, logits.call.dtype, torch.float32)
        self.outputs = [(order.index(place), result.dtype, result.is_rows) for place, result in enumerate(results)]

    def run(self, module: nn.Module, tensors: Tensors, options: Options, *inputs: Any) -> Any:
        x = inputs[0].float() if self.widens else inputs[0]
        weight, bias = self.matrix.read(tensors)
        logits = linear(x, weight, bias, out_dtype=self.matrix.dtype, batch_invariant=options.batch_invariant)
        found = (logits, *route(logits, self.routing.top_k, **self.routing.keywords(tensors)))
        results = []
        for place, dtype, is_rows in self.outputs:
            result = found[place] if found[place].dtype is dtype else found[place].to(dtype)
            results.append(result.reshape(-1, result.shape[-1]) if is_rows else result)
        return tuple(results)
