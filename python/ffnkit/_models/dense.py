"""Plans for a projection and for an MLP, each perhaps with a norm before it and a residual after."""

from typing import Any

import torch
from torch import Tensor, nn

from ffnkit._activation import Activation
from ffnkit._models.expressions import Matrix, Tensors, contains, terms
from ffnkit._models.gates import describe, match_gate
from ffnkit._models.layers import check_dtype, match_layer
from ffnkit._models.norms import NormForm, match_input
from ffnkit._models.packed import Options
from ffnkit._models.plans import Plan
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._models.symbols import Value
from ffnkit._operations import linear, mlp


class Surroundings:
    """What lies around a layer's products: its norm, its residual, and the form in which its result is returned."""

    norm: NormForm | None = None

    def __init__(self, result: Any) -> None:
        self.returns_no_bias = type(result) is tuple and len(result) == 2 and result[1] is None  # (y, None)
        value = result[0] if self.returns_no_bias else result
        if not isinstance(value, Value):
            raise NotEquivalent("it returns more than one tensor")
        self.x_dtype, self.dtype, self.is_rows = value.call.dtype, value.dtype, value.is_rows
        self.terms = terms(value.expression)  # but for the residual
        self.residual: int | None = None  # its place among the inputs
        for term in self.terms:
            match term:
                case [("input", place)], 1:
                    self.residual = place
                    self.terms.remove(term)
                    break

    @property
    def is_plain(self) -> bool:
        changes_result = self.returns_no_bias or self.is_rows or self.dtype is not self.x_dtype
        return self.norm is None and self.residual is None and not changes_result

    def describe(self, *others: str) -> str:
        parts = [*others, *["a norm"] * (self.norm is not None), *["a residual"] * (self.residual is not None)]
        return f" with {', '.join(parts)}" if parts else ""

    def keywords(self, tensors: Tensors, inputs: tuple[Any, ...]) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        if self.norm is not None:
            keywords["norm"] = self.norm.read(tensors)
        if self.residual is not None:
            residual = inputs[self.residual]
            keywords["residual"] = residual if residual.dtype is self.dtype else residual.to(self.dtype)
        if self.dtype is not self.x_dtype:
            keywords["out_dtype"] = self.dtype
        return keywords

    def returned(self, result: Tensor) -> Any:
        if self.is_rows:
            result = result.reshape(-1, result.shape[-1])
        return (result, None) if self.returns_no_bias else result


class Linear(Plan):
    is_projection = True

    def __init__(self, around: Surroundings, projection: Any, activation: Activation | str | None = None) -> None:
        _, x, self.matrix = projection
        around.norm = match_input(x)
        check_dtype(self.matrix, around.x_dtype)
        self.around, self.activation = around, activation
        self.is_plain = around.is_plain and activation is None
        self.description = "ffnkit.linear" + around.describe(*([] if activation is None else [describe(activation)]))

    def run(self, module: nn.Module, tensors: Tensors, options: Options, *inputs: Any) -> Any:
        weight, bias = self.matrix.read(tensors)
        if self.is_plain:
            return linear(
                inputs[0], weight, bias, batch_invariant=options.batch_invariant, quantize_x=options.quantize_x
            )
        keywords = self.around.keywords(tensors, inputs)
        return self.around.returned(
            linear(inputs[0], weight, bias, activation=self.activation, **keywords, **options.keywords)
        )


class Mlp(Plan):
    def __init__(self, around: Surroundings, projection: Any, multiplier: float) -> None:
        self.layer, x, of_hidden = match_layer(projection, around.x_dtype)
        around.norm = match_input(x)
        check_dtype(self.layer.down, around.x_dtype, torch.float32 if around.dtype is torch.float32 else around.x_dtype)
        self.around, self.scale, self.scale_of_bias = around, float(multiplier * of_hidden), multiplier
        self.description = "ffnkit.mlp" + around.describe(self.layer.describe())

    def run(self, module: nn.Module, tensors: Tensors, options: Options, *inputs: Any) -> Any:
        (gate, up, down), keywords = self.layer.read(tensors)
        if self.scale_of_bias != 1 and keywords["down_bias"] is not None:
            keywords["down_bias"] = keywords["down_bias"].float() * self.scale_of_bias
        around = self.around.keywords(tensors, inputs)
        return self.around.returned(
            mlp(inputs[0], gate, up, down, scale=self.scale, **keywords, **around, **options.keywords)
        )


def plan_dense(around: Surroundings) -> Plan:
    match around.terms:
        case [([("project", x, Matrix()) as projection], multiplier)] if contains(x, "project"):
            return Mlp(around, projection, multiplier)
        case [([("project", _, Matrix()) as projection], 1)]:
            return Linear(around, projection)
        case [([first, *others], 1)] if len(others) < 2 and contains(first, "project"):
            form = match_gate(("times", first, *(others or [1])))
            if form.up is None and form.multiplier == 1 and form.gate[0] == "project":
                return Linear(around, form.gate, form.activation)
    raise NotEquivalent("its forward is not down(activation(gate(x)) * up(x))")
