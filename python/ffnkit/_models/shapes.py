"""The shapes of symbols: leading dimensions that count tokens, and then widths that every token has."""

from math import prod
from typing import NamedTuple

from ffnkit._models.stand_ins import NotEquivalent, StandIn


class Count(StandIn):
    """The product of some of the input's leading dimensions."""

    def __init__(self, *axes: int) -> None:
        self._axes = tuple(sorted(axes))

    def __mul__(self, other: "Count") -> "Count":
        return Count(*self._axes, *other._axes)


class Width(StandIn):
    """That of an input is unknown until it meets a weight or a number. An operation refuses an input with another."""

    def __init__(self, value: int | None = None) -> None:
        self._value = value


def known(width: Width) -> int | None:
    return width._value


def agree(ours: Count | Width, theirs: object) -> bool:
    if isinstance(ours, Count):
        return isinstance(theirs, Count) and ours._axes == theirs._axes
    if type(theirs) is int:
        theirs = Width(theirs)
    if not isinstance(theirs, Width):
        return False
    if ours._value is None:
        ours._value = theirs._value
    return theirs._value in (None, ours._value)


def all_agree(ours: tuple[Count | Width, ...], theirs: tuple[object, ...]) -> bool:
    return len(ours) == len(theirs) and all(map(agree, ours, theirs))


def _is_open(size: object) -> bool:
    return type(size) is int and size == -1


class Shape(NamedTuple):
    counts: tuple[Count, ...]
    widths: tuple[Width, ...]

    @property
    def sizes(self) -> tuple[Count | Width, ...]:
        return (*self.counts, *self.widths)

    def with_widths(self, *widths: int | None) -> "Shape":
        return Shape(self.counts, tuple(map(Width, widths)))

    def check_last(self, dim: int) -> None:
        if not self.widths or dim not in (-1, len(self.sizes) - 1):
            raise NotEquivalent("works along another dimension than the last")

    def reshaped(self, sizes: tuple[object, ...], input_counts: tuple[Count, ...]) -> "Shape":
        """The tokens may lie as the input's do or as rows. Each keeps its own elements."""
        rows = (Count(*range(len(input_counts))),)
        for counts in (rows, input_counts):
            leading, rest = sizes[: len(counts)], sizes[len(counts) :]
            pairs = zip(counts, leading, strict=False)
            if all(_is_open(size) or agree(count, size) for count, size in pairs) and (widths := self._divided(rest)):
                return Shape(counts, widths)
        raise NotEquivalent("reshapes a tensor across its tokens")

    def _divided(self, sizes: tuple[object, ...]) -> tuple[Width, ...] | None:
        if len(sizes) == len(self.widths) == 1:
            return self.widths if _is_open(sizes[0]) or agree(self.widths[0], sizes[0]) else None
        ours = [known(width) or 0 for width in self.widths]
        theirs = [size if type(size) is int and size > 0 else 0 for size in sizes]
        return tuple(map(Width, theirs)) if theirs and 0 < prod(theirs) == prod(ours) else None

    def broadcast(self, other: "Shape") -> "Shape":
        """Of two tensors that have the same tokens."""
        if all_agree(self.counts, other.counts):
            for wide, narrow in ((self, other), (other, self)):
                if len(wide.widths) == 1 and [known(width) for width in narrow.widths] == [1]:
                    return wide
            if all_agree(self.widths, other.widths):
                return self
        raise NotEquivalent("combines tensors that differ in shape")
