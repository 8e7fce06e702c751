"""A weight that may be quantised, among an operator's arguments: one for each of its parts, and one for its layout."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils import _pytree

from ffnkit._packed import Layout, Packed, Parts

WIDTH = len(Parts._fields) + 1
LISTED_WIDTH = 3


def schema_of(name: str) -> str:
    return ", ".join(
        [f"Tensor {name}", *(f"Tensor? {name}_{part}" for part in Parts._fields[1:]), f"SymInt[] {name}_layout"]
    )


def spread(weight: Tensor | Packed) -> tuple[Any, ...]:
    """An ordinary tensor has an empty layout."""
    return (*weight.parts, list(weight.layout)) if isinstance(weight, Packed) else (*Parts(weight), [])


def gathered(arguments: Sequence[Any]) -> Any:
    """A compiled model comes this way on every call, so it skips the named tuples' own constructors."""
    layout = arguments[-1]
    return Packed(tuple.__new__(Parts, arguments[:-1]), tuple.__new__(Layout, layout)) if layout else arguments[0]


def listed_schema_of(name: str, is_optional: bool) -> str:
    """With a list of the other parts, for an operator that would otherwise have more arguments than torch allows."""
    return f"Tensor{'?' * is_optional} {name}, Tensor?[] {name}_parts, SymInt[] {name}_layout"


def listed(weight: Tensor | Packed | None) -> tuple[Any, ...]:
    return (
        (weight.parts.data, list(weight.parts[1:]), list(weight.layout))
        if isinstance(weight, Packed)
        else (weight, [], [])
    )


def unlisted(arguments: Sequence[Any]) -> Any:
    data, others, layout = arguments
    return gathered((data, *others, layout))


def named_tensors(arguments: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Tensor]]:
    """The parts of a quantised weight are named as in ``gate.scales``."""
    for name, value in arguments:
        if isinstance(value, Packed):
            yield from named_tensors(zip([f"{name}.{part}" for part in Parts._fields], value.parts, strict=True))
        elif isinstance(value, Tensor):
            yield name, value


def register_as_a_tree(cls: type[Packed]) -> None:
    """So that torch.export takes a weight as an input."""
    _pytree.register_pytree_node(
        cls,
        lambda weight: ([tuple(weight.parts)], list(weight.layout)),
        lambda children, layout: cls.of(Parts(*next(iter(children))), Layout(*layout)),
        serialized_type_name=f"ffnkit.{cls.__name__}",
        flatten_with_keys_fn=lambda weight: ([(_pytree.GetAttrKey("parts"), tuple(weight.parts))], list(weight.layout)),
    )
