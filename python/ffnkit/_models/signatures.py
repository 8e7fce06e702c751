"""What a trace knows of a forward's inputs. A module has a plan for each signature that it is called with."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ffnkit._models.install import forward_owner

# Of each input: its dtype, its number of dimensions and whether it is on a GPU, or else the name of its class.
Signature = tuple[tuple[torch.dtype, int, bool] | str, ...]
NONE = type(None).__name__


def signature_of(inputs: tuple[Any, ...]) -> Signature:
    return tuple([(x.dtype, x.ndim, x.is_cuda) if isinstance(x, Tensor) else type(x).__name__ for x in inputs])


def _counts_of_inputs(module: nn.Module) -> list[int]:
    """Those that the forward requires, and then all that it names."""
    forward = inspect.unwrap(getattr(forward_owner(module), "forward", module.forward))  # a scripted class has none
    named = forward.__code__.co_argcount - 1 if inspect.isfunction(forward) else 1
    required = named - len(getattr(forward, "__defaults__", None) or ())
    return sorted({max(required, 1), max(named, 1)})


def likely_signatures(module: nn.Module) -> Iterator[Signature]:
    """Guesses for a module that has not been called. A 16-bit model may keep some of its weights in float32."""
    tensors = list(itertools.chain(module.parameters(), module.buffers()))
    dtypes = [parameter.dtype for parameter in module.parameters() if parameter.is_floating_point()]
    dtype = next((each for each in dtypes if each.itemsize == 2), dtypes[0] if dtypes else torch.float32)
    is_cuda = any(tensor.is_cuda for tensor in tensors)
    for count, dimensions in itertools.product(_counts_of_inputs(module), (3, 2)):
        yield ((dtype, dimensions, is_cuda),) * count
