"""The operations as torch.ops.ffnkit, for compilers, tracers, transforms, the profiler and tensor subclasses."""

import ast
import copy
import sys
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ffnkit import _native
from ffnkit._imports import when_imported
from ffnkit._packed import Packed
from ffnkit._torch import derivatives, quantized_product, quantizing, weights
from ffnkit._torch.checks import check_readable

_library = torch.library.Library("ffnkit", "DEF")  # type: ignore[no-untyped-call]
_PER_TOKEN = ("c", "ids", "weights", "residual", "out")  # arguments with the leading dimensions of the first


class Operator:
    """Its schema has the extension's arguments.

    `keeps_out` adds `out` to them, for an operation that leaves parts of it alone. `differentiable` names the arguments
    that an eager call has a backward for.
    """

    def __init__(
        self,
        name: str,
        fake: Callable[..., Any],
        multiply_adds: Callable[..., int] | None = None,
        *,
        results: str = "Tensor",
        keeps_out: bool = False,
        differentiable: tuple[str, ...] = (),
    ) -> None:
        self.name = self.operation = name
        self.fake, self.multiply_adds = fake, multiply_adds
        self.keeps_out, self.differentiable = keeps_out, differentiable
        arguments = _native.arguments[name] + [("Tensor?", "out", None)] * keeps_out
        self.kinds, self.names, self.defaults = zip(*arguments, strict=True)
        self.results, self.takes_out = results, results == "Tensor"
        self.with_derivative = getattr(derivatives, name)
        self.default_values = tuple(ast.literal_eval(text) for text in self.defaults if text)
        self.optional_places = {name: place for place, (_, name, default) in enumerate(arguments) if default}
        self.weight_width = 1  # the arguments that a weight takes in the schema
        self.spread_places: list[int] = []  # of the weights that take several

    def for_quantized_weights(self, name: str) -> "Operator":
        """The same operation, where each weight is spread over several arguments. All else has a backward."""
        twin = copy.copy(self)
        twin.name, twin.differentiable = name, (*self.names, "out")
        twin.weight_width = weights.LISTED_WIDTH if "Weight?" in self.kinds else weights.WIDTH
        twin.spread_places = [place for place, kind in enumerate(self.kinds) if kind.startswith("Weight")]
        return twin

    def _schema_of(self, kind: str, name: str, default: str | None) -> str:
        if not kind.startswith("Weight") or self.weight_width == 1:
            return f"{kind.replace('Weight', 'Tensor')} {name}" + (f"={default}" if default else "")
        if self.weight_width == weights.WIDTH:
            return weights.schema_of(name)
        return weights.listed_schema_of(name, kind == "Weight?")

    def spread(self, arguments: list[Any]) -> list[Any]:
        """From the extension's arguments to the schema's."""
        if "has_gate" in self.names and arguments[1] is None:  # the schema wants a tensor even then
            arguments = [arguments[0], arguments[2], *arguments[2:]]
        if self.weight_width == 1:
            return arguments
        convert = weights.spread if self.weight_width == weights.WIDTH else weights.listed
        result: list[Any] = []
        for kind, value in zip(self.kinds, arguments, strict=True):
            result += convert(value) if kind.startswith("Weight") else [value]
        return result

    def gathered(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """And back. The dispatcher leaves out the last arguments if they have their defaults."""
        width, result = self.weight_width, list(arguments)
        convert = weights.gathered if width == weights.WIDTH else weights.unlisted
        for place in self.spread_places:
            result[place : place + width] = [convert(result[place : place + width])]
        missing = len(self.kinds) - len(result)
        return (*result, *self.default_values[len(self.default_values) - missing :])

    def named(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self.names, arguments, strict=True))

    def define(self) -> None:
        name, schema = self.name, ", ".join(map(self._schema_of, self.kinds, self.names, self.defaults))
        library: Any = _library
        library.define(f"{name}({schema}) -> {self.results}")
        library.impl(name, self.run, "CompositeExplicitAutograd")
        library.impl(name, self.run_under_autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(f"ffnkit::{name}", self.run_on_shapes, lib=_library)
        self.overload = getattr(torch.ops.ffnkit, name).default
        self.overload.shortcut = self.shortcut  # in every process, since any may load code that another compiled

    def _check_shapes(self, arguments: tuple[Any, ...]) -> None:
        """Has the library refuse what it would, by running it on no tokens and on weights that take no memory."""
        if isinstance(arguments[0], Packed):  # with no other operand to disagree with
            return
        shapes = {
            name: (0, value.shape[-1]) if name in (self.names[0], *_PER_TOKEN) and value.ndim else tuple(value.shape)
            for name, value in zip(self.names, arguments, strict=True)
            if isinstance(value, (Tensor, Packed))
        }
        sizes = [size for shape in shapes.values() for size in shape]
        if any(isinstance(value, (torch.SymInt, torch.SymFloat)) for value in tree_leaves([sizes, arguments])):
            return
        with _disable_current_modes(), torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
            stand_ins = self.named(arguments)
            for name, shape in shapes.items():
                like = arguments[0] if isinstance(stand_ins[name], Packed) else stand_ins[name]
                stand_ins[name] = torch.empty((), dtype=like.dtype, device="cpu").expand(shape)
            self._run_kernel(tuple(stand_ins.values()))

    def run_on_shapes(self, *given: Any) -> Any:
        arguments = self.gathered(given)
        self._check_shapes(arguments)
        return self.fake(**self.named(arguments))

    def _with_out(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self.keeps_out:
            return (*arguments, None) if self.takes_out else arguments
        # An operator changes no argument, so its result starts as a copy.
        *others, out = arguments
        return (*others, None if out is None else out.clone(memory_format=torch.contiguous_format))

    def run(self, *given: Any) -> Any:
        return self._run_kernel(self.gathered(given))

    def _run_kernel(self, arguments: tuple[Any, ...]) -> Any:
        with torch._C.DisableTorchFunction():  # they have had their turn
            result = _native.kernels[self.operation](*self._with_out(arguments))
            if result is not NotImplemented:
                return result
            for name, tensor in weights.named_tensors(zip(self.names, arguments, strict=True)):
                check_readable(name, tensor, in_kernel=True)
        raise TypeError(f"{', '.join(self.names[:2])} or a later argument: expected tensors that DLPack can describe")

    def shortcut(self, *given: Any, **optional: Any) -> Any:
        """For Inductor's code, which is past autograd and subclasses. Only arguments with defaults may come by name."""
        if torch.autograd.profiler._is_profiler_enabled:
            return self.overload(*given, **optional)
        arguments = list(self.gathered(given))
        for name, value in optional.items():
            arguments[self.optional_places[name]] = value
        with torch._C.DisableTorchFunction():
            result = _native.kernels[self.operation](*self._with_out(tuple(arguments)))
        return self.overload(*given, **optional) if result is NotImplemented else result

    def run_under_autograd(self, keys: Any, *given: Any) -> Any:
        arguments = self.gathered(given)
        # A second pass through Python would double the host's time.
        if not self.keeps_out or arguments[-1] is None:
            result = _native.direct[self.operation](*self._with_out(arguments))
            if result is not NotImplemented:
                return result
        if any(derivatives.is_wanted(value) for value in tree_leaves(given)):
            self._check_shapes(arguments)
            return self.with_derivative(**self.named(arguments))
        internals: Any = torch._C
        with internals._AutoDispatchBelowAutograd():
            return self.overload.redispatch(keys & internals._after_autograd_keyset, *given)


def _rows_like(x: Tensor, columns: int, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], columns), dtype=dtype)


def _rows(x: Tensor) -> int:
    return x.shape[:-1].numel()


def _result_of(weight: str) -> Callable[..., Tensor]:
    """For an operation whose result has a column for each row of that weight."""
    return lambda **given: _rows_like(given["x"], given[weight].shape[-2], _DTYPES[given.get("out_dtype", 0)])


def _sizes(*matrices: Any) -> int:
    """Of one expert's."""
    return sum(prod(matrix.shape[-2:]) for matrix in matrices if matrix is not None)


def _layer_sizes(gate: Any, up: Any, down: Any, has_gate: bool = True, **_: Any) -> int:
    return _sizes(gate if has_gate else None, up, down)


def _block_multiply_adds(x: Tensor, router: Any, shared_gate: Any, top_k: int, **given: Any) -> int:
    shared = (given[f"shared_expert_{name}"] for name in ("gate", "up", "down"))
    return _rows(x) * (_sizes(router, shared_gate, *shared) + top_k * _layer_sizes(**given))


# The functions get the arguments by name.
_DTYPES = derivatives.DTYPES
_PLAIN = (
    Operator("linear", _result_of("weight"), lambda x, weight, **_: _rows(x) * _sizes(weight)),
    Operator("gated_linear", _result_of("gate"), lambda x, gate, up, **_: _rows(x) * _sizes(gate, up)),
    Operator("mlp", _result_of("down"), lambda x, **given: _rows(x) * _layer_sizes(**given)),
    Operator(
        "gemm",
        lambda a, b, out_dtype, **_: _rows_like(a, b.shape[-1], _DTYPES[out_dtype]),
        lambda a, b, **_: _rows(a) * b.numel(),
    ),
    Operator("act_and_mul", lambda x, **_: _rows_like(x, x.shape[-1] // 2)),
    Operator("moe", _result_of("down"), lambda ids, **given: ids.numel() * _layer_sizes(**given)),
    Operator("hadamard", lambda x, **_: _rows_like(x, x.shape[-1]), differentiable=("x", "out")),
    Operator("grouped_linear", _result_of("weight"), lambda x, weight, **_: _rows(x) * _sizes(weight), keeps_out=True),
    Operator(
        "route",
        lambda logits, top_k, **_: (_rows_like(logits, top_k, torch.float32), _rows_like(logits, top_k, torch.int64)),
        results="(Tensor, Tensor)",
    ),
    Operator("moe_block", _result_of("down"), _block_multiply_adds),
)
_DEQUANTIZE = Operator(
    "dequantize", lambda weight, out_dtype: weight.parts.data.new_empty(weight.shape, dtype=_DTYPES[out_dtype])
)

# Both are by the name of the operation.
OPERATORS = {operator.name: operator for operator in _PLAIN}
QUANTIZED_OPERATORS = {
    operator.name: operator.for_quantized_weights(f"quantized_{operator.name}")
    for operator in _PLAIN
    if "Weight" in operator.kinds
} | {"dequantize": _DEQUANTIZE.for_quantized_weights("dequantize")}

_ALL = (*OPERATORS.values(), *QUANTIZED_OPERATORS.values())
for _operator in _ALL:
    _operator.define()
quantized_product.define(_library)
quantizing.define(_library)


def _flop_formula(operator: Operator, multiply_adds: Callable[..., int]) -> Callable[..., int]:
    return lambda *given, **_: 2 * multiply_adds(**operator.named(operator.gathered(given)))


def _register_with_flop_counter() -> None:
    """As for torch's own operators, only products count."""
    register = sys.modules["torch.utils.flop_counter"].register_flop_formula
    for operator in _ALL:
        if operator.multiply_adds:
            formula = _flop_formula(operator, operator.multiply_adds)
            register(getattr(torch.ops.ffnkit, operator.name), get_raw=True)(formula)


when_imported("torch.utils.flop_counter", _register_with_flop_counter)
