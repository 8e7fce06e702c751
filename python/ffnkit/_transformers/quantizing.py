"""Quantises the layers of a model in place, for patch(quantize=...)."""

import sys
from collections import Counter
from typing import Any

import torch
from torch import nn

from ffnkit._models import conditions
from ffnkit._models.adopted import CompressedLinear, is_adopted
from ffnkit._models.dense import Linear
from ffnkit._models.packed import Options, QuantizedLinear
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._models.takeover import Takeover
from ffnkit._quantized import Quantized, quantize
from ffnkit._transformers.experts import are_experts
from ffnkit._transformers.placing import packed_experts
from ffnkit._transformers.planner import plan


def check_format(format: str) -> None:
    try:
        quantize(torch.zeros(1, 32, dtype=torch.float32, device="cpu"), format)
    except ValueError as error:
        raise ValueError(str(error).replace("format", "quantize", 1)) from None


def _heads_and_routers(model: nn.Module) -> set[nn.Module]:
    """Rounding costs the most accuracy in these."""
    found = set()
    for module in model.modules():
        if hasattr(module, "get_output_embeddings"):
            found.add(module.get_output_embeddings())  # type: ignore[operator]
        if any(map(are_experts, module.children())):
            found.update(child for child in module.children() if isinstance(child, nn.Linear))
    return found


def _rounded(weight: torch.Tensor, format: str) -> Quantized:
    try:
        return quantize(weight.detach(), format)
    except ValueError as error:
        raise NotEquivalent(str(error)) from None


def _is_plain_projection(module: Any, found: object) -> bool:
    if not isinstance(found, Linear) or not found.is_plain or found.matrix.is_transposed:
        return False
    return (found.matrix.weight, found.matrix.bias) == ("weight", None if module.bias is None else "bias")


def _packed_twin(module: Any, format: str, is_16_bit: bool) -> nn.Module:
    found = Takeover(plan, Options()).examine(module).plan
    if are_experts(module) and not module.has_gate:
        raise NotEquivalent("it has no gate")
    if not are_experts(module) and not _is_plain_projection(module, found):
        raise NotEquivalent("it does more than a plain nn.Linear")
    if problem := conditions.replacement_problem(module):
        raise NotEquivalent(problem)
    if is_16_bit and next(module.parameters()).dtype is torch.float32:
        raise NotEquivalent("the model keeps it in float32")  # as T5 does, whose results there overflow float16
    if not are_experts(module):
        return QuantizedLinear(_rounded(module.weight, format), module.bias, module.weight.dtype).train(module.training)
    weights = [weight.mT if module.is_transposed else weight for weight in (module.gate_up_proj, module.down_proj)]
    return packed_experts(module, [_rounded(weight, format) for weight in weights])


def _is_quantised(module: nn.Module) -> bool:
    return isinstance(module, (QuantizedLinear, CompressedLinear)) or is_adopted(module)


def _candidates(model: nn.Module) -> list[str]:
    """Paths and not modules, so that each dense weight is freed as soon as it has been replaced."""
    spared = _heads_and_routers(model)
    inside_attention = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    return [
        path
        for path, module in model.named_modules()
        if (are_experts(module) or (isinstance(module, nn.Linear) and not _is_quantised(module)))
        and module not in spared
        and module not in inside_attention
        and "lora_" not in path  # an adapter is there to be trained
    ]


def quantize_model(model: nn.Module, format: str) -> dict[str, str]:
    """Returns the layers that were left as they are, with the reasons."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    is_16_bit = any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters())
    skipped, paths = {}, _candidates(model)
    if "" in paths:
        raise ValueError("model: expected a module that holds the layers to quantise, got such a layer itself")
    for path in paths:
        module = model.get_submodule(path)
        try:
            if any(uses[id(parameter)] > 1 for parameter in module.parameters()):
                raise NotEquivalent("another layer shares its weight")
            model.set_submodule(path, _packed_twin(module, format, is_16_bit))
        except NotEquivalent as reason:
            skipped[path] = f"{type(module).__name__}: it was not quantised, since {reason}"
    if len(skipped) < len(paths) and "transformers" in sys.modules:
        from ffnkit._transformers.quantizer import refuse_to_save

        refuse_to_save(model, f"patch(quantize={format!r}) has no format on disk: keep the 16-bit checkpoint")
    return skipped
