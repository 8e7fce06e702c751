"""What ffnkit runs in place of a forward."""

from typing import Any, ClassVar

from torch import Tensor, nn

from ffnkit._models.conditions import weights_problem
from ffnkit._models.packed import Options
from ffnkit._models.tracer import Tracer

Modules = list[nn.Module]  # a module and its children, as Facts numbers them
Tensors = dict[str, Any]


class Plan:
    """Making one raises NotEquivalent unless it is shown to do what the traced module does. It keeps no module."""

    inputs: ClassVar[int] = 1  # of the forward, all of them tensors
    description = ""  # for the report, which leaves out a plan that has none

    def __init__(self, tracer: Tracer) -> None:
        raise NotImplementedError

    def weights(self, modules: Modules) -> Tensors:
        """The weights and biases that it reads, by name. They are looked up anew for every call."""
        raise NotImplementedError

    def weights_problem(self, like: Tensor, weights: Tensors) -> str | None:
        """`like` is the input or, before there is one, the first weight."""
        return weights_problem(like, weights)

    def module_problem(self, module: Any, x: Tensor) -> str | None:
        """Whatever else about the module rules this call out."""
        return None

    def run(self, modules: Modules, weights: Tensors, options: Options, *inputs: Any) -> Any:
        """The forward's result, or as a string the reason why it has to run after all."""
        raise NotImplementedError
