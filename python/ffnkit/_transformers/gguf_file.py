"""A GGUF file as the source of a model's weights, packed and dense."""

import gc
import os
import re
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from ffnkit._packed import FORMATS
from ffnkit._quantized import Quantized
from ffnkit._transformers.gguf_config import config_for
from ffnkit._transformers.placing import Placer, shapes_of_experts
from ffnkit._transformers.quantizer import Source

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_FORMAT_NAMES = {format.code - 256: name for name, format in FORMATS.items()}  # by GGUF's numbers
_EXPERTS = ("gate_proj", "up_proj", "down_proj")
_ROPE_FACTORS = "rope_freqs.weight"
_PIECE = 1 << 20  # elements of an embedding that are decoded at once


class _Stored(NamedTuple):
    """Where a tensor lies. The gguf package's reader is not kept, since it holds an array for each token."""

    name: str
    path: str
    offset: int
    size: int
    kind: gguf.GGMLQuantizationType
    shape: tuple[int, ...]

    def rows(self, mapping: torch.UntypedStorage | None = None) -> Tensor:
        """Their bytes. Without the file's mapping they get their own, whose pages go with them."""
        own = (_mapped(self.path) if mapping is None else mapping)[self.offset : self.offset + self.size]
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(own).view(*self.shape[:-1], -1)


def _mapped(path: str) -> Any:
    return torch.UntypedStorage.from_file(path, False, os.path.getsize(path))


def _paths_of_parts(path: str, count: int) -> list[str]:
    first = f"-00001-of-{count:05}.gguf"
    if not path.endswith(first):
        raise ValueError(f"expected the first of its {count} parts, whose name ends in {first}")
    return [f"{path.removesuffix(first)}-{part:05}-of-{count:05}.gguf" for part in range(2, count + 1)]


def _read_header(path: str) -> tuple[dict[str, Any], dict[str, _Stored]]:
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError) as error:
        raise ValueError(f"it is truncated, or is no GGUF file that the gguf package reads ({error})") from None
    if reader.byte_order != "I":
        raise ValueError("its byte order is not this machine's")
    is_wanted = re.compile(r"(?!tokenizer\.)|.*_token_id").match
    fields = {name: field.contents() for name, field in reader.fields.items() if is_wanted(name)}
    tensors = {
        each.name: _Stored(
            each.name, path, each.data_offset, each.n_bytes, each.tensor_type, tuple(map(int, each.shape[::-1]))
        )
        for each in reader.tensors
    }
    return fields, tensors


def _decoded(stored: _Stored, dtype: torch.dtype) -> Tensor:
    """Piece by piece, each through its own mapping, so that only the result stays in memory."""
    if len(stored.shape) == 1:
        return _decoded(stored._replace(shape=(1, *stored.shape)), dtype)[0]
    result = torch.empty(stored.shape, dtype=dtype)
    height = max(_PIECE // result[0].numel(), 1)
    for row in range(0, len(result), height):
        try:
            values = gguf.dequantize(stored.rows()[row : row + height].numpy(), stored.kind)
        except NotImplementedError:
            raise ValueError(f"{stored.name}: its type is {stored.kind.name}, which gguf cannot decode") from None
        result[row : row + height] = torch.from_numpy(values)
    return result


def _in_halves(rows: Tensor, head_dim: int) -> Tensor:
    """GGUF's Llama rotates neighbouring rows of a head together, and transformers' rotates its two halves."""
    return torch.unflatten(rows, 0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


class GgufFile(Source):
    def __init__(self, path: str, dtype: torch.dtype) -> None:
        super().__init__("a model from a GGUF file has no format that transformers could load: keep the file")
        try:
            fields, self.tensors = _read_header(path)
            count = fields.get("split.count", 1)
            for part in _paths_of_parts(path, count) if count > 1 else ():
                self.tensors |= _read_header(part)[1]
            self.config = config_for(fields, {name: stored.shape for name, stored in self.tensors.items()})
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        gc.collect()  # the reader's arrays, before the weights come
        self.architecture, self.dtype = fields["general.architecture"], dtype
        self.mappings = {path: _mapped(path) for path in {stored.path for stored in self.tensors.values()}}
        self.dense: dict[str, Tensor] = {}  # `place` fills it, and transformers then loads it

    def _take(self, name: str, shape: tuple[int, ...]) -> _Stored:
        if name not in self.tensors:
            raise ValueError(f"expected a tensor {name} in the GGUF file, got none")
        stored = self.tensors.pop(name)
        if stored.shape != shape:
            raise ValueError(f"{name}: expected shape {shape}, got {stored.shape}")
        return stored

    def _has_rotated_rows(self, stored: _Stored) -> bool:
        return self.architecture == "llama" and bool(re.search(r"\.attn_[qk]\.", stored.name))

    def _bytes(self, stored: _Stored) -> Tensor:
        if self._has_rotated_rows(stored):
            return _in_halves(stored.rows(), self.config.head_dim)
        return stored.rows(self.mappings[stored.path])

    def _packed(self, stored: _Stored) -> Quantized:
        if stored.kind not in _FORMAT_NAMES:
            raise ValueError(f"{stored.name}: its type is {stored.kind.name}, which ffnkit does not run")
        return Quantized(_FORMAT_NAMES[stored.kind], self._bytes(stored))

    def _values(self, stored: _Stored) -> Tensor:
        if self.architecture.startswith("gemma") and stored.name.endswith("norm.weight"):
            return (_decoded(stored, torch.float32) - 1).to(self.dtype)  # the file has Gemma's 1 added already
        if _FLOATS.get(stored.kind.name) is self.dtype and len(stored.shape) > 1:
            return self._bytes(stored).view(self.dtype)
        values = _decoded(stored, self.dtype)
        return _in_halves(values, self.config.head_dim) if self._has_rotated_rows(stored) else values

    def _place_experts(self, placer: Placer, path: str, names: Any) -> None:
        shapes = shapes_of_experts(placer.model.get_submodule(path))
        experts, columns, rows = shapes["down_proj"]
        stored = [
            self._take(f"{names.get_name(f'{path}.{name}')}.weight", shape)
            for name, shape in zip(_EXPERTS, [(experts, rows, columns)] * 2 + [shapes["down_proj"]], strict=True)
        ]
        if all(each.kind.name in _FLOATS for each in stored):
            gate, up, self.dense[f"{path}.down_proj"] = map(self._values, stored)
            self.dense[f"{path}.gate_up_proj"] = torch.cat([gate, up], 1)
        else:
            placer.place(path, [self._packed(each) for each in stored])

    def _place_tied_head(self, placer: Placer, embedding: _Stored) -> None:
        """It reads the embedding's packed rows, which are fewer bytes for each token."""
        if embedding.kind in _FORMAT_NAMES and not placer.decode:
            placer.place("lm_head", [self._packed(embedding)])

    def place(self, placer: Placer, paths: list[str]) -> None:
        model, embedding = placer.model, self.tensors["token_embd.weight"]
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        names = gguf.get_tensor_name_map(architecture, self.config.num_hidden_layers)
        for key, tensor in model.state_dict().items():
            path, _, parameter = key.rpartition(".")
            if parameter == "down_proj":
                self._place_experts(placer, path, names)
            elif key in model.all_tied_weights_keys:
                self._place_tied_head(placer, embedding)
            elif parameter != "gate_up_proj":
                stored = self._take(f"{names.get_name(path)}.{parameter}", tuple(tensor.shape))
                if stored.kind.name in _FLOATS or type(model.get_submodule(path)) is not torch.nn.Linear:
                    self.dense[key] = self._values(stored)
                else:
                    placer.place(path, [self._packed(stored)])
        if unread := sorted(self.tensors.keys() - {_ROPE_FACTORS}):
            raise ValueError(
                f"{unread[0]}: the GGUF file has this tensor, and a {self.architecture} has no place for it"
            )

    def finish(self, model: Any) -> None:
        """Llama 3 stretches each frequency of its positions by a factor of its own, which the file lists."""
        self.dense.clear()
        self.mappings.clear()
        if _ROPE_FACTORS in self.tensors:
            rotary = model.model.rotary_emb
            factors = _decoded(self._take(_ROPE_FACTORS, tuple(rotary.inv_freq.shape)), torch.float32)
            rotary.inv_freq = rotary.inv_freq / factors.to(rotary.inv_freq.device)
