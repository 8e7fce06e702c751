"""Runs a layer's router on ffnkit too: in one call with its experts, where they are all on this rank."""

from typing import Any

import torch
from torch import Tensor

from ffnkit._experts import moe_block, route
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._vllm.engine import Engine, check_parameters, vllm_class
from ffnkit._vllm.linears import DenseLinear

# Settings with which a router does more than `route`.
_EXTRAS = ("custom_routing_function", "_hash_indices_table", "bias_vl", "num_fused_shared_experts")


def _routing(router: Any) -> dict[str, Any]:
    """As the keywords of `route`."""
    kind = vllm_class(router)
    if kind not in ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter"):
        raise NotEquivalent(f"it is a {type(router).__name__}")
    for name in _EXTRAS:
        value = getattr(router, name, None)
        if isinstance(value, Tensor) or value:
            raise NotEquivalent(f"it has a {name}")

    keywords = {"scoring": router.scoring_func, "renormalize": router.renormalize}
    is_grouped = kind == "GroupedTopKRouter" or getattr(router, "use_grouped_topk", False)
    if kind == "FusedTopKRouter" or (kind == "CPURouter" and not is_grouped and router.scoring_func == "softmax"):
        return keywords
    bias = router.e_score_correction_bias
    keywords |= {"bias": None if bias is None else bias.data, "scale": float(router.routed_scaling_factor)}
    if not is_grouped:
        return keywords
    if router.global_num_experts <= router.num_expert_group:
        raise NotEquivalent("its groups have no two experts")
    scoring = "max" if bias is None else "top2"
    return keywords | {"groups": router.num_expert_group, "top_groups": router.topk_group, "group_scoring": scoring}


def _can_join(runner: Any) -> bool:
    """Whether `moe_block` can do the gate's product, the routing and the experts."""
    gate, experts = runner.gate, runner.routed_experts
    return (
        vllm_class(gate) in ("ReplicatedLinear", "GateLinear")
        and isinstance(gate.quant_method, DenseLinear)
        and not gate.skip_bias_add
        and experts.expert_map is None
        and not experts.apply_router_weight_on_input
    )


class Block:
    """Stands in for a runner's `_forward_impl`."""

    def __init__(self, runner: Any, engine: Engine) -> None:
        self.runner, self.original = runner, runner._forward_impl
        self.routing, self.can_join = _routing(runner.router), _can_join(runner)
        self.logits_dtype = getattr(runner.gate, "out_dtype", None) or engine.dtype
        self.shared = None if runner.shared_experts is None else runner.shared_experts._layer

    def is_watched(self) -> bool:
        """Whether the engine wants the choices too."""
        router = self.runner.router
        return router.capture_fn is not None or router._routing_replay_out is not None

    def routed(self, x: Tensor, logits: Tensor) -> Tensor:
        gate, layer, top_k = self.runner.gate, self.runner.routed_experts, self.runner.router.top_k
        method = layer.quant_method
        if self.can_join and not (gate._forward_hooks or gate._forward_pre_hooks):
            router = {"router_bias": gate.bias, "logits_dtype": self.logits_dtype, **self.routing}
            first, up, down = method.weights
            return moe_block(x, gate.weight.data, first, up, down, top_k, **router, **method.keywords)
        if gate is not None:
            logits, _ = gate(x)
        result: Tensor = method.apply(layer, x, *route(logits, top_k, **self.routing))
        return result

    def __call__(
        self, hidden_states: Tensor, router_logits: Tensor, shared_experts_input: Any, input_ids: Any = None
    ) -> Any:
        if self.is_watched():
            return self.original(hidden_states, router_logits, shared_experts_input, input_ids)
        routed = self.routed(hidden_states, router_logits)
        return routed if self.shared is None else (self.shared(shared_experts_input), routed)


def take_router(runner: Any, engine: Engine) -> None:
    if vllm_class(runner) != "MoERunner":
        raise NotEquivalent(f"it is run by a {type(runner).__name__}")
    if runner.gate is not None and runner.shared_expert_gate is not None:
        raise NotEquivalent("its product is merged with the shared expert's gate")
    check_parameters(runner._forward_impl, "hidden_states", "router_logits", "shared_experts_input", "input_ids")
    block = Block(runner, engine)
    block.is_watched()  # whatever would fail in a call fails here
    x = engine.no_tokens(runner.routed_experts.quant_method.hidden)
    logits = engine.no_tokens(runner.router.global_num_experts, torch.float32)
    if block.can_join:
        block.routed(x, logits)
    else:
        route(logits, runner.router.top_k, **block.routing)
    runner._forward_impl = block
