"""A layer's weight as ffnkit reads it. It stays in the layer's own parameters, where vLLM can load new values."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn

from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._packed import Parts
from ffnkit._quantized import Quantized
from ffnkit._vllm.formats import Stored


def check_weight(weight: Tensor | Quantized, shape: tuple[int, ...]) -> None:
    if tuple(weight.shape) != shape:
        raise NotEquivalent(f"its weight has the shape {tuple(weight.shape)}, not {shape}")
    multiple = 32 if isinstance(weight, Quantized) else 8
    if weight.device.type == "cuda" and shape[-1] % multiple:
        raise NotEquivalent(f"vLLM's kernels are faster for {shape[-1]} columns")


def _in_place_of(old: Tensor | None, new: Tensor | None) -> Tensor | None:
    """Moves a repacked array into the memory of the one that it came from, so that the model does not grow."""
    if old is None or new is None or new is old:
        return new
    if (old.dtype, old.untyped_storage().nbytes()) != (new.dtype, new.nbytes):
        return new
    return old.as_strided((new.numel(),), (1,)).view(new.shape).copy_(new)


def _refuse_saving(layer: nn.Module, prefix: str, keep_vars: bool) -> NoReturn:
    raise RuntimeError(
        f"{prefix.rstrip('.')} was repacked for ffnkit, so nothing could read it back: save without FFNKIT_VLLM"
    )


def _refuse_copying(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError("with FFNKIT_VLLM, new quantised weights must come in the checkpoint's format")


def _form(weight: Quantized) -> object:
    return weight.layout, [None if part is None else (part.dtype, part.shape, part.stride()) for part in weight.parts]


class PackedWeight:
    """Making one changes nothing yet."""

    def __init__(self, stored: Stored, read: Callable[[Stored, Any], Quantized], settings: Any) -> None:
        self._read = functools.partial(read, stored, settings)
        self._stored, self.is_loaded = stored, False
        self.value = self._read()
        experts = self.value.shape[:-2]
        check_weight(self.value, (*experts, sum(stored.merged_rows), stored.columns))

    def load(self) -> None:
        """Whenever the parameters have been filled from a checkpoint. Captured graphs keep the first addresses."""
        found = self._read()
        tuned = found.contiguous()
        tuned = Quantized.of(Parts(*map(_in_place_of, found.parts, tuned.parts)), tuned.layout)
        if not self.is_loaded:
            self.value, self.is_loaded = tuned, True
            self._guard(was_repacked=tuned.parts.data is not found.parts.data)
            return
        if _form(tuned) != _form(self.value):
            raise ValueError(
                f"ffnkit cannot reload {self.value}: its zero points or its act-order have changed in kind"
            )
        for kept, new in zip(self.value.parts, tuned.parts, strict=True):
            if kept is not None and kept.data_ptr() != new.data_ptr():
                kept.copy_(new)

    def _guard(self, was_repacked: bool) -> None:
        """vLLM can also save parameters as they lie, and overwrite them in its kernels' layouts, with no loader."""
        layer, prefix = self._stored.layer, self._stored.prefix
        if was_repacked:
            layer.register_state_dict_pre_hook(_refuse_saving)  # type: ignore[no-untyped-call]
        for name, parameter in layer.named_parameters():
            if name.startswith(prefix) and not name.endswith("bias"):
                parameter.__dict__["copy_"] = _refuse_copying

    def __repr__(self) -> str:
        return repr(_form(self.value))
