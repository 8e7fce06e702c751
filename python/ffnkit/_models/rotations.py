"""Multiplies a layer's input or output by a checkpoint's own matrix: through `hadamard`, if it has that structure."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ffnkit._hadamard import hadamard
from ffnkit._operations import linear

_LARGEST_FACTOR = 256  # that hadamard takes
_ROWS_AT_ONCE = 256  # of a matrix that is being checked


class Factors(NamedTuple):
    """The matrix is ``diag(signs) @ kron(small, S).T``, with S Sylvester's. Without `small`, `whole` holds it."""

    size: int
    signs: Tensor | None = None  # None if all are 1
    small: Tensor | None = None
    whole: Tensor | None = None


def _gives(matrix: Tensor, signs: Tensor, small: Tensor) -> bool:
    size = len(matrix)
    for start in range(0, size, _ROWS_AT_ONCE):
        expected = matrix[start : start + _ROWS_AT_ONCE].float()
        diagonal = torch.zeros_like(expected)
        diagonal.diagonal(start).copy_(signs[start : start + _ROWS_AT_ONCE])
        if not torch.equal(hadamard(diagonal, matrix=small), expected):
            return False
    return True


def factorize(matrix: Tensor) -> Factors:
    """With as much of it in S as possible. Every element is checked."""
    size = len(matrix)
    power = size & -size
    while power and size // power <= _LARGEST_FACTOR:
        small = matrix[::power, ::power].T.float().contiguous()
        signs = torch.where(matrix[:, 0].float() == small[0].repeat_interleave(power), 1.0, -1.0).float()
        if _gives(matrix, signs, small):
            return Factors(size, None if (signs == 1).all() else signs, small)
        power //= 2
    return Factors(size, whole=matrix.float())


class Rotation:
    """``x @ matrix[order][:, order] / sqrt(size)`` for each run of x, or with `inverse` the same by the transpose.

    It is no module, so that its arrays are never cast, and a model's state has no names that its owner would not know.
    """

    def __init__(self, factors: Factors, order: Tensor | None, inverse: bool) -> None:
        self.factors, self.inverse = factors, inverse
        self.orders = () if order is None else (order.argsort(), order)

    def _follow(self, device: torch.device) -> None:
        size, *arrays = self.factors
        self.factors = Factors(size, *(None if array is None else array.to(device) for array in arrays))  # type: ignore[attr-defined]
        self.orders = tuple(order.to(device) for order in self.orders)  # type: ignore[assignment]

    def _multiply(self, runs: Tensor) -> Tensor:
        size, signs, small, whole = self.factors
        if whole is not None:
            return (linear(runs.float(), whole if self.inverse else whole.T) * size**-0.5).to(runs.dtype)
        if signs is not None and not self.inverse:
            runs = runs * signs.to(runs.dtype)
        runs = hadamard(runs, scale=size**-0.5, matrix=small, transpose=self.inverse)
        return runs * signs.to(runs.dtype) if signs is not None and self.inverse else runs

    def __call__(self, x: Tensor) -> Tensor:
        size, _, small, whole = self.factors
        if (small if whole is None else whole).device != x.device:  # type: ignore[union-attr]
            with torch.inference_mode(False):  # they outlive this call
                self._follow(x.device)
        runs = x.unflatten(-1, (-1, size))
        if not self.orders:
            return self._multiply(runs).flatten(-2)
        return self._multiply(runs[..., self.orders[0]])[..., self.orders[1]].flatten(-2)


def _rotate_input(rotation: Rotation, module: nn.Module, arguments: tuple[Any, ...]) -> Tensor:
    return rotation(*arguments)


def _rotate_output(rotation: Rotation, module: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> Tensor:
    return rotation(output)


def rotate(module: nn.Module, location: str, rotation: Rotation) -> None:
    """Each rotation goes outside those that the module has already."""
    if location == "input":
        module.register_forward_pre_hook(functools.partial(_rotate_input, rotation), prepend=True)
    else:
        module.register_forward_hook(functools.partial(_rotate_output, rotation))
