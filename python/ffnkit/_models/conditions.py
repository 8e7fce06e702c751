"""What must hold on each call for a plan to do what the original forward would. Each function says why not, or None.

`tensor_problem`, `weights_problem` and `gradient_problem` are what the operations refuse by themselves. They are asked
only to explain a refusal, or where there will be none in time: before any call, and while a graph is traced.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.modules import module as module_globals

from ffnkit._frameworks import intercepts
from ffnkit._info import gpu_problem
from ffnkit._models.facts import Facts
from ffnkit._models.install import is_own_forward
from ffnkit._models.packed import autocast_dtype
from ffnkit._models.projections import ABSENT
from ffnkit._quantized import Quantized

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_PLAIN_TENSORS = (nn.Parameter, Tensor, FakeTensor)  # the last stands for the others while torch.export traces
_PLAIN_WEIGHTS = (Quantized, *_PLAIN_TENSORS)

# The modules of torch whose modes trace or set the default device, and change no result.
_HARMLESS_MODES = (
    "torch._export.non_strict_utils",
    "torch._subclasses.fake_tensor",
    "torch._subclasses.functional_tensor",
    "torch.fx.experimental.proxy_tensor",
    "torch.utils._device",
)


_is_jit_tracing = getattr(torch._C, "_is_tracing", bool)  # torch is removing its JIT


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
    if _is_jit_tracing():
        return "torch.jit is tracing it"
    depth = internals._len_torch_dispatch_stack()
    if depth and (problem := _mode_problem([internals._get_dispatch_stack_at(i) for i in range(depth)])):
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


def _forward_problem(child: nn.Module, device: Any) -> str | None:
    """Of a child that has a forward of its own."""
    if is_own_forward(child, child.forward) or (device is not None and _only_moves_inputs(child, device)):
        return None
    return "has had its forward replaced, as offloading does"


# Each says of a hook whether it is known to do nothing at present.
IDLE_HOOKS: list[Callable[[Any], bool]] = []


def _has_busy_hooks(hooks: dict[int, Any]) -> bool:
    if torch.compiler.is_compiling():
        return True
    return not all(any(is_idle(hook) for is_idle in IDLE_HOOKS) for hook in hooks.values())


def children_problems(facts: Facts, modules: list[nn.Module], x: Any) -> tuple[str | None, str | None]:
    """Why the children cannot be skipped at all, and which of them has hooks."""
    all_are_hooked = module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks
    hooks = "every module has hooks" if all_are_hooked and facts.children else None
    for index, child in enumerate(modules[1:]):
        attributes = child.__dict__
        if "forward" in attributes and (problem := _forward_problem(child, getattr(x, "device", None))):
            return f"{facts.children[index][1]} {problem}", None
        if attributes["_forward_pre_hooks"] or (
            attributes["_forward_hooks"] and _has_busy_hooks(attributes["_forward_hooks"])
        ):
            hooks = f"{facts.children[index][1]} has hooks"
    return None, hooks


_cached_gpu_problem = functools.cache(gpu_problem)


def _device_problem(index: int) -> str | None:
    return _cached_gpu_problem(index)


# What torch.compiler.assume_constant_result does, without importing the compiler.
_device_problem.__dict__["_dynamo_marked_constant"] = True


def _type_problem(value: Any) -> str | None:
    cls = type(value)
    if cls is str:  # from a projection that cannot give its weight
        return str(value)
    if isinstance(value, Tensor) and not intercepts(cls):
        return None
    return "is computed, not stored" if value is ABSENT else f"is a {cls.__name__}, not a plain tensor"


def types_problem(inputs: tuple[Any, ...], weights: dict[str, Any]) -> str | None:
    """An operation would hand a subclass to torch's dispatcher, where the original may mean something else to it."""
    for tensor in inputs:
        if type(tensor) not in _PLAIN_TENSORS and isinstance(tensor, Tensor) and (problem := _type_problem(tensor)):
            return f"its input {problem}"
    for name, weight in weights.items():
        if type(weight) not in _PLAIN_WEIGHTS and (problem := _type_problem(weight)):
            return f"{name} {problem}"
    return None


def autocast_problem(x: Tensor, weights: dict[str, Any]) -> str | None:
    if not (wanted := autocast_dtype(x)):
        return None
    dtypes = [weight.dtype for weight in weights.values() if type(weight) is not Quantized]
    return None if {x.dtype, *dtypes} == {wanted} else "autocast asks for another dtype"


def tensor_problem(tensor: Any) -> str | None:
    if tensor.is_nested or tensor.layout is not torch.strided:
        return "is nested or sparse"
    if tensor.dtype not in _DTYPES:
        return f"has dtype {tensor.dtype}"
    if not tensor.is_cuda:
        return None if tensor.is_cpu else f"is on the {tensor.device.type} device"
    problem = _device_problem(tensor.device.index)
    return problem and f"is on a GPU, but {problem}"


def weights_problem(device: torch.device, weights: dict[str, Any]) -> str | None:
    for name, weight in weights.items():
        if type(weight) is not Quantized and (problem := tensor_problem(weight)):
            return f"{name} {problem}"
        if weight.device != device:
            return f"{name} is on {weight.device}, unlike the input, which is on {device}"
    return None


def gradient_problem(inputs: tuple[Tensor, ...], weights: dict[str, Any]) -> str | None:
    tensors = [each for each in (*inputs, *weights.values()) if isinstance(each, Tensor)]
    is_needed = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return "it needs a gradient" if is_needed else None


def replacement_problem(module: nn.Module) -> str | None:
    """What would be lost if another module took its place."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
        return "it has hooks"
    if "forward" in module.__dict__ and not is_own_forward(module, module.forward):
        return "something else has replaced its forward"
    return None
