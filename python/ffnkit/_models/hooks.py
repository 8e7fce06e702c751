"""Keeps a hook that only watches from changing the bits of a layer whose children ffnkit would skip.

The hook must be called, so the original forward runs. If that gives what it gives without hooks, they changed nothing,
and ffnkit's result is returned as if they were not there.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn


def _copy(module: nn.Module, **attributes: object) -> nn.Module:
    copy: nn.Module = object.__new__(type(module))
    copy.__dict__.update(module.__dict__, **attributes)
    return copy


def with_unhooked_children(module: nn.Module) -> nn.Module:
    """A shallow copy, in which calling a child goes straight to the forward of its class."""
    children = {}
    for name, child in module._modules.items():
        if child is not None:
            inner = with_unhooked_children(child)
            forward = functools.partial(type(child).forward, inner)
            children[name] = _copy(inner, _compiled_call_impl=forward, _forward_hooks={}, _forward_pre_hooks={})
    return _copy(module, _modules=children)


def unless_changed(ours: Any, hooked: Any, unhooked: Any) -> Any:
    """`ours` if the other two are equal, and else `hooked`. It does not wait for the GPU."""
    if not isinstance(ours, tuple):
        return unless_changed((ours,), (hooked,), (unhooked,))[0]
    if type(hooked) is not tuple or len(hooked) != len(ours):
        return hooked
    verdicts = []
    for own, with_hooks, without in zip(ours, hooked, unhooked, strict=True):
        if own is None and with_hooks is None:
            continue
        if type(with_hooks) is not Tensor or with_hooks.requires_grad:  # a hook may bring in one that needs a gradient
            return hooked
        if own is None or (with_hooks.shape, with_hooks.dtype, with_hooks.device) != (own.shape, own.dtype, own.device):
            return hooked
        verdicts.append(((with_hooks == without) | (with_hooks.isnan() & without.isnan())).all())
    alike = torch.stack(verdicts).all()
    return tuple(
        own if own is None else torch.where(alike, own, theirs) for own, theirs in zip(ours, hooked, strict=True)
    )
