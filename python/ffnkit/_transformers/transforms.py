"""The rotations that a compressed-tensors checkpoint asks for at run time, in its `transform_config`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ffnkit._models.rotations import Factors, Rotation, factorize, rotate
from ffnkit._owners.compressed_tensors import best_target
from ffnkit._owners.reader import Config, expect

_IN_THE_WEIGHTS = ("weight_input", "weight_output")
_IN_ATTENTION = ("q_attn", "k_cache")
_AROUND_A_LAYER = ("input", "output")


def classes_of(module: nn.Module) -> tuple[str, ...]:
    return tuple(cls.__name__ for cls in type(module).__mro__)


def _applies(use: Config, names: tuple[str, ...], classes: tuple[str, ...]) -> bool:
    return bool(best_target(use["targets"], names, classes) and not best_target(use.get("ignore", ()), names, classes))


def _check(name: str, scheme: Config) -> None:
    uses = [use for use in scheme.get("apply", ()) if use["location"] not in _IN_THE_WEIGHTS]
    for use in uses:
        expect(f"transform_config: the location of {name}", use["location"], *_AROUND_A_LAYER, *_IN_ATTENTION)
    if uses:
        expect(f"transform_config: the type of {name}", scheme.get("type"), "hadamard", "random-hadamard")
    queries, keys = ([use | {"location": None} for use in uses if use["location"] == place] for place in _IN_ATTENTION)
    if queries != keys or (queries and scheme.get("requires_grad")):  # otherwise they cancel, and are left out
        raise ValueError(f"transform_config: {name} does not rotate q_attn and k_cache alike, by a fixed matrix")


class Transforms:
    def __init__(self, config: Config) -> None:
        self.schemes: Mapping[str, Config] = (config.get("transform_config") or {}).get("config_groups") or {}
        for name, scheme in self.schemes.items():
            _check(name, scheme)
        schemes, places = "|".join(map(re.escape, self.schemes)), "|".join(_AROUND_A_LAYER + _IN_ATTENTION)
        self.key = re.compile(rf"(.+)\.({schemes})_({places})\.(weight|perm)")

    def _uses(self) -> Iterator[tuple[str, Config]]:
        for name, scheme in self.schemes.items():
            yield from ((name, use) for use in scheme.get("apply", ()) if use["location"] in _AROUND_A_LAYER)

    def refuse_on(self, names: tuple[str, ...]) -> None:
        """For an expert's layer, which is no module here."""
        for name, use in self._uses():
            if _applies(use, names, ("Linear",)):
                raise ValueError(f"transform_config: {name} rotates {names[0]}, and ffnkit rotates no experts")

    def _key_of(self, tensors: Mapping[str, Tensor], own: str, size: int) -> str:
        """Layers of one size share their scheme's matrix, and a checkpoint may hold it for the first of them only."""
        if own in tensors:
            return own
        wanted: Any = self.key.fullmatch(own)
        alike = [
            key
            for key, tensor in tensors.items()
            if (match := self.key.fullmatch(key)) and match.group(2, 4) == wanted.group(2, 4) and len(tensor) == size
        ]
        if not alike or not all(torch.equal(tensors[key], tensors[alike[0]]) for key in alike[1:]):
            raise ValueError(f"transform_config: the checkpoint has no {own}, nor one like it of size {size}")
        return alike[0]

    def _size(self, name: str, path: str, module: Any, location: str) -> int:
        if isinstance(module, nn.Embedding) and location == "output":
            width = module.embedding_dim
        elif isinstance(module, nn.Linear):
            width = module.in_features if location == "input" else module.out_features
        else:
            raise ValueError(f"transform_config: {name} rotates the {location} of {path}, a {type(module).__name__}")
        size: int = self.schemes[name].get("head_dim") or width
        if width % size:
            raise ValueError(f"transform_config: the head_dim of {name} does not divide the {width} of {path}")
        return size

    def apply(self, model: nn.Module, tensors: Mapping[str, Tensor], stored_names: Mapping[str, str]) -> None:
        """`tensors` go by the model's names, and `stored_names` gives the checkpoint's for some of its modules."""
        factors: dict[str, Factors] = {}
        rotated = set()
        for name, use in self._uses():
            for path, module in model.named_modules():
                if not _applies(use, (path, stored_names.get(path, path)), classes_of(module)):
                    continue
                size, prefix = self._size(name, path, module, use["location"]), f"{path}.{name}_{use['location']}"
                key, order = self._key_of(tensors, f"{prefix}.weight", size), None
                expect(key, tuple(tensors[key].shape), (size, size))
                if self.schemes[name].get("randomize"):
                    order = tensors[self._key_of(tensors, f"{prefix}.perm", size)].long()
                    if not torch.equal(order.sort().values, torch.arange(size)):
                        raise ValueError(f"{prefix}.perm: expected each of {size} indices once")
                if key not in factors:
                    factors[key] = factorize(tensors[key])
                rotate(module, use["location"], Rotation(factors[key], order, bool(use.get("inverse"))))
                rotated.add(prefix)
        paths = dict(model.named_modules())
        for key in tensors:
            match = self.key.fullmatch(key)
            if match and match[3] in _AROUND_A_LAYER and match[1] in paths and key.rpartition(".")[0] not in rotated:
                raise ValueError(f"{key}: the checkpoint has this matrix, but no target in transform_config matches")
