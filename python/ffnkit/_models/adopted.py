"""Makes projections of the quantised layers that other libraries have loaded. They keep their own tensors.

Most get a row in the table of projections, and are then taken over like any other. compressed-tensors' have no
forward of their own to fall back on: a hook on the model expands them all before it first runs. So they change class,
and the hook is set aside.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ffnkit._models import packed as packed_layers
from ffnkit._models.install import original_class
from ffnkit._models.projections import PROJECTIONS, Projection, stored
from ffnkit._owners.loaded import COMPRESSED_TENSORS, OWNERS, Owner, checked_weight
from ffnkit._quantized import Quantized

_VIEW = "_ffnkit_view"
_OWN_FORWARD = "_ffnkit_own_forward"
_HOOK = "ct_decompress_hook"  # the attribute that holds its handle
_HOOK_SET_ASIDE = "_ffnkit_decompress_hook"


class _View(NamedTuple):
    weight: Quantized | str
    signature: list[Any]
    tensors: list[Tensor]  # held, so that no others can come to lie at their addresses


def _signature(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.data_ptr(), None if value.is_inference() else value._version


def _weight(owner: Owner, layer: nn.Module) -> Quantized | str:
    """Read again whenever the layer has changed."""
    state = owner.state(layer)
    signature, view = [_signature(value) for value in state], layer.__dict__.get(_VIEW)
    if view is None or view.signature != signature:
        with torch.inference_mode(False), torch.no_grad():  # it outlives this call
            tensors = [value.data for value in state if isinstance(value, Tensor)]
            view = layer.__dict__[_VIEW] = _View(checked_weight(owner, layer), signature, tensors)
    return view.weight


def _weight_and_bias(owner: Owner, layer: nn.Module) -> tuple[Any, Any]:
    if torch.compiler.is_compiling():
        return "is another library's, and a graph could not tell when that changes it", None
    bias: Any = layer.bias
    return _weight(owner, layer), None if bias is None else bias.float()


class CompressedLinear(nn.Linear):
    """A compressed-tensors layer that stays packed."""

    options = packed_layers.Options()

    @property
    def packed(self) -> Quantized:
        weight = self.__dict__[_VIEW].weight if torch.compiler.is_compiling() else _weight(COMPRESSED_TENSORS, self)
        if isinstance(weight, str):
            raise ValueError(f"a patched layer of compressed-tensors has changed, and now {weight}; unpatch the model")
        return weight

    def forward(self, input: Tensor) -> Tensor:
        return packed_layers.packed_linear(input, self.packed, self.bias, self.options)

    # A graph reads the last view, so these two renew it.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        bias = self._parameters["bias"]
        for part in self._parameters.values():
            if part is not None:
                part.data = fn(part.data) if part is bias else packed_layers.moved(part.data, fn)
        _weight(COMPRESSED_TENSORS, self)
        return self

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        _weight(COMPRESSED_TENSORS, self)


PROJECTIONS[CompressedLinear] = Projection(
    "ffnkit._models.adopted.CompressedLinear.forward",
    (packed_layers, "call", "ffnkit._calls.call"),
    lambda layer: (layer.packed, stored(layer, "bias")),
)


def _owner_of(cls: type) -> Owner | None:
    return OWNERS.get(f"{cls.__module__}.{cls.__qualname__}")


def is_adopted(module: nn.Module) -> bool:
    return _owner_of(original_class(module)) is not None


def _compressed_problem(layer: Any) -> str | None:
    if type(layer) is not nn.Linear:
        return "is no nn.Linear"
    forward = getattr(layer.__dict__.get("forward"), "__code__", None)
    if forward is None or forward.co_name != "quantized_forward":
        return "has had its forward replaced"
    weight = _weight(COMPRESSED_TENSORS, layer)
    return weight if isinstance(weight, str) else None


def _rotates_at_run_time(model: Any) -> bool:
    transforms = getattr(getattr(getattr(model, "hf_quantizer", None), "compressor", None), "transform_config", None)
    schemes = transforms.config_groups.values() if transforms else ()
    return any(use.is_online() for scheme in schemes for use in scheme.apply)


def _adopt_compressed(model: Any) -> str | None:
    """All of its layers, or else none, with the reason."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if getattr(module, "quantization_status", None) == "compressed" and module.quantization_scheme.weights
    }
    if _rotates_at_run_time(model):
        return "it needs rotations that transformers leaves out, and ffnkit.load does not"
    for name, layer in layers.items():
        if problem := _compressed_problem(layer):
            return f"compressed-tensors will expand all of it, since {name} {problem}"
    for layer in layers.values():
        layer.__dict__[_OWN_FORWARD] = layer.__dict__.pop("forward")
        layer.__class__ = CompressedLinear
    handle = model.__dict__.pop(_HOOK)
    model.__dict__[_HOOK_SET_ASIDE] = model._forward_pre_hooks[handle.id]
    handle.remove()
    return None


def adopt(model: nn.Module) -> dict[str, str]:
    """Returns the models of compressed-tensors that it had to leave, with the reasons."""
    skipped = {}
    for name, module in model.named_modules():
        cls = original_class(module)
        if (owner := _owner_of(cls)) and cls not in PROJECTIONS:
            forward = f"{cls.__module__}.{cls.__qualname__}.forward"
            PROJECTIONS[cls] = Projection(forward, None, functools.partial(_weight_and_bias, owner))
        if _HOOK in module.__dict__ and (problem := _adopt_compressed(module)):
            skipped[name] = f"{type(module).__name__}: {problem}"
    return skipped


def _release_compressed(model: nn.Module) -> None:
    for layer in model.modules():
        if _OWN_FORWARD in layer.__dict__:
            layer.__class__, layer.__dict__["forward"] = nn.Linear, layer.__dict__.pop(_OWN_FORWARD)
            layer.__dict__.pop("options", None)
    model.__dict__[_HOOK] = model.register_forward_pre_hook(model.__dict__.pop(_HOOK_SET_ASIDE))


def release(model: nn.Module) -> None:
    """compressed-tensors' layers go back only together with the hook, without which they cannot run."""
    for module in model.modules():
        if _HOOK_SET_ASIDE in module.__dict__:
            _release_compressed(module)
        if not isinstance(module, CompressedLinear):
            module.__dict__.pop(_VIEW, None)
