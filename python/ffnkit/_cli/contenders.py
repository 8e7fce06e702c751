"""The two models that `ffnkit compare` sets against each other, and the float32 one that judges them."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ffnkit import PatchReport, patch, unpatch
from ffnkit._cli.errors import CommandError, first_line
from ffnkit._cli.loading import load_model
from ffnkit._models.packed import weights_of


def megabytes(model: Any) -> float:
    """Of its parameters and buffers. Tied ones count once."""
    return float(sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))) / 1e6


class Contenders:
    """Without quantised weights, both are one model, which is patched for ffnkit's turns."""

    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        self.options, self.device = options, device
        dtype = getattr(torch, options.dtype)
        self.ours = load_model(options.model, dtype, device)
        self.is_packed = bool(weights_of(self.ours))
        if self.is_packed and options.quantize:
            raise CommandError(f"--quantize: {options.model} is quantised already")
        is_apart = self.is_packed or options.quantize
        self.stock = load_model(options.model, dtype, device, decode=True) if is_apart else self.ours
        try:
            with self.patched(options.quantize) as self.first_report:
                pass
        except ValueError as error:
            raise CommandError(f"--{first_line(error)}") from None

    @contextlib.contextmanager
    def patched(self, quantize: str | None = None) -> Iterator[PatchReport]:
        yield patch(self.ours, linears=self.options.linears, quantize=quantize, quantize_x=self.options.quantize_x)
        if self.ours is self.stock:
            unpatch(self.ours)

    def in_float32(self) -> Any:
        """The stock model's last use."""
        if not self.is_packed:
            return self.stock.float()
        del self.stock  # its decoded weights have been rounded
        return load_model(self.options.model, torch.float32, self.device, decode=True)
