"""What ffnkit runs in place of a forward."""

from typing import Any, ClassVar

from torch import nn

from ffnkit._models.expressions import Tensors
from ffnkit._models.packed import Options


class Plan:
    """Making one raises NotEquivalent unless it is shown to do what the traced module does. It keeps no module."""

    description: str  # for the report
    is_projection: ClassVar[bool] = False  # which `linears=False` leaves to torch

    def run(self, module: nn.Module, tensors: Tensors, options: Options, *inputs: Any) -> Any:
        """The forward's result."""
        raise NotImplementedError
