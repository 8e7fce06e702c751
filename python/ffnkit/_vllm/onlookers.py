"""Finds the layers that a model's code does more with than call. It expects their weights in vLLM's own layouts."""

import ast
import functools
import inspect
import sys
from collections.abc import Iterator

from torch import nn

_NO_MODELS = ("abc.", "builtins.", "torch.", "typing.")
_BEFORE_THE_HOOK = ("__init__", "load_weights")
_INSIDES = ("weight", "qweight", "qzeros", "scales", "w13_", "w2_", "quant_method", "scheme")
_HARMLESS_READS = ("dtype", "device")
_HARMLESS_CALLS = ("isinstance", "maybe_fused_act_quant")


def _nodes_with_parents(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.FunctionDef) and child.name in _BEFORE_THE_HOOK):
            yield child, node
            yield from _nodes_with_parents(child)


def _looks_inside(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    """Or hands it on to code that might."""
    match parent := parents[node]:
        case ast.Attribute(attr=name):
            return name.startswith(_INSIDES) and getattr(parents[parent], "attr", None) not in _HARMLESS_READS
        case ast.Call(func=function):
            return function is not node and getattr(function, "id", None) not in _HARMLESS_CALLS
        case ast.Compare() | ast.If() | ast.IfExp() | ast.BoolOp():
            return False
    return True


@functools.cache
def _names_in(module_name: str) -> frozenset[str]:
    parents = dict(_nodes_with_parents(ast.parse(inspect.getsource(sys.modules[module_name]))))
    reads = [node for node in parents if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)]
    return frozenset(node.attr for node in reads if _looks_inside(node, parents))


def onlooker(model: nn.Module, paths: list[str], known: tuple[str, ...] = ()) -> str | None:
    """The Python module of an ancestor that looks inside the layer with these paths, unless its prefix is known."""
    for path in paths:
        *names, own_name = path.split(".")
        ancestors = [model.get_submodule(".".join(names[:depth])) for depth in range(len(names) + 1)]
        for source in dict.fromkeys(cls.__module__ for ancestor in ancestors for cls in type(ancestor).__mro__):
            if not f"{source}.".startswith(_NO_MODELS + known) and own_name in _names_in(source):
                return source
    return None
