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
    """A matrix as ``diag(signs) @ kron(small, S).T``, where S is Sylvester's matrix of the size that remains."""

    size: int
    small: Tensor
    signs: Tensor | None = None  # None if all are 1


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
            return Factors(size, small, None if (signs == 1).all() else signs)
        power //= 2
    return Factors(size, matrix.T.float().contiguous())


class Rotation:
    """``x @ matrix[order][:, order] / sqrt(size)`` for each run of x, or with `inverse` the same by the transpose.

    It is no module, so that its arrays are never cast, and a model's state has no names that its owner would not know.
    """

    def __init__(self, factors: Factors, order: Tensor | None, inverse: bool) -> None:
        self.size, self.small, self.signs = factors
        self.orders = [] if order is None else [order.argsort(), order]
        self.inverse = inverse

    def _follow(self, device: torch.device) -> None:
        with torch.inference_mode(False):  # they outlive this call
            self.signs = None if self.signs is None else self.signs.to(device)
            self.orders = [order.to(device) for order in self.orders]
            self.small = self.small.to(device)

    def _signed(self, runs: Tensor) -> Tensor:
        return runs if self.signs is None else runs * self.signs.to(runs.dtype)

    def _multiply(self, runs: Tensor) -> Tensor:
        scale: float = self.size**-0.5
        if len(self.small) > _LARGEST_FACTOR:  # it has no structure, as when it was learned
            return (linear(runs.float(), self.small.T if self.inverse else self.small) * scale).to(runs.dtype)
        if self.inverse:
            return self._signed(hadamard(runs, scale=scale, matrix=self.small, transpose=True))
        return hadamard(self._signed(runs), scale=scale, matrix=self.small)

    def __call__(self, x: Tensor) -> Tensor:
        if self.small.device != x.device:
            self._follow(x.device)
        runs = torch.unflatten(x, -1, (-1, self.size))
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
