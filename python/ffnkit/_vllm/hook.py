"""Joins vLLM's loading of a model, and the key of its compile cache."""

import functools
import hashlib
import inspect
import logging
from typing import Any

from ffnkit import _native

_log = logging.getLogger("vllm.ffnkit")


def attach() -> None:
    from vllm import envs
    from vllm.model_executor.model_loader import base_loader

    process = base_loader.process_weights_after_loading
    names = list(inspect.signature(process).parameters)
    if names != ["model", "model_config", "target_device"]:
        raise TypeError(f"this vLLM's process_weights_after_loading takes {', '.join(names)}")

    # vLLM loads a compiled graph without looking at the model, so the key says which layers run here, and how.
    key = hashlib.sha256(_native.version.encode())
    envs.environment_variables["FFNKIT_VLLM"] = key.hexdigest
    if "FFNKIT_VLLM" not in envs.compile_factors():
        raise LookupError("this vLLM's compile cache would not tell ffnkit's graphs from its own")

    @functools.wraps(process)
    def take_and_process(model: Any, model_config: Any, target_device: Any) -> None:
        try:
            from ffnkit._vllm.walk import Walk

            walk = Walk(model, model_config.dtype, target_device)
        except Exception as reason:
            _log.warning("ffnkit takes nothing of %s: %s", type(model).__name__, reason)
            process(model, model_config, target_device)
            return
        walk.take_layers()
        process(model, model_config, target_device)
        walk.fuse_layers()
        walk.join_compiler()
        key.update(walk.fingerprint().encode())
        _log.info("%s", walk.summary)

    base_loader.process_weights_after_loading = take_and_process
