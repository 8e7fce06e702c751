"""Finds the plan for any module, with all that is known of transformers."""

from contextlib import suppress

from torch import nn

from ffnkit._models.facts import Facts
from ffnkit._models.inline import InlineLinear
from ffnkit._models.planning import plan_by_tracing
from ffnkit._models.plans import Plan
from ffnkit._models.signatures import Signature
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._models.tracer import Tracer
from ffnkit._transformers import vocabulary  # noqa: F401
from ffnkit._transformers.llama4 import Llama4Block, is_llama4_block


def plan(module: nn.Module, signature: Signature) -> tuple[Facts, Plan | str]:
    """Pickles name this function."""
    tracer = Tracer(module, signature)
    try:
        return tracer.facts, (Llama4Block if is_llama4_block(module) else plan_by_tracing)(tracer)
    except NotEquivalent as reason:
        second = Tracer(module, signature)
        with suppress(NotEquivalent):
            return second.facts, InlineLinear(second)
        return tracer.facts, str(reason)
