"""Has Inductor's code call ffnkit's operators without torch's dispatcher.

Past the sizes that vLLM captures in CUDA graphs the host sets the pace, and the dispatcher takes longer than the call.
"""

import functools
from collections.abc import Callable
from typing import Any

from ffnkit._torch.operators import OPERATORS, QUANTIZED_OPERATORS, Operator


@functools.cache
def add_shortcuts() -> None:
    from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
    from torch._inductor.codegen.wrapper import ExternKernelAllocLine
    from torch._inductor.virtualized import V

    def write_call(operator: Operator, node: Any, write_line: Callable[[Any], None]) -> None:
        if node.kwargs.keys() <= operator.optional_places.keys():
            node.python_kernel_name += ".shortcut"
        write_line(ExternKernelAllocLine(V.graph.wrapper_code, node))

    for operator in (*OPERATORS.values(), *QUANTIZED_OPERATORS.values()):
        writer = CustomCodegen(python=functools.partial(write_call, operator))
        CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.ffnkit.{operator.name}.default"] = writer
