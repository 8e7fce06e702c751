"""Runs ordinary Python on real objects while torch.compile traces a function, which leaves nothing in the graph."""

from typing import Any


def real(context: Any, name: str) -> Any:
    """What a variable of the function that is being traced stands for."""
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize().value


def constant(context: Any, name: str) -> Any:
    """The same for a variable that the function made itself, from constants."""
    return context.get_local(name).as_python_constant()
