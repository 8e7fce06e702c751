"""What the extension asks Python to do for each kind of tensor. Neither framework is imported before it is used."""

import importlib
import sys
from typing import Any

DTYPE_CODES = {"float32": 1, "float16": 2, "bfloat16": 3}  # as in ffnkit.h; 0 is bytes
_NUMPY, _TORCH, _TORCH_SUBCLASS = range(3)  # as in native/framework.h


def dtype_code(dtype: Any, name: str) -> int:
    """The number of a torch dtype, a NumPy dtype or scalar type, or a dtype's name."""
    label = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if label not in DTYPE_CODES:
        raise TypeError(f"{name}: expected dtype float32, float16 or bfloat16, got {label}")
    return DTYPE_CODES[label]


class _Adapter:
    def dtype_of(self, tensor: Any, name: str) -> int:
        return dtype_code(tensor.dtype, name)

    def index_dtype_of(self, tensor: Any, name: str) -> int:
        """The extension knows the valid ones itself."""
        raise TypeError(f"{name}: expected dtype int32 or int64, got {str(tensor.dtype).removeprefix('torch.')}")


class _NumPyAdapter(_Adapter):
    def __init__(self) -> None:
        self.numpy = sys.modules["numpy"]

    def dtype_of(self, tensor: Any, name: str) -> int:
        # Printing a dtype takes microseconds, but only that shows a foreign byte order.
        return dtype_code(tensor.dtype.type if tensor.dtype.isnative else tensor.dtype, name)

    def empty(self, like: Any, shape: tuple[int, ...], code: int) -> Any:
        if code != DTYPE_CODES["bfloat16"]:
            return self.numpy.empty(shape, ("u1", "f4", "f2", None, "i4", "i8")[code])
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
        torch = self.torch = sys.modules["torch"]
        self.dtypes = (torch.uint8, torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64)
        self.threads = torch.get_num_threads
        # It takes a sequence. Autograd then notices a saved tensor changing.
        self.mark_written = torch._C._increment_version
        self.wants_gradients = torch.is_grad_enabled
        self.dispatch_modes = torch._C._len_torch_dispatch_stack
        self.is_jit_tracing = getattr(torch._C, "_is_tracing", bool)  # torch is removing its JIT
        self.forward_ad = torch.autograd.forward_ad

    def is_watched(self) -> bool:
        """Whether torch is recording or transforming operations, and so must see this one."""
        return bool(self.dispatch_modes() or self.is_jit_tracing() or self.forward_ad._current_level >= 0)

    def empty(self, like: Any, shape: tuple[int, ...], code: int) -> Any:
        return like.new_empty(shape, dtype=self.dtypes[code])

    def zeros(self, like: Any, shape: tuple[int, ...], code: int) -> Any:
        return like.new_zeros(shape)

    def contiguous(self, tensor: Any) -> Any:
        return tensor.contiguous()

    def copy(self, target: Any, source: Any) -> None:
        target.copy_(source)

    def refuse_gradient(self, name: str) -> None:
        raise gradient_error(name)

    # These two serve versions of torch that have no exchange table.
    def export(self, tensor: Any) -> Any:
        return self.torch.utils.dlpack.to_dlpack(tensor.detach())

    def stream(self, tensor: Any) -> Any:
        return self.torch.cuda.current_stream(tensor.device).cuda_stream


def gradient_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} requires a gradient, but this operation has no backward; "
        "call it under torch.no_grad() or torch.inference_mode()"
    )


_adapters: dict[type[_Adapter], _Adapter] = {}


def _adapter(kind: type[_Adapter]) -> _Adapter:
    """The extension borrows it, so racing callers must all get the one that is kept, unlike with functools.cache."""
    return _adapters.get(kind) or _adapters.setdefault(kind, kind())


def describe_type(cls: type, name: str) -> tuple[int, _Adapter, object, str | None]:
    """A tensor type's kind, its adapter, its DLPack exchange table, and the library that holds its thread pool."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and issubclass(cls, torch.Tensor):
        # Any other subclass may keep its values elsewhere, or give them another meaning.
        kind = _TORCH if cls in (torch.Tensor, torch.nn.Parameter) else _TORCH_SUBCLASS
        return kind, _adapter(_TorchAdapter), getattr(cls, "__dlpack_c_exchange_api__", None), torch._C.__file__
    if numpy and issubclass(cls, numpy.ndarray) and not hasattr(cls, "mask"):
        return _NUMPY, _adapter(_NumPyAdapter), None, None
    raise TypeError(f"{name}: expected a torch tensor or a NumPy array, got {cls.__name__}")
