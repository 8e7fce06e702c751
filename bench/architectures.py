"""Patches a tiny random model of every architecture in transformers, and compares its outputs with stock's.

The profiler shows which products were left to torch. One counts as a feed-forward product if it lies within an MLP or a
layer of experts, or is any other nn.Linear's outside attention. Exits with 1 after a wrong output or an exception.
"""

import argparse
import random
import re
import sys
import warnings
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import ffnkit
import torch
import transformers
from tiny_models import ARCHITECTURES, CAUSAL, build, first_output
from torch import nn

TOLERANCE = 1e-3  # of the error's norm over the output's, in float32
PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::_grouped_mm"}
FUSED = {"ffnkit::mlp", "ffnkit::moe", "ffnkit::moe_block"}
FEED_FORWARD = re.compile("mlp|ffn|feed_?forward|glu$|moe(block|layer)?$|expert|router|gat(e|ing)$|intermediate", re.I)
ATTENTION = re.compile("Attention|Attn|Mixer|DeltaNet")
_MODULE = "module "


@dataclass
class Outcome:
    name: str
    unbuilt: str = ""
    fault: str = ""
    is_fused: bool = False
    left: dict[str, str] = field(default_factory=dict)  # modules with products in torch, and the report's reasons

    def __str__(self) -> str:
        if self.unbuilt or self.fault:
            return f"{self.name}: " + (f"FAULT: {self.fault}" if self.fault else f"not built ({self.unbuilt})")
        reasons = "".join(f"\n  left to torch: {reason}" for reason in dict.fromkeys(self.left.values()))
        return f"{self.name}: {'fused' if self.is_fused else 'not fused'}{reasons}"


def profiled(model: nn.Module, inputs: dict[str, Any]) -> tuple[torch.Tensor, Any]:
    """Each module's call is an event too. Hooks would keep ffnkit from skipping children."""
    paths, call = {module: path for path, module in model.named_modules()}, nn.Module._call_impl

    def recorded(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        with torch.profiler.record_function(_MODULE + paths[module] if module in paths else "a stranger"):
            return call(module, *arguments, **keywords)

    with mock.patch.object(nn.Module, "_call_impl", recorded), torch.profiler.profile() as profile:
        output = first_output(model, inputs)
    return output, profile.events()


def callers(event: Any) -> list[str]:
    """The modules that were running, from the innermost out."""
    paths = []
    while event := event.cpu_parent:
        if event.name.startswith(_MODULE):
            paths.append(event.name.removeprefix(_MODULE))
    return paths


def products_left(model: nn.Module, events: Any, report: ffnkit.PatchReport) -> dict[str, str]:
    left = {}
    for paths in (callers(event) for event in events if event.name in PRODUCTS):
        modules = [model.get_submodule(path) for path in paths]
        classes = [type(module).__name__ for module in modules]
        is_projection = isinstance(modules[0], (nn.Linear, transformers.Conv1D))
        if not any(map(ATTENTION.search, classes)) and (is_projection or any(map(FEED_FORWARD.search, classes))):
            reasons = (report.skipped.get(path) or next(iter(report.fallbacks.get(path, ())), None) for path in paths)
            left[paths[0]] = next(filter(None, reasons), f"{classes[0]}, with no reason in the report")
    return left


def distance(output: torch.Tensor, expected: torch.Tensor) -> float:
    return float((output - expected).norm() / expected.norm().clamp(min=1e-30))


@torch.no_grad()
def is_unstable(model: nn.Module, inputs: dict[str, Any], expected: torch.Tensor) -> bool:
    """Whether noise in the last bits moves stock's output too, as where a router nearly ties. It spoils the model."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.mul_(1 + 1e-6 * torch.randn_like(parameter))
    return distance(first_output(model, inputs), expected) > TOLERANCE


def examine(name: str, seed: int, redraws: int = 2) -> Outcome:
    try:
        model, inputs = build(name, seed)
    except ValueError as reason:
        return Outcome(name, unbuilt=str(reason))
    expected = first_output(model, inputs)
    try:
        report = ffnkit.patch(model)
        direct = first_output(model, inputs)
        watched, events = profiled(model, inputs)
        left = products_left(model, events, report)
        ffnkit.unpatch(model)
    except Exception as exception:
        return Outcome(name, fault=repr(exception))
    if not all((error := distance(output, expected)) <= TOLERANCE for output in (direct, watched)):
        if redraws and is_unstable(model, inputs, expected):
            return examine(name, seed + 1, redraws - 1)
        return Outcome(name, fault=f"its output is off by {error:.1e}")
    return Outcome(name, is_fused=any(event.name in FUSED for event in events), left=left)


def print_totals(title: str, outcomes: list[Outcome]) -> None:
    built = [outcome for outcome in outcomes if not outcome.unbuilt]
    right = [outcome for outcome in built if not outcome.fault]
    whole, fused = sum(not outcome.left for outcome in right), sum(outcome.is_fused for outcome in right)
    if built:
        print(
            f"{title}: {len(built)} of {len(outcomes)} built, {len(built) - len(right)} faults; "
            f"{whole} ({whole / len(built):.1%}) run every feed-forward product on ffnkit, "
            f"and {fused} ({fused / len(built):.1%}) run fused layers"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL_TYPE", help="the default is all")
    parser.add_argument("--causal", action="store_true", help="only causal language models")
    parser.add_argument("--sample", type=int, metavar="COUNT", help="only so many, drawn with --seed")
    parser.add_argument("--seed", type=int, default=0, help="of the sample and the weights")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ARCHITECTURES):
        parser.error(f"transformers {transformers.__version__} has no {', '.join(sorted(unknown))}")
    names = options.names or (CAUSAL if options.causal else ARCHITECTURES)
    if options.sample:
        names = random.Random(options.seed).sample(names, min(options.sample, len(names)))

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    outcomes = []
    for name in names:
        outcomes.append(examine(name, options.seed))
        print(outcomes[-1], flush=True)
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    print_totals("Causal language models", [outcome for outcome in outcomes if outcome.name in CAUSAL])
    print_totals("Other models", [outcome for outcome in outcomes if outcome.name not in CAUSAL])
    return int(any(outcome.fault for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
