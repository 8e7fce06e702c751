"""Refuses by name the tensors that ffnkit cannot take, before torch refuses them in its own words or crashes."""

from typing import Any

import torch
from torch import Tensor

_INDEX_ARGUMENTS = ("ids", "offsets", "counts")
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def gradient_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} requires a gradient, but this operation has no backward for it; "
        "call it under torch.no_grad() or torch.inference_mode()"
    )


def tangent_error(name: str) -> RuntimeError:
    return RuntimeError(f"{name} has a tangent, but this operation has no forward-mode derivative")


def has_tangent(tensor: Tensor) -> bool:
    """False of a batched tensor, whose tangent shows only once torch.vmap has unwrapped it."""
    forward_ad: Any = torch.autograd.forward_ad
    if forward_ad._current_level < 0 or torch._C._functorch.is_batchedtensor(tensor):
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None


def check_no_derivative(name: str, tensor: Tensor, has_backward: bool = False) -> None:
    if tensor.requires_grad and torch.is_grad_enabled() and not has_backward:
        raise gradient_error(name)
    if not torch.compiler.is_dynamo_compiling() and has_tangent(tensor):
        raise tangent_error(name)


def has_own_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _check_storage(name: str, tensor: Tensor) -> None:
    elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed, present = (tensor.storage_offset() + elements) * tensor.element_size(), tensor.untyped_storage().nbytes()
    if tensor.numel() and present < needed:
        raise ValueError(f"{name}: expected a storage of {needed} bytes, got {present}; it has been freed or shrunk")


def check_readable(name: str, tensor: Tensor, in_kernel: bool = False) -> None:
    """Before the dispatcher, a wrapper passes, since the dispatcher may yet unwrap it."""
    if isinstance(tensor, torch.nn.UninitializedParameter):
        raise TypeError(f"{name}: expected a tensor with values, got an uninitialised one")
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise TypeError(f"{name}: expected an ordinary dense tensor, got a {kind} one")
    is_part = "." in name  # of a quantised weight, whose dtypes the extension checks
    if not is_part and tensor.dtype not in ((torch.int32, torch.int64) if name in _INDEX_ARGUMENTS else _FLOATS):
        expected = "int32 or int64" if name in _INDEX_ARGUMENTS else "float32, float16 or bfloat16"
        raise TypeError(f"{name}: expected dtype {expected}, got {str(tensor.dtype).removeprefix('torch.')}")
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
        raise TypeError(f"{name}: expected a tensor on the CPU or a CUDA device, got one on {tensor.device}")
    if torch.compiler.is_dynamo_compiling():
        return
    internals: Any = torch._C
    is_wrapper = has_own_dispatch(tensor) or not internals._has_storage(tensor) or tensor._is_zerotensor()
    is_wrapper = is_wrapper or internals._functorch.is_functorch_wrapped_tensor(tensor)
    if is_wrapper and in_kernel:
        raise TypeError(f"{name}: expected an ordinary dense tensor, got a {type(tensor).__name__} with no memory")
    if not is_wrapper and not tensor.is_meta:
        _check_storage(name, tensor)
