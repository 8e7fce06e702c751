"""patch and unpatch. Importing this does not import torch."""

from typing import TYPE_CHECKING

from ffnkit._report import PatchReport

if TYPE_CHECKING:
    from torch import nn


def patch(
    model: "nn.Module",
    *,
    linears: bool = True,
    batch_invariant: bool = False,
    quantize: str | None = None,
    quantize_x: bool = False,
) -> PatchReport:
    """Makes a model's MLPs, experts and routers run on ffnkit, and unless ``linears`` is False its other projections.

    Only layers whose forward is shown to be equivalent are taken. No weight is changed, and no other model is
    touched. A patched layer runs its original forward in training mode, when it needs a gradient, and whenever it has
    been changed into something else, as by a LoRA adapter. The report counts those calls, with their reasons.
    ``batch_invariant`` holds for the calls that run on ffnkit.

    ``quantize`` is a format that `ffnkit.quantize` makes, such as "int4". The model's projections and experts are then
    rounded to it first, all but its head and routers, and their weights are gone for good. ``quantize_x`` permits
    rounding the inputs of quantised layers to 8 bits.
    """
    from ffnkit._models.packed import Options
    from ffnkit._transformers.walk import patch_model

    return patch_model(model, linears, Options(batch_invariant, quantize_x), quantize)


def unpatch(model: "nn.Module") -> int:
    """Undoes `patch`, and returns the number of layers restored. It refuses a model whose 16-bit weights are gone."""
    from ffnkit._transformers.walk import unpatch_model

    return unpatch_model(model)
