"""The one way to give a module another forward: a subclass of its class, made once for each class.

The subclass has the same name and signature, and holds nothing of any module. What is particular to a module is its
takeover, an attribute that does not refer back to it. So a copy runs its own weights, a deleted module is freed at
once, and all layers of a class compile to one graph.
"""

import copy
import copyreg
import functools
import types
import weakref
from typing import Any

from torch import nn

from ffnkit._models.projections import PROJECTIONS

TAKEOVER = "_ffnkit_takeover"
_ORIGINAL = "_ffnkit_original_class"

_subclasses: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by the id of the original


def _without_ffnkit(cls: Any) -> Any:
    """A subclass of ours whose forward another library has replaced is ours no longer."""
    original, forward = cls.__dict__.get(_ORIGINAL, (None, None))
    return original if original and cls.__dict__.get("forward") is forward else cls


def original_class(module: nn.Module) -> Any:
    return _without_ffnkit(type(module))


def has_our_forward(module: nn.Module) -> bool:
    return forward_owner(module) is not type(module)


def forward_owner(module: nn.Module) -> Any:
    """The class whose forward the module would run without ffnkit. FSDP and others may have subclassed ours."""
    owner = next(cls for cls in type(module).__mro__ if "forward" in cls.__dict__)
    return type(module) if _without_ffnkit(owner) is owner else _without_ffnkit(owner)


def _equals(cls: type, other: object) -> bool:
    return isinstance(other, type) and _without_ffnkit(cls) is _without_ffnkit(other)


def _hash(cls: type) -> int:
    return type.__hash__(cls.__dict__.get(_ORIGINAL, (cls,))[0])


@functools.cache
def _metaclass_for(metaclass: Any, is_projection: bool) -> Any:
    """Tools that choose projections by their exact class, as quantize_dynamic does, must still find them."""
    ours = type(metaclass.__name__, (metaclass,), {"__eq__": _equals, "__hash__": _hash} if is_projection else {})
    copyreg.pickle(
        ours, lambda cls: (subclass_of, cls.__dict__[_ORIGINAL][:1]) if _ORIGINAL in cls.__dict__ else cls.__qualname__
    )
    return ours


def _unpatched_copy(module: nn.Module) -> nn.Module:
    duplicate = copy.copy(module)
    uninstall(duplicate)
    return duplicate


def subclass_of(cls: Any) -> Any:
    """Pickles name this function."""
    known = _subclasses.get(id(cls))
    if known is not None and _without_ffnkit(known) is cls:
        return known

    @functools.wraps(cls.forward)
    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        takeover = self.__dict__.get(TAKEOVER)
        if takeover is None:  # another library kept this function or class when the module was unpatched
            return cls.forward(self, *arguments, **keywords)
        return takeover.forward(self, cls.forward, arguments, keywords)

    def reduce(self: nn.Module, protocol: int) -> Any:
        rebuild, arguments, *state = cls.__reduce_ex__(self, protocol)
        if TAKEOVER not in self.__dict__ and arguments == (type(self),):
            return copyreg._reconstructor, (original_class(self), object, None), *state  # type: ignore[attr-defined]
        return rebuild, arguments, *state

    namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {"forward": forward, "__reduce_ex__": reduce, _ORIGINAL: (cls, forward)}
    namespace["__prepare_scriptable__"] = _unpatched_copy  # TorchScript compiles a forward's source
    # Setting the base afterwards keeps its __init_subclass__ from entering ours in some registry.
    has_hook = any("__init_subclass__" in base.__dict__ for base in cls.__mro__[:-1])
    metaclass = _metaclass_for(cls.__class__, cls in PROJECTIONS)
    subclass = metaclass(cls.__name__, (nn.Module if has_hook else cls,), namespace)
    subclass.__bases__ = (cls,)
    _subclasses[id(cls)] = subclass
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
    if not has_our_forward(module):
        _change_class(module, subclass_of(type(module)))
    module.__dict__[TAKEOVER] = takeover


def uninstall(module: nn.Module) -> Any:
    """Returns the module's takeover, or None if it had none."""
    if original_class(module) is not type(module):
        _change_class(module, original_class(module))
    return module.__dict__.pop(TAKEOVER, None)
