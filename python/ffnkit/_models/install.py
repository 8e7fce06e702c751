"""The one way to give a module another forward: a subclass of its class, made once for each class.

The subclass has the same name and signature, and holds nothing of any module. What is particular to a module is its
takeover, an attribute that does not refer back to it. So a copy runs its own weights, a deleted module is freed at
once, and all layers of a class compile to one graph.
"""

import functools
import types
import weakref
from typing import Any

from torch import nn

TAKEOVER = "_ffnkit_takeover"
_ORIGINAL = "_ffnkit_original_class"

_subclasses: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by the id of the original


def _without_ffnkit(cls: Any) -> Any:
    """A subclass of ours whose forward another library has replaced is ours no longer."""
    original, forward = cls.__dict__.get(_ORIGINAL, (None, None))
    return original if original and cls.__dict__.get("forward") is forward else cls


def original_class(module: nn.Module) -> Any:
    return _without_ffnkit(type(module))


@functools.cache
def _metaclass_for(metaclass: Any) -> type:
    """Tools that choose layers by their exact class, as quantize_dynamic does, must still find them."""

    def equals(cls: type, other: object) -> bool:
        return isinstance(other, type) and _without_ffnkit(cls) is _without_ffnkit(other)

    def hash_of(cls: type) -> int:
        return type.__hash__(cls.__dict__.get(_ORIGINAL, (cls,))[0])

    return type(metaclass.__name__, (metaclass,), {"__eq__": equals, "__hash__": hash_of})


def new_patched(cls: type) -> object:
    """Pickles name this function."""
    return object.__new__(_subclass_of(cls))


def _subclass_of(cls: Any) -> Any:
    known = _subclasses.get(id(cls))
    if known is not None and _without_ffnkit(known) is cls:
        return known

    @functools.wraps(cls.forward)
    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        takeover = self.__dict__.get(TAKEOVER)
        if takeover is None:  # another library kept this function when the module was unpatched
            return cls.forward(self, *arguments, **keywords)
        return takeover.forward(self, cls.forward, arguments, keywords)

    def reduce(self: nn.Module, protocol: int) -> Any:
        rebuild, arguments, *state = cls.__reduce_ex__(self, protocol)
        if original_class(self) is not cls:
            return rebuild, arguments, *state
        return new_patched, (cls,), *state

    namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {"forward": forward, "__reduce_ex__": reduce, _ORIGINAL: (cls, forward)}
    subclass = _subclasses[id(cls)] = _metaclass_for(cls.__class__)(cls.__name__, (cls,), namespace)
    return subclass


def is_own_forward(module: nn.Module, forward: object) -> bool:
    """Whether it is the class's forward, bound to this module."""
    return (
        isinstance(forward, types.MethodType)
        and forward.__self__ is module
        and forward.__func__ is type(module).forward
    )


def _change_class(module: nn.Module, cls: type) -> None:
    # accelerate keeps the bound forward under these names, while its hook is there and afterwards.
    bound = [name for name in ("_old_forward", "forward") if is_own_forward(module, module.__dict__.get(name))]
    module.__class__ = cls
    for name in bound:
        module.__dict__[name] = types.MethodType(type(module).forward, module)


def install(module: nn.Module, takeover: object) -> None:
    _change_class(module, _subclass_of(original_class(module)))
    module.__dict__[TAKEOVER] = takeover


def uninstall(module: nn.Module) -> Any:
    """Returns the module's takeover, or None if it had none."""
    if original_class(module) is not type(module):
        _change_class(module, original_class(module))
    return module.__dict__.pop(TAKEOVER, None)
