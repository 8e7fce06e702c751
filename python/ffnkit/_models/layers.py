"""The weights and the activation of an MLP, dense or with experts, whatever a model calls them."""

from typing import Any, NamedTuple

import torch

from ffnkit._activation import Activation
from ffnkit._models.expressions import Matrix, Tensors
from ffnkit._models.gates import Split, describe, match_gate
from ffnkit._models.stand_ins import NotEquivalent


class Layer(NamedTuple):
    gate: Matrix | None  # None if there is none, or if `split` takes it from up
    up: Matrix
    down: Matrix
    activation: Activation | str
    split: Split | None = None

    def read(self, tensors: Tensors) -> tuple[tuple[Any, Any, Any], dict[str, Any]]:
        """The three weights, and the keywords of the biases and the activation."""
        gate, gate_bias = (None, None) if self.gate is None else self.gate.read(tensors)
        (up, up_bias), (down, down_bias) = self.up.read(tensors), self.down.read(tensors)
        if self.split is not None:
            gate, up = self.split.gate_and_up(up, -2)
            if up_bias is not None:
                gate_bias, up_bias = self.split.gate_and_up(up_bias, -1)
        keywords = {"activation": self.activation, "gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
        return (gate, up, down), keywords

    @property
    def matrices(self) -> list[Matrix]:
        return [self.up, self.down] if self.gate is None else [self.gate, self.up, self.down]

    def describe(self) -> str:
        return describe(self.activation) + ("" if self.gate or self.split else " and no gate")


def check_dtype(matrix: Matrix, *dtypes: torch.dtype) -> None:
    """The first is that of x. Beside float32, any weight will do."""
    if dtypes[0] is not torch.float32 and matrix.weight_dtype not in (None, *dtypes):
        raise NotEquivalent(f"{matrix.weight} is {matrix.weight_dtype}, unlike the input, which is {dtypes[0]}")


def match_layer(expression: Any, dtype: torch.dtype) -> tuple[Layer, Any, float]:
    """Returns the layer, what it reads, and a multiplier of its hidden layer. `dtype` is that of the input."""
    match expression:
        case ("project", ("wide", _), _):
            raise NotEquivalent("it keeps its hidden layer in a wider dtype than that of its input")
        case ("project", hidden, down):
            form = match_gate(hidden)
        case _:
            raise NotEquivalent("its forward is not down(activation(gate(x)) * up(x))")
    match form.gate, form.up:
        case ("project", x, up), second if form.split or second is None:
            layer = Layer(None, up, down, form.activation, form.split)
        case ("project", x, gate), ("project", same, up) if x == same:
            if gate.rows != up.rows:
                raise NotEquivalent(f"{gate.weight} and {up.weight} differ in shape")
            layer = Layer(gate, up, down, form.activation)
        case _:
            raise NotEquivalent("its forward is not down(activation(gate(x)) * up(x))")
    for matrix in layer.matrices[:-1]:
        check_dtype(matrix, dtype)
    if form.multiplier != 1 and dtype is torch.float16:
        raise NotEquivalent("without its multiplier, its hidden layer could overflow float16")
    return layer, x, form.multiplier
