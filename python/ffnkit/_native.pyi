from collections.abc import Callable
from typing import Any

version: str
build: str
FFN_MAX_EXPERTS: int

# The operations by name. Each takes the arguments of its torch schema, and then `out` unless it has two results.
# `direct` returns NotImplemented unless torch's dispatcher is known to have nothing to do. `kernels` is for after the
# dispatcher, and returns it only for a tensor whose values are not in its memory.
direct: dict[str, Callable[..., Any]]
kernels: dict[str, Callable[..., Any]]

def describe_device(device: int, index: int, /) -> tuple[str, str, int]: ...
