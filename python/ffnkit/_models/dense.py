"""Plans for a projection and for a gated MLP, whatever it and its parts are called."""

from typing import Any

from torch import Tensor

from ffnkit._models.conditions import tensor_problem, weights_problem
from ffnkit._models.gates import match_gate
from ffnkit._models.install import original_class
from ffnkit._models.packed import Options
from ffnkit._models.plans import Modules, Plan, Tensors
from ffnkit._models.projections import PROJECTIONS
from ffnkit._models.symbols import INPUT, NotEquivalent, Symbol
from ffnkit._models.tracer import Tracer
from ffnkit._operations import gated_linear, linear, mlp


class _Layer:
    """One of the traced modules that is a projection."""

    def __init__(self, tracer: Tracer, index: int, prefix: str) -> None:
        self.index, self.weight, self.bias = index, f"{prefix}weight", f"{prefix}bias"
        self.weight_and_bias = PROJECTIONS[original_class(tracer.modules[index])].weight_and_bias


def _weights_of(layers: tuple[_Layer, ...], modules: Modules) -> Tensors:
    weights = {}
    for layer in layers:
        weights[layer.weight], bias = layer.weight_and_bias(modules[layer.index])
        if bias is not None:
            weights[layer.bias] = bias
    return weights


class Linear(Plan):
    description = "ffnkit.linear"

    def __init__(self, tracer: Tracer) -> None:
        if problem := tracer.projection_problem(tracer.modules[0]):
            raise NotEquivalent(f"it {problem}")
        self.layers = (_Layer(tracer, 0, ""),)

    def weights(self, modules: Modules) -> Tensors:
        return _weights_of(self.layers, modules)

    def run(self, modules: Modules, weights: Tensors, options: Options, *inputs: Any) -> Any:
        x, weight, bias = inputs[0], weights["weight"], weights.get("bias")
        return linear(x, weight, bias, batch_invariant=options.batch_invariant, quantize_x=options.quantize_x)


def _projection_of_input(expression: Any) -> str:
    match expression:
        case ("project", argument, str() as name) if argument == INPUT:
            return name
    raise NotEquivalent("its forward is not down(activation(gate(x)) * up(x))")


class Mlp(Plan):
    def __init__(self, tracer: Tracer) -> None:
        result = tracer.trace_forward(Symbol(INPUT))
        for name, index in tracer.other_layers.items():
            raise NotEquivalent(f"{name} {tracer.projection_problem(tracer.modules[index])}")
        self.returns_no_bias = isinstance(result, tuple) and result[:1] + result[2:] == ("tuple", None)  # (y, None)
        match result[1] if self.returns_no_bias else result:
            case ("project", hidden, down):
                form = match_gate(hidden)
            case _:
                raise NotEquivalent("its forward is not down(activation(gate(x)) * up(x))")
        names = (_projection_of_input(form.gate), _projection_of_input(form.up), down)
        if extra := (set(tracer.projections) - set(names)) | (tracer.tensors_read - {f"{n}.weight" for n in names}):
            raise NotEquivalent(f"its forward also uses {', '.join(sorted(extra))}")

        self.gate, self.up, self.down = (_Layer(tracer, tracer.projections[name], f"{name}.") for name in names)
        self.layers = (self.gate, self.down) if form.split else (self.gate, self.up, self.down)
        self.activation, self.split = form.argument(), form.split
        self.description = f"ffnkit.mlp with {form.describe()}"
        self.casts = self._casts_hidden_layer(tracer, ("project", ("to", hidden, self.down.weight), down))

    @staticmethod
    def _casts_hidden_layer(tracer: Tracer, expected: Any) -> bool:
        """Whether it converts the hidden layer to the dtype of down, where that differs, as T5 does."""
        if not tracer.tensors_read:
            return False
        mixed = Tracer(tracer.modules[0], tracer.facts, mixed_dtypes=True)
        try:
            return bool(mixed.trace_forward(Symbol(INPUT)) == expected)
        except NotEquivalent:
            return False

    def weights(self, modules: Modules) -> Tensors:
        return _weights_of(self.layers, modules)

    def weights_problem(self, like: Tensor, weights: Tensors) -> str | None:
        if weights[self.gate.weight].shape != weights[self.up.weight].shape:
            return f"{self.gate.weight} and {self.up.weight} differ in shape"
        down = weights[self.down.weight]
        if not self.casts or not isinstance(down, Tensor):
            return weights_problem(like, weights)
        if problem := tensor_problem(down) or (down.device != like.device and f"is on {down.device}"):
            return f"{self.down.weight} {problem}"
        last = {name: weight for name, weight in weights.items() if name in (self.down.weight, self.down.bias)}
        first = {name: weight for name, weight in weights.items() if name not in last}
        return weights_problem(like, first) or weights_problem(down, last)

    def run(self, modules: Modules, weights: Tensors, options: Options, *inputs: Any) -> Any:
        x = inputs[0]
        gate, up, down = weights[self.gate.weight], weights[self.up.weight], weights[self.down.weight]
        gate_bias, up_bias, down_bias = (
            weights.get(self.gate.bias),
            weights.get(self.up.bias),
            weights.get(self.down.bias),
        )
        if self.split:
            gate, up = self.split.gate_and_up(gate, 0)
            if gate_bias is not None:
                gate_bias, up_bias = self.split.gate_and_up(gate_bias, 0)
        batch_invariant, quantize_x = options.batch_invariant, options.quantize_x
        keywords: Any = {"activation": self.activation, "batch_invariant": batch_invariant, "quantize_x": quantize_x}
        if gate_bias is not None or up_bias is not None:
            keywords |= {"gate_bias": gate_bias, "up_bias": up_bias}
        if self.casts and isinstance(down, Tensor) and down.dtype is not x.dtype:
            hidden = gated_linear(x, gate, up, **keywords)
            result = linear(hidden.to(down.dtype), down, down_bias, batch_invariant=batch_invariant)
        else:
            result = mlp(x, gate, up, down, down_bias=down_bias, **keywords)
        return (result, None) if self.returns_no_bias else result
