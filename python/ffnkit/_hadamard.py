"""The Hadamard transform."""

from ffnkit._calls import Tensor, call, number
from ffnkit._options import choice, positive


def hadamard(
    x: Tensor,
    *,
    scale: float = 1.0,
    family: str = "fht",
    order: int | None = None,
    matrix: Tensor | None = None,
    block: int | None = None,
    transpose: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """``scale * kron(M, S) @ row`` for each row, where M is K by K and S is Sylvester's matrix of a power of two.

    ``family`` is "fht" (the fast-hadamard-transform package's) or "quarot", and decides K and M. ``order`` forces K,
    and ``matrix`` supplies M. ``block`` transforms each run of so many elements instead of the whole row.
    ``transpose`` uses ``M.T``, as the inverse does. ``out`` may be ``x``. In torch it is differentiable in ``x``.
    """
    code, scale = choice("family", family, ("fht", "quarot")), number("scale", scale)
    result: Tensor = call(
        "hadamard", x, scale, code, positive("order", order), matrix, positive("block", block), transpose, out
    )
    return result
