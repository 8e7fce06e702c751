"""What a forward computes for each token, as nested tuples such as ("times", a, b).

They leave out reshapes that keep each token's row, and casts that lose no more than ffnkit's own roundings do.
"""

from typing import Any, NamedTuple

import torch

INPUT = ("input", 0)
Tensors = dict[str, Any]  # that a forward read, by their dotted names


class Matrix(NamedTuple):
    """The operands of ("project", x, matrix)."""

    weight: str
    dtype: torch.dtype  # of the product
    weight_dtype: torch.dtype | None  # as it is stored; None if it is quantised
    is_transposed: bool = False  # stored as [K, N]
    bias: str | None = None
    rows: int | None = None  # N, if it is known

    def read(self, tensors: Tensors) -> tuple[Any, Any]:
        weight = tensors[self.weight]
        return weight.mT if self.is_transposed else weight, None if self.bias is None else tensors[self.bias]


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def factors(expression: Any) -> tuple[list[Any], float]:
    """Those that are tensors, in whatever way they were bracketed, and the product of the numbers."""
    if is_number(expression):
        return [], expression
    if expression[0] != "times":
        return [expression], 1.0
    (left, left_number), (right, right_number) = factors(expression[1]), factors(expression[2])
    return left + right, left_number * right_number


def terms(expression: Any, multiplier: float = 1.0) -> list[tuple[list[Any], float]]:
    """The factors of each term of a sum."""
    tensors, number = factors(expression)
    match tensors:
        case [("plus", left, right)]:
            return terms(left, multiplier * number) + terms(right, multiplier * number)
    return [(tensors, multiplier * number)]


def contains(expression: Any, operation: str, depth: int = 8) -> bool:
    """Near its top."""
    if type(expression) is not tuple or depth == 0:
        return False
    return expression[0] == operation or any(contains(operand, operation, depth - 1) for operand in expression[1:])
