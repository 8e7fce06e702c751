"""Checks the options that are not tensors, and encodes them for the extension."""

CONSTANT_WEIGHTS, BATCH_INVARIANT, QUANTIZE_X = 1, 2, 4  # as in ffnkit.h


def flags(constant_weights: bool, batch_invariant: bool, quantize_x: bool = False) -> int:
    if not (constant_weights or batch_invariant or quantize_x):
        return 0
    return (
        (CONSTANT_WEIGHTS if constant_weights else 0)
        + (BATCH_INVARIANT if batch_invariant else 0)
        + (QUANTIZE_X if quantize_x else 0)
    )


def choice(name: str, value: object, choices: tuple[str, ...]) -> int:
    """The value's place among the choices, which are in the order of ffnkit.h."""
    if value not in choices:
        raise ValueError(f"{name}: expected one of {', '.join(map(repr, choices))}, got {value!r}")
    return choices.index(value)


def positive(name: str, value: int | None) -> int:
    """To the library, 0 means the default."""
    if value == 0 or (isinstance(value, int) and value < 0):
        raise ValueError(f"{name}: expected a positive integer, got {value}")
    return 0 if value is None else value
