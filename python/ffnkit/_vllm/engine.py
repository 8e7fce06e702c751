"""What is asked of the engine as a whole, and of its device."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor import utils
from vllm.platforms import current_platform

from ffnkit._info import gpu_problem
from ffnkit._models.packed import Options
from ffnkit._models.stand_ins import NotEquivalent


@dataclass(frozen=True)
class Engine:
    dtype: torch.dtype
    device: torch.device

    def options(self, quantize_x: bool) -> Options:
        """vLLM writes weights only between steps."""
        return Options(bool(envs.VLLM_BATCH_INVARIANT), quantize_x, constant_weights=True)

    def no_tokens(self, columns: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """An input with which a call computes nothing, but still refuses what it would refuse later."""
        return torch.empty(0, columns, dtype=dtype or self.dtype, device=self.device)


def _check_gpu(engine: Engine) -> None:
    index = torch.cuda.current_device() if engine.device.index is None else engine.device.index
    if problem := gpu_problem(index):
        raise NotEquivalent(problem)
    if engine.dtype is torch.float32 or torch.cuda.get_device_capability(index) < (8, 0):
        raise NotEquivalent("vLLM's kernels are faster in float32, and on GPUs before sm_80")


def check_engine(engine: Engine, model: nn.Module) -> None:
    config = get_current_vllm_config()
    offload = config.offload_config
    if config.lora_config is not None:
        raise NotEquivalent("LoRA is on, and a fused layer would skip its adapters")
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise NotEquivalent("weights are offloaded, and so may move")
    if getattr(utils, "is_weights_pre_processed", bool)():
        raise NotEquivalent("its weights arrive repacked for vLLM's kernels")
    if any(type(module).__module__.startswith("vllm.models.") for module in model.modules()):
        raise NotEquivalent("it has kernels of its own, which read the weights")
    if current_platform.is_cuda():
        _check_gpu(engine)
    elif not current_platform.is_cpu():
        raise NotEquivalent(f"the platform is {current_platform.device_name}")


def check_parameters(function: Any, *expected: str) -> None:
    """Of a function of vLLM's that ffnkit stands in for. None of them is a public interface."""
    names = tuple(inspect.signature(function).parameters)
    if names != expected:
        raise NotEquivalent(f"this vLLM's {function.__qualname__} takes {', '.join(names)}")


def vllm_class(value: object) -> str | None:
    """The name of its class, if that is one of vLLM's own. A subclass may compute anything."""
    cls = type(value)
    return cls.__name__ if cls.__module__.startswith("vllm.model_executor.") else None
