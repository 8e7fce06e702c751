"""Shows that a module's forward only passes its router's choices to its experts. See symbols.py."""

from typing import Any, NamedTuple, NoReturn

from torch import nn

from ffnkit._models.symbols import NotEquivalent, Symbol, expression_of, trace


class BlockLayout(NamedTuple):
    """The names of the children. It holds outside training, for an input of three dimensions."""

    router: str
    experts: str


class _Size(Symbol):
    def __eq__(self, other: object) -> NoReturn:
        raise NotEquivalent("branches on a size")


class _Symbol(Symbol):
    def view(self, *shape: object) -> "_Symbol":
        return _Symbol("reshape", self.expression, *map(expression_of, shape))

    reshape = view

    def __iter__(self) -> Any:
        return (_Symbol("result", index, self.expression) for index in range(3))


class _Input(_Symbol):
    shape = tuple(_Size("size", dimension) for dimension in range(3))


def recognize_block(module: nn.Module) -> BlockLayout:
    calls: list[str] = []

    def attribute(name: str) -> object:
        def call(*arguments: object) -> _Symbol:
            calls.append(name)
            return _Symbol("call", name, *map(expression_of, arguments))

        if name != "training" and name not in module._modules:
            raise NotEquivalent(f"depends on self.{name}")
        return False if name == "training" else call

    expression = trace(type(module).forward, "forward", _Input("input"), attribute, {})
    if len(calls) == 2:
        sizes = [size.expression for size in _Input.shape]
        rows = ("reshape", ("input",), -1, sizes[-1])
        weights, ids = (("result", index, ("call", calls[0], rows)) for index in (1, 2))
        if expression == ("reshape", ("call", calls[1], rows, ids, weights), *sizes):
            return BlockLayout(*calls)
    raise NotEquivalent("its forward is not a router and then experts")
