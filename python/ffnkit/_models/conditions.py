"""What must hold on each call for a plan to do what the original forward would. Each function says why not, or None."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.modules import module as module_globals

from ffnkit._frameworks import intercepts
from ffnkit._info import gpu_problem
from ffnkit._models.install import is_own_forward

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_PLAIN_TENSORS = (nn.Parameter, Tensor, FakeTensor)  # the last stands for the others while torch.export traces

# The modules of torch whose modes trace or set the default device, and change no result.
_HARMLESS_MODES = (
    "torch._export.non_strict_utils",
    "torch._subclasses.fake_tensor",
    "torch._subclasses.functional_tensor",
    "torch.fx.experimental.proxy_tensor",
    "torch.utils._device",
)


def _mode_problem(modes: list[Any]) -> str | None:
    for mode in modes:
        if type(mode).__module__ not in _HARMLESS_MODES:
            return f"the mode {type(mode).__name__} must see its operations"
    return None


def thread_problem(compiling: bool) -> str | None:
    internals: Any = torch._C
    if internals._is_torch_function_mode_enabled():
        modes = [internals._get_function_stack_at(i) for i in range(internals._len_torch_function_stack())]
        if problem := _mode_problem(modes):
            return problem
    if torch.autograd.forward_ad._current_level >= 0:
        return "it may need a forward-mode derivative"
    if compiling:
        return None
    if depth := internals._len_torch_dispatch_stack():
        if problem := _mode_problem([internals._get_dispatch_stack_at(i) for i in range(depth)]):
            return problem
    return "it runs under a transform of torch.func" if internals._are_functorch_transforms_active() else None


def _only_moves_inputs(module: nn.Module, device: torch.device) -> bool:
    """Whether its forward is accelerate's, as device_map leaves it, and would move inputs to where they are already."""
    hook, forward = module.__dict__.get("_hf_hook"), module.__dict__["forward"]
    return (
        hook is not None
        and (type(hook).__module__, type(hook).__name__) == ("accelerate.hooks", "AlignDevicesHook")
        and isinstance(forward, functools.partial)
        and forward.func.__module__ == "accelerate.hooks"
        and is_own_forward(module, module.__dict__.get("_old_forward"))
        and not hook.offload
        and str(hook.execution_device) in (str(device), str(device.index), device.type, "None")
    )


def forward_problem(child: nn.Module, device: torch.device) -> str | None:
    if "forward" not in child.__dict__ or is_own_forward(child, child.forward) or _only_moves_inputs(child, device):
        return None
    return "has had its forward replaced, as offloading does"


def hook_problem(child: nn.Module) -> str | None:
    hooked = child._forward_hooks or child._forward_pre_hooks
    return "has hooks" if hooked or module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks else None


_cached_gpu_problem = functools.cache(gpu_problem)


def _device_problem(index: int) -> str | None:
    return _cached_gpu_problem(index)


# What torch.compiler.assume_constant_result does, without importing the compiler.
_device_problem.__dict__["_dynamo_marked_constant"] = True


def type_problem(value: Any) -> str | None:
    cls = type(value)
    if cls in _PLAIN_TENSORS or (isinstance(value, Tensor) and not intercepts(cls)):
        return None
    return "is computed, not stored" if value is None else f"is a {cls.__name__}, not a plain tensor"


def tensor_problem(tensor: Any) -> str | None:
    if problem := type_problem(tensor):
        return problem
    if tensor.is_nested or tensor.layout is not torch.strided:
        return "is nested or sparse"
    if tensor.dtype not in _DTYPES:
        return f"has dtype {tensor.dtype}"
    if not tensor.is_cuda:
        return None if tensor.is_cpu else f"is on the {tensor.device.type} device"
    problem = _device_problem(tensor.device.index)
    return problem and f"is on a GPU, but {problem}"


def weights_problem(like: Tensor, weights: dict[str, Any]) -> str | None:
    """`like` has passed tensor_problem. Weights that it is multiplied by must be like it."""
    dtype, device = like.dtype, like.device
    for name, weight in weights.items():
        if problem := type_problem(weight):
            return f"{name} {problem}"
        if weight.dtype is not dtype or weight.device != device:
            return f"{name} is {weight.dtype} on {weight.device}, unlike the input, which is {dtype} on {device}"
    return None


def arithmetic_problem(x: Tensor, weights: Any, others: Any) -> str | None:
    """Whether torch would do more than multiply by these weights."""
    kind = "cuda" if x.is_cuda else "cpu"  # device.type is slow
    if torch.is_autocast_enabled(kind) and any(weight.dtype != torch.get_autocast_dtype(kind) for weight in weights):
        return "autocast asks for another dtype"
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*others, *weights)):
        return "it needs a gradient"
    return None
