"""Chooses the plan that suits what a forward was found to compute."""

from typing import Any

from ffnkit._models.blocks import Block
from ffnkit._models.dense import Surroundings, plan_dense
from ffnkit._models.experts import Experts
from ffnkit._models.expressions import contains
from ffnkit._models.plans import Plan
from ffnkit._models.routers import Router
from ffnkit._models.symbols import Value, value_of
from ffnkit._models.tracer import Tracer, blaming


def _has(result: Any, operation: str) -> bool:
    values = result if type(result) is tuple else (result,)
    return any(isinstance(value, Value) and contains(value.expression, operation) for value in values)


def plan_by_tracing(tracer: Tracer) -> Plan:
    inputs = tracer.inputs()
    with blaming("its forward"):
        result = value_of(tracer.call(0, *inputs))
    match result:
        case Value(expression=("experts", ("input", 0), ("input", 1), ("input", 2), layer), is_rows=False) if (
            len(inputs) == 3 and result.dtype is result.call.dtype
        ):
            return Experts(layer)
    if _has(result, "experts"):
        return Block(Surroundings(result))
    if type(result) is tuple and _has(result, "ids"):
        return Router(result)
    return plan_dense(Surroundings(result))
