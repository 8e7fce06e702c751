"""patch, unpatch and their report. Importing this does not import torch."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


@dataclass
class PatchReport:
    """Module names, each with what now runs it or why it was left alone. Print it for a summary."""

    replaced: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        if not self.replaced and not self.skipped:
            return "ffnkit replaced nothing: the model has no feed-forward layer that it recognises"
        lines = [f"ffnkit replaced {len(self.replaced)} of {len(self.replaced) + len(self.skipped)} layers"]
        for verdict, entries in (("replaced", self.replaced), ("left alone", self.skipped)):
            alike = Counter((_without_numbers(name), text) for name, text in entries.items())
            for (pattern, text), count in alike.items():
                only = next(name for name in entries if (_without_numbers(name), entries[name]) == (pattern, text))
                lines.append(f"  {verdict} {f'{count} × {pattern}' if count > 1 else only or 'the model'}: {text}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return str(self)


def _without_numbers(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def patch(model: "nn.Module", *, linears: bool = False, batch_invariant: bool = False) -> PatchReport:
    """Makes a model's gated MLPs, experts and routers, and with ``linears`` its other nn.Linear layers, run on ffnkit.

    Only layers whose forward is shown to be equivalent are taken. No weight is copied or moved. A patched layer uses
    its original forward whenever it needs a gradient or has since been changed, as by a LoRA adapter or a hook.
    ``batch_invariant`` holds for the layers that the report lists as replaced. transformers keeps the choice of
    experts in the config, so other layers and models that share that object move to ffnkit too, without the flag.
    """
    from ffnkit._models.install import install

    report = PatchReport()
    install(model, linears, batch_invariant, report.replaced, report.skipped)
    return report


def unpatch(model: "nn.Module") -> int:
    """Undoes `patch`, and returns the number of layers restored."""
    from ffnkit._models.install import uninstall

    return uninstall(model)
