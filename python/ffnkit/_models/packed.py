"""Layers whose weights stay packed. Their own forward is ffnkit's, with a gradient for x and none for the weight."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ffnkit._activation import Activation
from ffnkit._calls import call
from ffnkit._experts import moe
from ffnkit._models.gates import Split
from ffnkit._options import flags
from ffnkit._packed import Parts
from ffnkit._quantized import Quantized

_BUFFERS = tuple(f"packed_{part}" for part in Parts._fields)
_READING_METHODS = ("T", "float", "mT", "reshape", "size", "t", "transpose", "type", "unsqueeze", "view")


@dataclass
class Options:
    """What `patch` or `load` was told, and passes on to each call."""

    batch_invariant: bool = False
    quantize_x: bool = False
    constant_weights: bool = False
    flags: int = field(init=False)  # these, as the extension takes them
    keywords: dict[str, Any] = field(init=False)  # and as the operations do

    def __post_init__(self) -> None:
        self.flags = flags(self.constant_weights, self.batch_invariant, self.quantize_x)
        self.keywords = {"batch_invariant": self.batch_invariant, "quantize_x": self.quantize_x}
        if self.constant_weights:
            self.keywords["constant_weights"] = True


may_autocast = torch._C._is_any_autocast_enabled  # far quicker than asking about one kind of device


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def moved(part: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """What a module's `to` or `half` would make of it, but for any change of dtype."""
    probe = convert(part.new_empty(0))
    return convert(part) if probe.dtype is part.dtype else part.to(probe.device)


@functools.cache
def _present_buffers(present: tuple[bool, ...]) -> tuple[tuple[int, str], ...]:
    """Layers share them, because whatever a layer has to itself has left the cache by the next token."""
    return tuple((index, name) for index, name in enumerate(_BUFFERS) if present[index])


class PackedWeight(nn.Module):
    """Holds a `Quantized` as buffers, which follow the module to a device but never to a dtype."""

    _buffers: dict[str, Any]

    def hold(self, weight: Quantized) -> Self:
        for name, part in zip(_BUFFERS, weight.parts, strict=True):
            self.register_buffer(name, part)
        self._packed = weight
        self._present = _present_buffers(tuple(part is not None for part in weight.parts))
        return self

    @property
    def packed(self) -> Quantized:
        """Made anew if a buffer has been replaced, as accelerate and torch.export do behind the module's back."""
        weight, buffers = self._packed, self._buffers
        parts = weight.parts
        for index, name in self._present:
            if buffers[name] is not parts[index]:
                weight = Quantized.of(Parts(*(buffers[name] for name in _BUFFERS)), weight.layout)
                if not torch.compiler.is_compiling():
                    self._packed = weight
                break
        return weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept = {name: self._buffers.pop(name) for _, name in self._present}
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            kept = {name: moved(part, fn) for name, part in kept.items()}
        finally:
            self._buffers.update(kept)
        return self.hold(self.packed)  # which lets go of the old arrays

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        if self.packed_permutation is not None:  # another layer may share it
            self._buffers["packed_permutation"] = self._buffers["packed_permutation"].clone()
        super()._load_from_state_dict(*arguments, **keywords)

    def extra_repr(self) -> str:
        return f"format={self.packed.format}, shape={self.packed.shape}"


class _LayerWeight(Quantized):
    """A packed layer's `weight`, for code that was written for a tensor.

    That mostly asks for its dtype or device. A model that computes with it gets its values, decoded for that one use.
    """

    dtype: torch.dtype
    requires_grad = False
    _is_hf_initialized = True  # which keeps a model's initialisers away from it

    def _refuse_change(self) -> NoReturn:
        raise TypeError(
            f"weight: it is packed as {self.format}, so it cannot be changed in place, as by merging an adapter into it"
        )

    @property
    def data(self) -> NoReturn:
        self._refuse_change()

    @data.setter
    def data(self, _: Any) -> NoReturn:
        self._refuse_change()

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        """It stays packed unless a dtype is asked for."""
        if any(isinstance(each, (torch.dtype, Tensor)) for each in (*arguments, *keywords.values())):
            return self.dequantize(self.dtype).to(*arguments, **keywords)
        weight = super().to(*arguments, **keywords)
        weight.dtype = self.dtype
        return weight

    def __getattr__(self, name: str) -> Any:
        if name not in _READING_METHODS:
            raise AttributeError(f"the weight of a packed layer is an ffnkit.Quantized, which has no {name}")
        return getattr(self.dequantize(self.dtype), name)

    def __matmul__(self, other: Tensor) -> Any:
        return self.dequantize(self.dtype) @ other

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function.__name__.endswith("_") and not function.__name__.endswith("__"):
            target = (*arguments, *(keywords or {}).values())[0]
            if isinstance(target, cls):
                target._refuse_change()
        decoded = tree_map_only(cls, lambda weight: weight.dequantize(weight.dtype), (arguments, keywords or {}))
        return function(*decoded[0], **decoded[1])


def packed_linear(x: Tensor, weight: Quantized, bias: Tensor | None, options: Options) -> Tensor:
    """What `F.linear` would give, under autocast too."""
    if may_autocast() and (dtype := autocast_dtype(x)):
        x = x.to(dtype)
    if bias is not None and bias.dtype is not x.dtype:
        bias = bias.float()
    result: Tensor = call("linear", x, weight, bias, 0, options.flags, None, None, None, None, None, 0, None)
    return result


class QuantizedLinear(PackedWeight, nn.Linear):
    """It is an nn.Linear, so that adapters and other tools find it. `dtype` is that of the weight that it replaces."""

    def __init__(self, weight: Quantized, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", bias)
        self.compute_dtype, self.options = dtype, Options()
        self.hold(weight)

    @property
    def weight(self) -> Any:  # type: ignore[override]
        weight = _LayerWeight.of(self.packed.parts, self.packed.layout)
        weight.dtype = self.compute_dtype
        return weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.compute_dtype = fn(self.packed.parts.data.new_empty(0, dtype=self.compute_dtype)).dtype
        return self

    def forward(self, input: Tensor) -> Tensor:
        # `self.bias` looks among the parameters only after a failed search.
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401
        return packed_linear(input, self.packed, bias, self.options)

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, format={self.packed.format}"


class QuantizedExperts(nn.Module):
    """Stands in for transformers' experts. `weights` are gate, up and down, or else gate and up as one, and down.

    `split` says how the rows of the one, and its bias, divide into the two.
    """

    def __init__(
        self,
        weights: Sequence[Quantized],
        biases: Sequence[nn.Parameter | None],
        activation: Activation | str,
        split: Split,
    ) -> None:
        super().__init__()
        self.matrices: Any = nn.ModuleList(PackedWeight().hold(weight) for weight in weights)
        self.gate_up_proj_bias, self.down_proj_bias = biases
        self.activation, self.split, self.options = activation, split, Options()

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        *first, down = [matrix.packed for matrix in self.matrices]
        gate, up = first if len(first) == 2 else self.split.gate_and_up(first[0], -2)
        both_biases, dtype = self.gate_up_proj_bias, hidden_states.dtype
        gate_bias, up_bias = (None, None) if both_biases is None else self.split.gate_and_up(both_biases.to(dtype), -1)
        return moe(
            hidden_states,
            gate,
            up,
            down,
            top_k_index,
            top_k_weights if top_k_weights.dtype is dtype else top_k_weights.float(),
            activation=self.activation,
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=None if self.down_proj_bias is None else self.down_proj_bias.to(dtype),
            **self.options.keywords,
        )


def share_permutations(module: nn.Module) -> None:
    """Among its children. Gate and up run as one tuned product only if their permutations are the same array."""
    known: list[Tensor] = []
    for child in module.children():
        if not isinstance(child, PackedWeight) or (own := child.packed.permutation) is None:
            continue
        equal = [other for other in known if other.device == own.device and torch.equal(other, own)]
        if equal:
            child.hold(Quantized.of(child.packed.parts._replace(permutation=equal[0]), child.packed.layout))
        else:
            known.append(own)


def weights_of(module: nn.Module) -> list[Quantized]:
    """Those that it or its descendants hold."""
    return [each.packed for each in module.modules() if isinstance(each, PackedWeight)]
