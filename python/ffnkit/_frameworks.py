"""What the extension asks Python to do for each kind of tensor. Neither framework is imported before it is used."""

import importlib
import sys
from typing import Any

from ffnkit import _native

# By their numbers in ffnkit.h; 0 is a workspace's.
DTYPE_NAMES = ("uint8", "float32", "float16", "bfloat16", "int32", "int64")
DTYPE_CODES = {name: _native.dtypes[name][0] for name in DTYPE_NAMES if "float" in name}
_SMALL_FLOAT_CODES = {"float8_e4m3fn": _native.dtypes["fp8"][0], "float8_e8m0fnu": _native.dtypes["e8m0"][0]}
_PART_CODES = DTYPE_CODES | _SMALL_FLOAT_CODES


def _label(dtype: Any) -> str:
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def dtype_code(dtype: Any, name: str) -> int:
    """The number of a torch dtype, a NumPy dtype or scalar type, or a dtype's name."""
    label = _label(dtype)
    if label not in DTYPE_CODES:
        raise TypeError(f"{name}: expected dtype float32, float16 or bfloat16, got {label}")
    return DTYPE_CODES[label]


class _Adapter:
    def _dtype(self, tensor: Any) -> Any:
        return tensor.dtype

    def dtype_of(self, tensor: Any, name: str) -> int:
        return dtype_code(self._dtype(tensor), name)

    def part_dtype_of(self, tensor: Any, name: str) -> int:
        """The extension knows the valid integers itself."""
        label = _label(self._dtype(tensor))
        if label not in _PART_CODES:
            raise TypeError(f"{name}: expected a dtype that quantised formats have, got {label}")
        return _PART_CODES[label]

    def index_dtype_of(self, tensor: Any, name: str) -> int:
        """The extension knows the valid ones itself."""
        raise TypeError(f"{name}: expected dtype int32 or int64, got {str(tensor.dtype).removeprefix('torch.')}")


class _NumPyAdapter(_Adapter):
    def __init__(self) -> None:
        self.numpy = sys.modules["numpy"]

    def _dtype(self, tensor: Any) -> Any:
        # Printing a dtype takes microseconds, but only that shows a foreign byte order.
        return tensor.dtype.type if tensor.dtype.isnative else tensor.dtype

    def empty(self, like: Any, shape: tuple[int, ...], code: int) -> Any:
        if code != DTYPE_CODES["bfloat16"]:
            return self.numpy.empty(shape, DTYPE_NAMES[code])
        try:
            return self.numpy.empty(shape, importlib.import_module("ml_dtypes").bfloat16)
        except ImportError:
            raise TypeError("out_dtype: NumPy needs the ml_dtypes package for bfloat16") from None

    def zeros(self, like: Any, shape: tuple[int, ...], code: int) -> Any:
        return self.numpy.zeros(shape, like.dtype)

    def contiguous(self, array: Any) -> Any:
        return self.numpy.ascontiguousarray(array)

    def copy(self, target: Any, source: Any) -> None:
        target[...] = source


class _TorchAdapter(_Adapter):
    def __init__(self) -> None:
        torch = sys.modules["torch"]
        self.dtypes = tuple(getattr(torch, name) for name in DTYPE_NAMES)
        # It takes a sequence. Autograd then notices a saved tensor changing.
        self.mark_written = torch._C._increment_version

        # The rest is for native/torch.c.
        self.library = torch._C.__file__
        self.exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        self.address, self.is_neg = torch._C.TensorBase._cdata, torch._C.TensorBase.is_neg
        self.wants_gradients = torch.is_grad_enabled
        self.has_function_modes = torch._C._is_torch_function_mode_enabled
        self.forward_ad, self.forward_ad_level = torch.autograd.forward_ad, "_current_level"
        self.is_profiling = torch._C._autograd._profiler_enabled  # this thread; the flag is for any thread
        self.profiler, self.profiler_flag = torch.autograd.profiler, "_is_profiler_enabled"
        # Every tracer, dispatch mode and transform adds a key to its thread's calls. Only two are there without any.
        keys, key = torch._C.DispatchKeySet, torch._C.DispatchKey
        self.added_keys, self.bits_of_keys = torch._C._dispatch_tls_local_include_set, keys.raw_repr
        self.unusual_keys = ~(keys(key.BackendSelect) | keys(key.ADInplaceOrView)).raw_repr()

    def empty(self, like: Any, shape: tuple[int, ...], code: int) -> Any:
        return like.new_empty(*shape, dtype=self.dtypes[code])

    def zeros(self, like: Any, shape: tuple[int, ...], code: int) -> Any:
        return like.new_zeros(*shape)

    def contiguous(self, tensor: Any) -> Any:
        return tensor.contiguous()

    def copy(self, target: Any, source: Any) -> None:
        target.copy_(source)


_adapters: dict[type[_Adapter], _Adapter] = {}


def _adapter(kind: type[_Adapter]) -> _Adapter:
    """The extension borrows it, so racing callers must all get the one that is kept, unlike with functools.cache."""
    return _adapters.get(kind) or _adapters.setdefault(kind, kind())


def intercepts(cls: Any) -> bool:
    """Whether a type of torch tensor has its own say in operations. A Parameter that only adds attributes has none."""
    torch = sys.modules["torch"]
    sees_functions = cls is not torch.Tensor and cls.__torch_function__ is not torch._C._disabled_torch_function_impl
    return sees_functions or cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _is_plain_array(cls: Any, ndarray: Any) -> bool:
    """Whether its values are those in its memory, as a memmap's are, with no mask, unit or arithmetic of its own."""
    protocols = ("__array_ufunc__", "__array_function__")
    return not hasattr(cls, "mask") and all(getattr(cls, name) is getattr(ndarray, name) for name in protocols)


def describe_type(cls: Any, name: str) -> tuple[_Adapter, bool, bool]:
    """A tensor type's adapter, whether it is torch's, and whether it intercepts."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and issubclass(cls, torch.Tensor):
        return _adapter(_TorchAdapter), True, intercepts(cls)
    if not numpy or not issubclass(cls, numpy.ndarray):
        raise TypeError(f"{name}: expected a torch tensor or a NumPy array, got {cls.__name__}")
    if not _is_plain_array(cls, numpy.ndarray):
        raise TypeError(
            f"{name}: expected a plain NumPy array, got {cls.__name__}, whose mask or meaning would be lost"
        )
    return _adapter(_NumPyAdapter), False, False
