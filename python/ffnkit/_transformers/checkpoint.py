"""A quantised checkpoint in safetensors files, as the source of a model's packed weights.

Its quantised tensors stay mapped for as long as the model lives, which costs no memory until they are read. So
whatever has been stacked or repacked, the model is saved with exactly the tensors that the owner wrote.
"""

import mmap
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ffnkit._models.packed import weights_of
from ffnkit._owners.methods import reader_for
from ffnkit._owners.reader import ACTIVATION_SCALE, Config, Layer
from ffnkit._packed import Parts
from ffnkit._quantized import Quantized
from ffnkit._transformers.files import Files
from ffnkit._transformers.inventory import Entry, Names, Slot, find_slots
from ffnkit._transformers.placing import Placer
from ffnkit._transformers.quantizer import Source
from ffnkit._transformers.transforms import Transforms, classes_of


def _with_order(weight: Quantized) -> Parts:
    """An expert that saw no calibration data has no activation order, where the others have one."""
    if weight.order is not None:
        return weight.parts
    return weight.parts._replace(order=torch.arange(weight.shape[-1], dtype=torch.int32) // weight.block[1])


def _stacked(arrays: Sequence[Tensor]) -> Tensor:
    """In pages of its own. Stacks that are repacked and freed would leave a model's worth of holes in the heap."""
    first = arrays[0]
    pages = mmap.mmap(-1, len(arrays) * first.nbytes, access=mmap.ACCESS_COPY)
    return torch.stack(list(arrays), out=torch.frombuffer(pages, dtype=first.dtype).view(len(arrays), *first.shape))


def _stack(entries: list[Entry], weights: list[Quantized]) -> Quantized:
    has_order = any(weight.order is not None for weight in weights)
    parts = [_with_order(weight) if has_order else weight.parts for weight in weights]
    kinds = [[None if part is None else (part.dtype, part.shape) for part in own] for own in parts]
    for entry, weight, kind in zip(entries, weights, kinds, strict=True):
        if weight.layout != weights[0].layout or kind != kinds[0]:
            raise ValueError(f"{entry.name}: expected it to be quantised like {entries[0].name}, got {weight}")
    stacks = (None if arrays[0] is None else _stacked(arrays) for arrays in zip(*parts, strict=True))
    return Quantized.of(Parts(*stacks), weights[0].layout._replace(experts=len(weights)))


def _same_bytes(ours: Tensor | None, theirs: Tensor | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    return torch.equal(*(part.cpu().reshape(-1).view(torch.uint8) for part in (ours, theirs)))


def _are_equal(ours: Quantized, theirs: Quantized) -> bool:
    return ours.layout == theirs.layout and all(map(_same_bytes, ours.parts, theirs.parts))


def _ignore(model: Any, patterns: list[str]) -> None:
    """Keeps transformers from reporting tensors that are read here."""
    known = model._keys_to_ignore_on_load_unexpected  # a set, or in older versions a list or None
    model._keys_to_ignore_on_load_unexpected = (set if isinstance(known, set) else list)([*(known or ()), *patterns])


def _refuse_bare_codes(names: Names, files: Files, taken: set[str]) -> None:
    """transformers would cast them to floats, as if their scales were 1."""
    for key in sorted(files.narrow.keys() - taken):
        target = names.state.get(names.target(key)[0])
        if target is not None and target.is_floating_point():
            raise ValueError(f"{key}: it is stored as {files.narrow[key]}, but has no scales that ffnkit knows")


class Checkpoint(Source):
    def __init__(self, config: Config, key_mapping: dict[str, str] | None) -> None:
        try:
            self.reader, self.transforms = reader_for(config), Transforms(config)
        except ValueError as error:
            raise ValueError(f"quantization_config: {error}") from None
        self.key_mapping = key_mapping
        self.slots: dict[str, Slot] = {}
        self.classes: dict[str, tuple[str, ...]] = {}  # of each slot's layers
        self.tensors: dict[str, Tensor] = {}  # of the slots, by the checkpoint's names
        self.extras: dict[str, Tensor] = {}  # rotations and the scales of activations, by the model's names

    def _matrix(self, path: str, entries: list[Entry], tensors: Mapping[str, Tensor]) -> Quantized:
        weights = []
        for entry in entries:
            own = {part: tensors[key] for part, key in entry.keys.items()}
            if self.slots[path].are_stacks and "bias" in own and own["bias"].any():
                raise ValueError(f"{entry.name}: it has a bias, which ffnkit does not read for each expert apart")
            weights.append(self.reader.read(Layer(entry.name, own, entry.shape, (entry.path,), self.classes[path])))
        return (_stack(entries, weights) if self.slots[path].are_stacks else weights[0]).contiguous()

    def _load(self, path: str, entries: list[Entry], files: Files) -> Quantized:
        """What is copied is read through a mapping of its own, whose pages go with it."""
        is_copied = self.slots[path].are_stacks or self.reader.copies(entries[0].keys)
        keys = [key for entry in entries for key in entry.keys.values()]
        return self._matrix(path, entries, files.map(keys) if is_copied else self.tensors)

    def _find_extras(self, names: Names, files: Files) -> dict[str, str]:
        """Their names in the model, by those in the checkpoint."""
        extras = {}
        for key in files.path_of:
            layer, _, part = key.rpartition(".")
            if match := self.transforms.key.fullmatch(key):
                layer, part = match[1], key[len(match[1]) + 1 :]
            elif not ACTIVATION_SCALE.fullmatch(part) or names.renamed(key) in names.state:
                continue
            extras[key] = names.renamed(f"{layer}.weight").removesuffix("weight") + part
        return extras

    def place(self, placer: Placer, paths: list[str]) -> None:
        model, files = placer.model, Files(paths)
        names = Names(model, self.key_mapping)
        extras = self._find_extras(names, files)
        self.slots = find_slots(model, names, files.path_of.keys() - extras.keys(), self.reader.marks)
        keys = [key for slot in self.slots.values() for entry in slot.entries for key in entry.keys.values()]
        _refuse_bare_codes(names, files, {*keys, *extras})
        mapped = files.map([*keys, *extras])
        self.tensors = {key: mapped[key] for key in keys}
        self.extras = {name: mapped[key] for key, name in extras.items()}

        for path, slot in self.slots.items():
            module, is_one_layer = model.get_submodule(path), len(slot.matrices) == 1
            # To the owner, experts and routers were Linear layers.
            self.classes[path] = classes_of(module) if isinstance(module, torch.nn.Embedding) else ("Linear",)
            for entry in () if is_one_layer else slot.entries:
                self.transforms.refuse_on((entry.name, entry.path))
            weights = [self._load(path, entries, files) for entries in slot.matrices]
            placer.place(path, weights, has_bias=is_one_layer and "bias" in slot.entries[0].keys)
        stored_names = {path: slot.entries[0].name for path, slot in self.slots.items()}
        self.transforms.apply(model, self.extras, stored_names)
        _ignore(model, [f"^{re.escape(name)}(\\.|$)" for name in (*self.slots, *self._extras_outside_slots())])

    def _extras_outside_slots(self) -> list[str]:
        prefixes = tuple(f"{path}." for path in self.slots)
        return [name for name in self.extras if not name.startswith(prefixes)]

    def _is_unchanged(self, path: str, module: Any) -> bool:
        stored = (self._matrix(path, entries, self.tensors) for entries in self.slots[path].matrices)
        if held := weights_of(module):
            return len(held) == len(self.slots[path].matrices) and all(map(_are_equal, held, stored))
        weight = getattr(module, "weight", None)  # one that was expanded
        return isinstance(weight, Tensor) and torch.equal(weight.cpu(), next(stored).dequantize().to(weight.dtype))

    def state_to_save(self, model: Any) -> dict[str, Tensor]:
        modules, state = dict(model.named_modules()), model.state_dict()
        slots = {path: slot for path, slot in self.slots.items() if path in modules}
        for path, slot in slots.items():
            if hasattr(modules[path], "base_layer"):
                raise ValueError(f"save_pretrained: {path} has an adapter, which must be saved by itself")
            if not self._is_unchanged(path, modules[path]):
                raise ValueError(f"save_pretrained: {path} no longer holds the checkpoint's quantised weight")
            for name in modules[path].state_dict():
                if name == "weight" or "packed_" in name:
                    del state[f"{path}.{name}"]
            for entry in slot.entries:
                own = {entry.path + key.removeprefix(entry.name): self.tensors[key] for key in entry.keys.values()}
                for name, tensor in own.items():
                    state.setdefault(name, tensor)  # a bias is the model's, which may have been trained
        if others := [name for name in state if name.endswith(".packed_data")]:
            layer = others[0].removesuffix(".packed_data")
            raise ValueError(f"save_pretrained: {layer} is packed, but was not in the checkpoint")
        return {**state, **self.extras}
