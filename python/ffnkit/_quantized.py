"""The public face of a quantised weight."""

import math
import sys
from typing import Any, Self

from ffnkit import _arrays
from ffnkit._calls import call
from ffnkit._checkpoint import TRANSPOSED, check_array, describe
from ffnkit._encoding import encode, layout_for
from ffnkit._frameworks import DTYPE_CODES, dtype_code
from ffnkit._imports import when_imported
from ffnkit._packed import Layout, Packed, Parts
from ffnkit._repacking import tuned_layout


class Quantized(Packed):
    """A quantised weight of logical shape ``[N, K]`` or ``[E, N, K]``, which goes wherever a weight goes.

    The arrays are torch tensors or NumPy arrays exactly as the checkpoint holds them, and are not copied. ``block`` is
    the ``(rows, columns)`` that one scale covers; without it or ``order``, the scales must divide the weight evenly.
    ``order`` is GPTQ's ``g_idx``. With ``permutation``, stored column j is the weight's column ``permutation[j]``.
    ``columns`` is K, where the last word of each row is padded.

    ``w[a:b]``, ``w[0::2]``, ``w[e]``, ``w[:, a:b]`` and ``w.chunk(2, dim=-2)`` are views of rows and experts.
    """

    def __init__(
        self,
        format: str,
        data: Any,
        scales: Any = None,
        *,
        zeros: Any = None,
        order: Any = None,
        tensor_scale: Any = None,
        block: tuple[int, int] | None = None,
        permutation: Any = None,
        columns: int | None = None,
    ) -> None:
        given = Parts(data, scales, zeros, order, tensor_scale, permutation)
        self.parts, self.layout = describe(format, given, block, columns)

    @property
    def format(self) -> str:
        return self.layout.format.name.removesuffix("_packed")

    @property
    def block(self) -> tuple[int, int]:
        return self.layout.block_rows, self.layout.block_columns

    @property
    def device(self) -> Any:
        """A torch device, or "cpu" for NumPy."""
        return _arrays.device_of(self.parts.data)

    @property
    def nbytes(self) -> int:
        return sum(math.prod(part.shape) * part.itemsize for part in self.parts if part is not None)

    def _as_in_a_checkpoint(self, array: Any) -> Any:
        return array.swapaxes(-1, -2) if self.format in TRANSPOSED else array

    @property
    def data(self) -> Any:
        return self._as_in_a_checkpoint(self.parts.data)

    @property
    def scales(self) -> Any:
        return self._as_in_a_checkpoint(self.parts.scales)

    @property
    def zeros(self) -> Any:
        return self._as_in_a_checkpoint(self.parts.zeros)

    @property
    def order(self) -> Any:
        """None if it only counted off even groups."""
        return self.parts.order

    @property
    def tensor_scale(self) -> Any:
        return self.parts.tensor_scale

    @property
    def permutation(self) -> Any:
        return self.parts.permutation

    def dequantize(self, dtype: Any = None) -> Any:
        """The values, as float32 unless ``dtype`` is float16 or bfloat16."""
        return call("dequantize", self, dtype_code("float32" if dtype is None else dtype, "dtype"), None)

    def to(self, device: Any) -> Self:
        """The same weight on a device. No array changes its dtype."""
        if not _arrays.is_torch(self.parts.data):
            if str(device) != "cpu":
                raise ValueError(f"device: expected 'cpu' for a weight of NumPy arrays, got {device!r}")
            return self
        if not isinstance(device, (str, int, sys.modules["torch"].device)):
            raise TypeError(f"device: expected a device, since a quantised weight has no other dtype, got {device!r}")
        return self._with(
            Parts(*(None if part is None else part.to(device=device) for part in self.parts)), self.layout
        )

    def contiguous(self) -> Self:
        """The same values, in a layout that the tuned kernels read; often the weight itself.

        GPTQ and AWQ become "int4". An activation order becomes a ``permutation``, and zero points that say nothing go.
        """
        return self._with(*tuned_layout(self))

    def _with(self, parts: Parts, layout: Layout) -> Self:
        is_same = all(new is old for new, old in zip(parts, self.parts, strict=True))
        return self if is_same else self.of(parts, layout)

    def __repr__(self) -> str:
        return f"Quantized({self.format!r}, shape={self.shape}, block={self.block}, device={str(self.device)!r})"


def quantize(weight: Any, format: str, *, block: tuple[int, int] | None = None) -> Quantized:
    """Rounds a weight of ``[N, K]`` or ``[E, N, K]`` to nearest, in "int4", "int8", "fp8", "mxfp4", "q8_0" or "q4_0".

    ``block`` is the ``(rows, columns)`` that one scale covers. By default that is a row in "int8" and "fp8", and in
    "int4" the largest of 128, 64 and 32 columns that divides K. The result is on the weight's device, and is a constant
    to autograd.
    """
    check_array("weight", weight, tuple(DTYPE_CODES))
    layout = layout_for(tuple(weight.shape), format, block)
    if not _arrays.is_torch(weight):
        return Quantized.of(Parts(*encode(weight, layout)), layout)
    from ffnkit._torch import quantizing

    return Quantized.of(Parts(*quantizing.quantize(weight, layout)), layout)


def _register_with_torch() -> None:
    from ffnkit._torch import weights

    weights.register_as_a_tree(Quantized)


when_imported("torch", _register_with_torch)
