"""The method that runs a layer's routed experts on ffnkit, and returns this rank's part of their sum."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ffnkit._activation import Activation
from ffnkit._experts import moe
from ffnkit._models.gates import Split
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._vllm.engine import Engine, check_parameters, vllm_class
from ffnkit._vllm.formats import Stored, format_of
from ffnkit._vllm.weights import PackedWeight, check_weight

_HALVES, _ALTERNATE = Split(interleaved=False, gate_is_first=True), Split(interleaved=True, gate_is_first=True)


def _activation(layer: Any) -> tuple[Activation | str, Split | None]:
    """With the way that w13 divides into gate and up. vLLM's kernels disagree on the other mixtures of settings."""
    name = layer.activation.value
    limit, alpha, beta = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    match name, limit, alpha, beta:
        case "silu" | "gelu" | "gelu_tanh", None, None | 1, None | 0:
            return name, _HALVES
        case "silu_no_mul" | "gelu_no_mul" | "gelu_tanh_no_mul" | "relu2_no_mul", None, None | 1, None | 0:
            return name.removesuffix("_no_mul"), None
        case "silu", int() | float(), None | 1, None | 0:
            return Activation(gate_limit=limit, up_limit=limit), _HALVES
        case "swigluoai", None | 7, None | 1.702, None | 1:
            return "swiglu_oai", _ALTERNATE
        case "swigluoai_uninterleave", int() | float(), int() | float(), int() | float():
            return Activation(alpha=alpha, gate_limit=limit, up_limit=limit, up_offset=beta), _HALVES
        case "swiglustep", None | 7, None, None:
            return Activation(activated_limit=7, up_limit=7), _HALVES
    raise NotEquivalent(f"its activation is {name}, with limit {limit}, alpha {alpha} and beta {beta}")


def _check_layer(layer: Any) -> None:
    expected = ("self", "layer", "x", "topk_weights", "topk_ids", "shared_experts", "shared_experts_input")
    check_parameters(FusedMoEMethodBase.apply, *expected)
    config, ranks = layer.moe_config, layer.moe_config.moe_parallel_config
    if type(layer).forward_modular is not RoutedExperts.forward_modular:
        raise NotEquivalent(f"it is a {type(layer).__name__}")
    if ranks.enable_eplb:
        raise NotEquivalent("its experts move between ranks (EPLB)")
    if ranks.dp_size > 1 or ranks.pcp_size > 1 or ranks.sp_size > 1:
        raise NotEquivalent("its tokens are exchanged between ranks")
    if layer.apply_router_weight_on_input and layer.top_k != 1:
        raise NotEquivalent("it weighs the inputs of several experts")
    if getattr(layer, "_loaded_expert_biases", None) and not config.has_bias:
        raise NotEquivalent("the checkpoint has biases that the model does not declare")
    for option in ("qat_activation_key", "use_deferred_moe_finalize"):
        if getattr(config, option, None):
            raise NotEquivalent(f"it has {option}")


def _sizes(config: Any, cuts_padding: bool) -> tuple[int, int]:
    """The hidden and the intermediate size that are computed."""
    padded = config.hidden_dim, config.intermediate_size_per_partition
    hidden, intermediate = config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded
    if not cuts_padding and padded != (hidden, intermediate):
        raise NotEquivalent("its weights are padded")
    # Shards of MXFP4 are rounded to whole blocks, and so a rank may hold more than its share.
    return hidden, intermediate if config.tp_size == 1 else padded[1]


def are_dense(layer: Any) -> bool:
    return vllm_class(layer.quant_method) == "UnquantizedFusedMoEMethod"


class Experts(FusedMoEMethodBase):  # type: ignore[misc]
    skip_forward_padding = True

    def __init__(self, layer: Any, engine: Engine) -> None:
        super().__init__(layer.moe_config)
        self.stock = layer.quant_method
        self.weight_dtype = getattr(self.stock, "weight_dtype", "")  # for gpt-oss's loader
        self.activation, self.split = _activation(layer)
        format, settings = (None, None) if are_dense(layer) else format_of(layer)
        self.hidden, intermediate = _sizes(layer.moe_config, format is not None and format.cuts_padding)
        first = Stored(layer, "w13_", [intermediate] * (2 if self.split else 1), self.hidden)
        second = Stored(layer, "w2_", [self.hidden], intermediate)

        self.options = engine.options(format is not None and format.quantize_x)
        self.packed = [PackedWeight(stored, format.read, settings) for stored in (first, second)] if format else []
        if format is None:
            for stored in (first, second):
                check_weight(stored["weight"], (layer.local_num_experts, sum(stored.merged_rows), stored.columns))
        elif format.cuts_padding and self.split is not _ALTERNATE:
            raise NotEquivalent("its padding lies between gate and up")
        self._take_views(layer)

    def _take_views(self, layer: Any) -> None:
        up, down = [each.value for each in self.packed] or (layer.w13_weight.data, layer.w2_weight.data)
        gate = gate_bias = up_bias = down_bias = None
        if layer.moe_config.has_bias:
            up_bias, down_bias = layer.w13_bias.data[:, : up.shape[1]], layer.w2_bias.data[:, : self.hidden]
        if self.split is not None:
            gate, up = self.split.gate_and_up(up, -2)
            if up_bias is not None:
                gate_bias, up_bias = self.split.gate_and_up(up_bias, -1)
        self.weights = (gate, up, down)
        self.keywords: dict[str, Any] = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
        self.keywords |= {"activation": self.activation, **self.options.keywords}

    def create_weights(self, *arguments: Any, **keywords: Any) -> None:
        self.stock.create_weights(*arguments, **keywords)

    def process_weights_after_loading(self, layer: Any) -> None:
        is_first_load = not all(each.is_loaded for each in self.packed)
        for each in self.packed:
            each.load()
        if is_first_load:  # a reload may fill other parameters, which vLLM then copies into these
            self._take_views(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """It would only configure vLLM's kernels."""

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        """No tokens are exchanged."""

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Any = None,
    ) -> Tensor:
        """The runner sees to the shared experts."""
        if layer.expert_map is not None:  # -1 is another rank's expert, or a padding row's
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        gate, up, down = self.weights
        return moe(x, gate, up, down, topk_ids, topk_weights, **self.keywords)


@functools.cache
def _named(name: str) -> type[Experts]:
    """When weights are loaded again, the loaders learn their layout from the name of the method's class."""
    return type(name, (Experts,), {})


def take_experts(layer: Any, engine: Engine) -> None:
    _check_layer(layer)
    method = _named(type(layer.quant_method).__name__)(layer, engine)
    weights, ids = (engine.no_tokens(layer.top_k, dtype) for dtype in (torch.float32, torch.int32))
    method.apply(layer, engine.no_tokens(method.hidden), weights, ids)
    del layer.quant_method  # the 16-bit one is a submodule, which only a module could replace
    layer.quant_method = method
