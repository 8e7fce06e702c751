"""Functions and hooks of transformers that are known by name, and not by tracing."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from ffnkit._models.conditions import IDLE_HOOKS
from ffnkit._models.sandbox import origin
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._models.vocabulary import FUNCTIONS, activating

_FORMULAS = {
    "activations.AccurateGELUActivation.forward": "gelu_tanh",
    "activations.FastGELUActivation.forward": "gelu_tanh",
    "activations.GELUActivation._gelu_python": "gelu",
    "activations.GELUTanh._gelu_tanh_python": "gelu_tanh",
    "activations.NewGELUActivation.forward": "gelu_tanh",
    "models.bloom.modeling_bloom.BloomGelu.forward": "gelu_tanh",
}
_CAPTURING_HOOK = re.compile(r"transformers\.utils\.output_capturing\.\w+\.<locals>\.output_capturing_hook")


def _in_chunks(forward_fn: Callable[..., Any], chunk_size: int, chunk_dim: int, *input_tensors: Any) -> Any:
    if chunk_size > 0:
        raise NotEquivalent("takes its tokens in chunks")
    return forward_fn(*input_tensors)


def _maybe_autocast(device_type: str, enabled: bool = True) -> Any:
    if enabled:
        raise NotEquivalent("turns autocast on")
    return nullcontext()


def _captures_nothing(hook: Any) -> bool:
    """The first call that asks for any extra output leaves a hook on every router, for good."""
    if not _CAPTURING_HOOK.fullmatch(origin(hook)):
        return False
    key = hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents
    return key not in (hook.__globals__["_active_collector"].get() or ())


FUNCTIONS.update({f"transformers.{name}": activating(function) for name, function in _FORMULAS.items()})
FUNCTIONS["transformers.pytorch_utils.apply_chunking_to_forward"] = _in_chunks
FUNCTIONS["transformers.utils.generic.maybe_autocast"] = _maybe_autocast
IDLE_HOOKS.append(_captures_nothing)
