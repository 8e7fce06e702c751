"""Whether a module does only what its class says, so that reading its weights is the same as calling it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.modules import module as module_globals

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
PLAIN_TENSORS = (nn.Parameter, Tensor, FakeTensor)  # the last stands for the others while torch.export traces

_ACTIVATION_CLASSES = {
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.AccurateGELUActivation": "gelu_tanh",
    "transformers.activations.FastGELUActivation": "gelu_tanh",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.SiLUActivation": "silu",
}


def class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def activation_name(module: nn.Module) -> str | None:
    """Subclasses do not count: they may compute anything."""
    if type(module) is nn.GELU:
        return "gelu_tanh" if module.approximate == "tanh" else "gelu"
    return _ACTIVATION_CLASSES.get(class_name(module))


def has_attribute(module: nn.Module, name: str) -> bool:
    """hasattr for all but tensors, without the microseconds that a module takes to say no."""
    return name in module.__dict__ or name in module._modules or hasattr(type(module), name)


def has_global_hooks() -> bool:
    return bool(module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks)


def call_problem(module: nn.Module) -> str | None:
    """Why skipping a call to the module would skip more than its class's forward."""
    if module._forward_hooks or module._forward_pre_hooks:
        return "has hooks"
    if "forward" in module.__dict__ and not hasattr(module.forward, "from_ffnkit"):
        return "has had its forward replaced, as offloading does"
    return None


def linear_problem(module: nn.Module) -> str | None:
    """Why the module's weights are not those of a plain nn.Linear that ffnkit can read."""
    if type(module) is not nn.Linear:
        return f"is a {class_name(module)}, not a plain nn.Linear"
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    if weight is None or "bias" not in module._parameters:
        return "computes its weight or bias"
    return weight_problem(weight, bias)


def weight_problem(weight: Tensor, bias: Tensor | None) -> str | None:
    if type(weight) not in PLAIN_TENSORS or (bias is not None and type(bias) not in PLAIN_TENSORS):
        return f"has a weight of type {type(weight).__name__}, not a plain tensor"
    if weight.dtype not in DTYPES or (bias is not None and bias.dtype != weight.dtype):
        return f"has dtype {weight.dtype}"
    if not (weight.is_cpu or weight.is_cuda) or weight.layout != torch.strided:
        return f"has a {weight.layout} weight on the {weight.device.type} device"
    return None


def can_run(x: Any, weights: list[Any], others: list[Any]) -> bool:
    """Whether products with plain weights, the first of which takes x, would be just that, with no gradient."""
    if type(x) not in PLAIN_TENSORS or x.is_nested or x.layout != torch.strided:
        return False
    device = x.device
    if x.dtype != weights[0].dtype or any(weight.device != device for weight in weights):
        return False
    kind = "cuda" if x.is_cuda else "cpu"  # device.type is slow
    if torch.is_autocast_enabled(kind) and any(w.dtype != torch.get_autocast_dtype(kind) for w in weights):
        return False
    if torch.autograd.forward_ad._current_level >= 0:
        return False
    return not torch.is_grad_enabled() or not any(t is not None and t.requires_grad for t in (x, *weights, *others))
