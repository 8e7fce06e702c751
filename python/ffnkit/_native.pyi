from collections.abc import Callable
from typing import Any

version: str
build: str
FFN_MAX_EXPERTS: int

# The library's tables, in the order of its constants.
activations: list[tuple[str, tuple[int, float, float, float, float, float]]]  # a name, and the ffn_activation it means
dtypes: dict[str, tuple[int, int, int, int]]  # the constant, and the rows, columns and bytes of a pack

# Of each operation: the type in its torch schema, the name, and any default there.
arguments: dict[str, list[tuple[str, str, str | None]]]

# The operations by name. Each takes its arguments, and then `out` unless it has two results.
# `direct` returns NotImplemented unless torch's dispatcher is known to have nothing to do. `kernels` is for after the
# dispatcher, and returns it only for a tensor whose values are not in its memory.
direct: dict[str, Callable[..., Any]]
kernels: dict[str, Callable[..., Any]]

def set_packed_type(cls: type, /) -> None: ...
def quantize(weight: Any, out: Any, /) -> Any: ...  # fills a Packed, as a kernel would
def describe_device(device: int, index: int, /) -> tuple[str, str, int]: ...
