"""Goes through a model, and takes what it can."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._vllm.engine import Engine, check_engine
from ffnkit._vllm.experts import Experts, are_dense, take_experts
from ffnkit._vllm.linears import PackedLinear, Projection, is_dense, take_linear
from ffnkit._vllm.mlps import fuse_mlp
from ffnkit._vllm.norms import add_pass
from ffnkit._vllm.onlookers import onlooker
from ffnkit._vllm.routers import take_router
from ffnkit._vllm.shortcuts import add_shortcuts
from ffnkit._vllm.summary import Summary
from ffnkit._vllm.weights import PackedWeight


def _packed_weights(module: nn.Module) -> list[PackedWeight]:
    method = getattr(module, "quant_method", None)
    if isinstance(method, Experts):
        return method.packed
    return [method.weight] if isinstance(method, PackedLinear) else []


def _is_mlp_shaped(module: nn.Module) -> bool:
    """It has a way up and a way down, and is no attention."""
    children = list(module.children())
    ours = [child for child in children if isinstance(getattr(child, "quant_method", None), Projection)]
    has_way_down = any(isinstance(child, RowParallelLinear) for child in ours)
    return len(ours) > 1 and has_way_down and not any(word in type(module).__name__ for word in ("Attention", "Attn"))


class Walk:
    """Making one raises if nothing of the model can be taken."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self.engine = model, Engine(dtype, device)
        check_engine(self.engine, model)
        self.summary = Summary(type(model).__name__)
        self.paths: dict[Any, list[str]] = defaultdict(list)  # a module may have several parents
        for path, module in model.named_modules(remove_duplicate=False):
            self.paths[module].append(path)

    @contextlib.contextmanager
    def _attempt(self, path: str, kind: str, *layers: nn.Module) -> Iterator[None]:
        """Each attempt changes its layer last. A vLLM that differs from the known ones may raise anything."""
        try:
            with torch.no_grad():
                yield
        except Exception as reason:
            self.summary.left[path] = str(reason) if isinstance(reason, NotEquivalent) else repr(reason)
        else:
            self.summary.taken[path] = kind, [weight for layer in layers for weight in _packed_weights(layer)]

    def _check_unwatched(self, module: nn.Module, *known: str) -> None:
        if source := onlooker(self.model, self.paths[module], known):
            raise NotEquivalent(f"{source} may read its weight")

    def take_layers(self) -> None:
        """Before vLLM repacks their weights."""
        for module, paths in self.paths.items():
            is_head = isinstance(module, VocabParallelEmbedding) and any(path.endswith("lm_head") for path in paths)
            if isinstance(module, LinearBase) or (is_head and is_dense(module)):
                with self._attempt(paths[0], "projection", module):
                    if not is_dense(module):
                        self._check_unwatched(module)
                    take_linear(module, self.engine)
            elif is_head:
                self.summary.left[paths[0]] = "it is a quantised head"
            elif isinstance(module, RoutedExperts):
                with self._attempt(paths[0], "layer of experts", module):
                    if not are_dense(module):
                        self._check_unwatched(module, "vllm.model_executor.layers.fused_moe.runner.")
                    take_experts(module, self.engine)

    def fuse_layers(self) -> None:
        for module, (path, *_) in self.paths.items():
            if isinstance(getattr(getattr(module, "routed_experts", None), "quant_method", None), Experts):
                with self._attempt(f"{path}.router", "router"):
                    take_router(module, self.engine)
            elif _is_mlp_shaped(module):
                with self._attempt(path, "MLP", *module.children()):
                    fuse_mlp(module, self.engine)
                    for child in module.children():
                        self.summary.taken.pop(self.paths[child][0], None)

    def join_compiler(self) -> None:
        """These act only as the model is compiled, so the summary cannot count them."""
        for name, add in (("norms", add_pass), ("the dispatch of compiled calls", add_shortcuts)):
            try:
                add()
            except Exception as reason:
                self.summary.left[name] = repr(reason)

    def fingerprint(self) -> str:
        """All that a compiled graph depends on, and that vLLM's config does not say."""
        return repr(self.summary.taken)
