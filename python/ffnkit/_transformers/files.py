"""A checkpoint's tensors, mapped into memory from its safetensors files."""

from collections.abc import Iterable

from safetensors import safe_open
from torch import Tensor


class Files:
    def __init__(self, paths: Iterable[str]) -> None:
        self.path_of: dict[str, str] = {}
        for path in paths:
            if not str(path).endswith(".safetensors"):
                raise ValueError(f"{path}: expected a quantised checkpoint to be in safetensors files")
            with safe_open(path, framework="pt") as file:
                self.path_of |= dict.fromkeys(file.keys(), path)

    def map(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Nothing is read until it is used. What has been read stays resident until all of the result is gone."""
        by_path: dict[str, list[str]] = {}
        for key in keys:
            by_path.setdefault(self.path_of[key], []).append(key)
        tensors: dict[str, Tensor] = {}
        for path, own in by_path.items():
            with safe_open(path, framework="pt") as file:
                tensors |= {key: file.get_tensor(key) for key in own}
        return tensors
