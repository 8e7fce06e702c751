"""Finds a checkpoint's quantised layers by the names of its tensors, and the module that each belongs to."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ffnkit._transformers.experts import are_experts
from ffnkit._transformers.placing import shapes_of_experts

_STACKED = re.compile(r"(.+\.(?:gate_up|down)_proj)_(blocks|scales)")  # gpt-oss's, with all experts in one tensor
_MERGES = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


@dataclass
class Entry:
    """A quantised layer of the checkpoint."""

    name: str
    keys: dict[str, str]  # of its tensors, by the rest of their names
    path: str = ""  # what the name would be if the model had such a layer
    shape: tuple[int, ...] = ()


@dataclass
class Slot:
    """A module's layers. Each of its matrices is one layer, or a stack of one for each expert."""

    matrices: list[list[Entry]] = field(default_factory=list)
    are_stacks: bool = False

    @property
    def entries(self) -> list[Entry]:
        return [entry for matrix in self.matrices for entry in matrix]


def _entries(keys: Collection[str], marks: Collection[str]) -> list[Entry]:
    entries = {}
    for key in keys:
        for mark in marks:
            if key.endswith(f".{mark}"):
                name = key.removesuffix(f".{mark}")
                entries[name] = Entry(name, {})
        if (stacked := _STACKED.fullmatch(key)) and stacked[2] in marks:
            entries[stacked[1]] = Entry(stacked[1], {})
    for key in keys:
        ends = [len(stacked[1])] if (stacked := _STACKED.fullmatch(key)) else []
        ends += [dot.start() for dot in re.finditer(r"\.", key)][::-1]
        if end := next((end for end in ends if key[:end] in entries), None):
            entries[key[:end]].keys[key[end + 1 :]] = key
    return list(entries.values())


class Names:
    """transformers' own way from a checkpoint's names to a model's."""

    def __init__(self, model: Any, key_mapping: dict[str, str] | None) -> None:
        transforms = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._prefix, self.state = model.base_model_prefix, model.state_dict()

    def renamed(self, key: str) -> str:
        return str(rename_source_key(key, self._renamings, [], self._prefix, self.state)[0])

    def target(self, key: str) -> tuple[str, Any, int]:
        """The parameter that a tensor would go into, its converter if any, and its place among that one's sources."""
        name, pattern = rename_source_key(key, self._renamings, self._converters, self._prefix, self.state)
        if name not in self.state and key in self.state:
            return key, None, 0
        converter = next((each for each in self._converters if pattern in each.source_patterns), None)
        return name, converter, converter.source_patterns.index(pattern) if converter else 0


def _slot_of_experts(path: str, module: Any, found: dict[tuple[str, int], dict[int, Entry]]) -> Slot:
    """`found` has the layers by parameter, by their place in it, and by expert, which is -1 for all at once."""
    shapes, slot = shapes_of_experts(module), Slot(are_stacks=all(-1 not in layers for layers in found.values()))
    for name, (experts, rows, columns) in shapes.items():
        pieces = [layers for (parameter, _), layers in sorted(found.items()) if parameter == name]
        expected = list(range(experts)) if slot.are_stacks else [-1]
        if not pieces or any(sorted(layers) != expected for layers in pieces):
            raise ValueError(f"{path}: expected all of its {experts} experts to be quantised, or none, in {name}")
        for layers in pieces:
            slot.matrices.append([layers[expert] for expert in expected])
            for entry in layers.values():
                entry.shape = (rows // len(pieces), columns) if slot.are_stacks else (experts, rows, columns)
    return slot


def find_slots(model: Any, names: Names, keys: Collection[str], marks: Collection[str]) -> dict[str, Slot]:
    """By the path of the module. Layers that the model has no place for are left for transformers to report."""
    slots: dict[str, Slot] = {}
    experts: dict[str, dict[tuple[str, int], dict[int, Entry]]] = {}
    for entry in _entries(keys, marks):
        is_stacked = "blocks" in entry.keys
        target, converter, place = names.target(entry.name if is_stacked else f"{entry.name}.weight")
        if target not in names.state:
            continue
        path, _, parameter = target.rpartition(".")
        module = model.get_submodule(path)
        steps = (
            [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations] if converter else []
        )
        if are_experts(module) and module.has_gate and is_stacked and not steps:
            entry.path = target
            experts.setdefault(path, {})[parameter, 0] = {-1: entry}
        elif are_experts(module) and module.has_gate and steps in _MERGES and not module.is_transposed:
            number, projection = entry.name.split(".")[-2:]
            entry.path = f"{path}.{number}.{projection}"
            experts.setdefault(path, {}).setdefault((parameter, place), {})[int(number)] = entry
        elif parameter == "weight" and not steps and module.weight.ndim == 2 and type(module).__name__ != "Conv1D":
            entry.path, entry.shape = path, tuple(module.weight.shape)
            slots[path] = Slot([[entry]])
        else:
            raise ValueError(
                f"{entry.name}: it is quantised, and ffnkit cannot load that into a {type(module).__name__}"
            )
    return slots | {path: _slot_of_experts(path, model.get_submodule(path), found) for path, found in experts.items()}
