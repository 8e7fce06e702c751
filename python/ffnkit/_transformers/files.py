"""A checkpoint's tensors, mapped into memory from its safetensors files."""

from collections.abc import Iterable

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ffnkit._models.alignment import align

_NARROW = ("F4", "F6", "F8", "I8", "U8")  # how the names of such dtypes begin


class Files:
    def __init__(self, paths: Iterable[str]) -> None:
        self.path_of: dict[str, str] = {}
        self.narrow: dict[str, str] = {}  # the dtypes of the tensors that have 8 bits or fewer
        for path in paths:
            if not str(path).endswith(".safetensors"):
                raise ValueError(f"{path}: expected a quantised checkpoint to be in safetensors files")
            try:
                with safe_open(path, framework="pt") as file:
                    dtypes = {key: file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise ValueError(f"{path}: it is truncated, or is no safetensors file ({error})") from None
            self.path_of |= dict.fromkeys(dtypes, path)
            self.narrow |= {key: dtype for key, dtype in dtypes.items() if dtype.startswith(_NARROW)}

    def map(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Nothing is read until it is used. What has been read stays resident until all of the result is gone."""
        by_path: dict[str, list[str]] = {}
        for key in keys:
            by_path.setdefault(self.path_of[key], []).append(key)
        tensors: dict[str, Tensor] = {}
        for path, own in by_path.items():
            with safe_open(path, framework="pt") as file:
                tensors |= {key: align(file.get_tensor(key)) for key in own}
        return tensors
