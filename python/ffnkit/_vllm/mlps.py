"""Fuses each module whose forward the tracer shows to be an MLP of projections that were taken."""

import functools
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_reduce

from ffnkit._models.conditions import children_problems
from ffnkit._models.dense import Mlp, Surroundings, plan_dense
from ffnkit._models.expressions import Matrix
from ffnkit._models.gates import Split
from ffnkit._models.install import install
from ffnkit._models.sandbox import origin
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._models.symbols import Symbol, Value, project, value_of
from ffnkit._models.tracer import KNOWN_MODULES, Tracer, blaming
from ffnkit._models.vocabulary import FUNCTIONS, activating
from ffnkit._quantized import Quantized
from ffnkit._vllm.engine import Engine, vllm_class
from ffnkit._vllm.linears import Projection

_REPLICATED, _COLUMNS, _ROWS = (
    f"vllm.model_executor.layers.linear.{name}.forward"
    for name in ("ReplicatedLinear", "ColumnParallelLinear", "RowParallelLinear")
)


def _is_projection(module: nn.Module) -> bool:
    return origin(type(module).forward) in (_REPLICATED, _COLUMNS, _ROWS)


def _weight_and_bias(layer: Any) -> tuple[Any, Any]:
    """Of the ranks whose results are summed, the first adds the bias."""
    is_repeated = getattr(layer, "input_is_parallel", None) is not None and layer.tp_rank > 0
    return layer.quant_method.weight_of(layer), None if is_repeated else layer.bias


def _project(tracer: Tracer, index: int, x: Symbol) -> Any:
    layer, setting = tracer.modules[index], functools.partial(tracer.setting, index)
    if not isinstance(setting("quant_method"), Projection):
        raise NotEquivalent("stays with vLLM")
    if setting("skip_bias_add") and layer.bias is not None:
        raise NotEquivalent("returns its bias")
    holding, weight = tracer.held(index, "weight", _weight_and_bias)
    y = project(x, Matrix(holding.name, x.dtype, holding.dtype, bias=holding.bias_name), tuple(weight.shape))

    kind = origin(tracer.forward_of(index)) if setting("tp_size") > 1 else _REPLICATED
    if (kind == _COLUMNS and setting("gather_output")) or (kind == _ROWS and not setting("input_is_parallel")):
        raise NotEquivalent("has all of its hidden layer on each rank")
    if kind == _ROWS and setting("reduce_results"):
        y = y._derive("all_reduce")
    return (y, None) if setting("return_bias") else y


def _gated(function: str, x: Symbol, gate_is_first: bool = True) -> Symbol:
    first, second = x.chunk(2, -1)
    gate, up = (first, second) if gate_is_first else (second, first)
    return activating(function)(gate) * up


def _clamped(setting: Callable[[str], Any], x: Symbol) -> Any:
    gate, up = x.chunk(2, -1)
    limit = setting("swiglu_limit")
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * (gate * setting("alpha")).sigmoid() * (up + setting("beta"))


# Each has a kernel for each platform, so there is no one forward to trace.
_ACTIVATIONS: dict[str | None, Callable[[Callable[[str], Any], Symbol], Symbol]] = {
    "FastGELU": lambda _, x: activating("gelu_tanh")(x),
    "GELU": lambda _, x: activating("gelu")(x),
    "GELUTanh": lambda _, x: activating("gelu_tanh")(x),
    "GeluAndMul": lambda setting, x: _gated({"none": "gelu", "tanh": "gelu_tanh"}[setting("approximate")], x),
    "MulAndSilu": lambda _, x: _gated("silu", x, gate_is_first=False),
    "NewGELU": lambda _, x: activating("gelu_tanh")(x),
    "QuickGELU": lambda _, x: x * (x * 1.702).sigmoid(),
    "ReLUSquaredActivation": lambda _, x: activating("relu")(x).square(),
    "SiluAndMul": lambda _, x: _gated("silu", x),
    "SiluAndMulWithClamp": _clamped,
}


def _activate(tracer: Tracer, index: int, x: Symbol) -> Symbol:
    return _ACTIVATIONS[vllm_class(tracer.modules[index])](functools.partial(tracer.setting, index), x)


def _maybe_fused_act_quant(act_fn: Any, x: Symbol, linear: Any) -> Any:
    """A projection that was taken asks for no rounding."""
    return act_fn(x)


KNOWN_MODULES.append((_is_projection, _project))
KNOWN_MODULES.append((lambda module: vllm_class(module) in _ACTIVATIONS, _activate))
FUNCTIONS["vllm.model_executor.layers.fusion.fused_act_quant.maybe_fused_act_quant"] = _maybe_fused_act_quant


class _KeptSplit:
    """Cutting a quantised weight into gate and up takes the host longer than the call does."""

    def __init__(self, split: Split, weight: Quantized) -> None:
        self.split, self.weight, self.views = split, weight, split.gate_and_up(weight, -2)

    def gate_and_up(self, both: Any, dim: int) -> tuple[Any, Any]:
        return self.views if both is self.weight else self.split.gate_and_up(both, dim)


class _Trace:
    """Of an MLP, for inputs with so many dimensions."""

    def __init__(self, module: nn.Module, forward: Any, engine: Engine, dimensions: int) -> None:
        tracer = Tracer(module, ((engine.dtype, dimensions, engine.device.type == "cuda"),))
        with blaming("its forward"):
            result = value_of(tracer.run(forward, tracer.proxy(0), *tracer.inputs()))
        self.reduces = isinstance(result, Value) and result.expression[0] == "all_reduce"
        if self.reduces:
            result = replace(result, expression=result.expression[1])
        around = Surroundings(result)
        plan = plan_dense(around)
        if not isinstance(plan, Mlp) or around.residual is not None:
            raise NotEquivalent("its forward is not only an MLP")
        methods: list[Any] = [child.quant_method for child in tracer.modules if _is_projection(child)]
        if len(methods) != len(plan.layer.matrices):
            raise NotEquivalent("not all of its projections are vLLM's")
        self.facts, self.plan = tracer.facts, plan
        self.options = engine.options(all(method.options.quantize_x for method in methods))

        found = self.facts.find(module)
        assert found is not None
        tensors = found[1]
        up = tensors[plan.layer.up.weight]
        if plan.layer.split is not None and isinstance(up, Quantized):
            plan.layer = plan.layer._replace(split=cast(Split, _KeptSplit(plan.layer.split, up)))
        plan.run(module, tensors, self.options, engine.no_tokens(up.shape[1]))


class FusedMlp:
    """The module's takeover. Its original forward, to which it may fall back, runs the projections on ffnkit too."""

    def __init__(self, module: nn.Module, engine: Engine) -> None:
        # vLLM gives a model from transformers forwards of its own making, bound to each module.
        bound = module.forward
        if not isinstance(bound, types.MethodType) or bound.__self__ is not module:
            raise NotEquivalent("something else has replaced its forward")
        self.original, self.dtype = bound.__func__, engine.dtype
        self.traces = {dimensions: _Trace(module, self.original, engine, dimensions) for dimensions in (2, 3)}

    def forward(self, module: nn.Module, of_class: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        x = arguments[0] if len(arguments) == 1 and not keywords else None
        if isinstance(x, Tensor) and x.dtype is self.dtype and x.ndim in self.traces:
            trace = self.traces[x.ndim]
            found = trace.facts.find(module)
            if found is not None and not any(children_problems(trace.facts, found[0], x)):
                y = trace.plan.run(module, found[1], trace.options, x)
                return tensor_model_parallel_all_reduce(y) if trace.reduces else y  # where vLLM's passes can see it
        return self.original(module, *arguments, **keywords)


def fuse_mlp(module: nn.Module, engine: Engine) -> None:
    takeover = FusedMlp(module, engine)
    module.__dict__.pop("forward", None)
    install(module, takeover)
