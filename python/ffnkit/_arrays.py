"""The few things that quantised weights do to their arrays and that torch and NumPy spell differently."""

import sys
from typing import Any


def is_torch(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def device_of(array: Any) -> Any:
    return array.device if is_torch(array) else "cpu"


def _dtype(like: Any, name: str) -> Any:
    return getattr(sys.modules["torch" if is_torch(like) else "numpy"], name)


def empty(like: Any, shape: tuple[int, ...], dtype: str | None = None) -> Any:
    """In the framework and on the device of `like`, whose dtype is the default."""
    kind = like.dtype if dtype is None else _dtype(like, dtype)
    return like.new_empty(shape, dtype=kind) if is_torch(like) else sys.modules["numpy"].empty(shape, kind)


def count_to(like: Any, end: int) -> Any:
    """0, 1 and so on, as int32."""
    if is_torch(like):
        return sys.modules["torch"].arange(end, dtype=_dtype(like, "int32"), device=like.device)
    return sys.modules["numpy"].arange(end, dtype="int32")


def viewed_as(array: Any, dtype: str) -> Any:
    return array.view(_dtype(array, dtype))


def strides(array: Any) -> tuple[int, ...]:
    """In elements."""
    return tuple(array.stride()) if is_torch(array) else tuple(stride // array.itemsize for stride in array.strides)


def dense(array: Any) -> Any:
    """A copy without gaps."""
    result = empty(array, tuple(array.shape))
    result[...] = array
    return result


def sort(array: Any) -> tuple[Any, Any]:
    """Along the last dimension and stably: the values, and as int32 where each came from."""
    if is_torch(array):
        values, places = array.sort(stable=True)
        return values, places.int()
    numpy = sys.modules["numpy"]
    places = array.argsort(kind="stable")
    return numpy.take_along_axis(array, places, -1), places.astype("int32")


def values_are_known(array: Any) -> bool:
    """False while a graph is traced or captured, and of a tensor that has only a shape."""
    if not is_torch(array):
        return True
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling() or array.is_meta:
        return False
    if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return not (array.is_cuda and torch.cuda.is_current_stream_capturing())
