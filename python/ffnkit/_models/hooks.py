"""Keeps a hook that only watches from changing the bits of a layer whose children ffnkit would skip.

The hook must be called, so the original forward runs. If that gives what it gives without hooks, they changed nothing,
and ffnkit's result is returned as if they were not there.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ffnkit._models.install import original_class


def _copy(module: nn.Module, **attributes: object) -> nn.Module:
    copy: nn.Module = object.__new__(type(module))
    copy.__dict__.update(module.__dict__, **attributes)
    return copy


def with_unhooked_children(module: nn.Module) -> nn.Module:
    """A shallow copy, in which calling a child goes straight to the forward of its class."""
    children = {
        name: _copy(
            child, _compiled_call_impl=functools.partial(original_class(child).forward, with_unhooked_children(child))
        )
        for name, child in module._modules.items()
        if child is not None
    }
    return _copy(module, _modules=children)


def unless_changed(ours: Any, hooked: Any, unhooked: Any) -> Any:
    """`ours` if the other two are equal, and else `hooked`. It does not wait for the GPU."""
    if isinstance(ours, tuple) and isinstance(hooked, tuple):
        return (unless_changed(ours[0], hooked[0], unhooked[0]), *hooked[1:])
    if type(hooked) is not Tensor or hooked.requires_grad:  # a hook may bring in a tensor that needs a gradient
        return hooked
    if (hooked.shape, hooked.dtype, hooked.device) != (ours.shape, ours.dtype, ours.device):
        return hooked
    alike = (hooked == unhooked) | (hooked.isnan() & unhooked.isnan())
    return torch.where(alike.all(), ours, hooked)
