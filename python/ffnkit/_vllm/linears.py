"""The methods that run a projection on ffnkit. vLLM's own forward still does the biases' and ranks' bookkeeping."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from ffnkit._models.packed import Options
from ffnkit._models.stand_ins import NotEquivalent
from ffnkit._operations import linear
from ffnkit._vllm.engine import Engine, check_parameters
from ffnkit._vllm.formats import Stored, format_of
from ffnkit._vllm.weights import PackedWeight, check_weight


class Projection:
    options: Options

    def weight_of(self, layer: Any) -> Any:
        """Whichever parameter it has now: heads are tied and untied late. vLLM's subclass would take the slow way."""
        return layer.weight.data

    def process_weights_after_loading(self, layer: Any) -> None:
        """There is nothing to repack."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, self.weight_of(layer), bias, **self.options.keywords)


# These two leave the weight as it is, so whatever asks whether a layer is unquantised may go on reading it.
class DenseLinear(Projection, UnquantizedLinearMethod):  # type: ignore[misc]
    pass


class DenseHead(Projection, UnquantizedEmbeddingMethod):  # type: ignore[misc]
    pass


class PackedLinear(Projection, LinearMethodBase):  # type: ignore[misc]
    def __init__(self, layer: Any, engine: Engine) -> None:
        format, settings = format_of(layer)
        columns = getattr(layer, "input_size_per_partition", layer.input_size)
        self.weight = PackedWeight(Stored(layer, "", layer.output_partition_sizes, columns), format.read, settings)
        self.options = engine.options(format.quantize_x)
        self.stock = layer.quant_method

    def create_weights(self, *arguments: Any, **keywords: Any) -> None:
        self.stock.create_weights(*arguments, **keywords)

    def weight_of(self, layer: Any) -> Any:
        return self.weight.value

    def process_weights_after_loading(self, layer: Any) -> None:
        self.weight.load()


_DENSE = {UnquantizedLinearMethod: DenseLinear, UnquantizedEmbeddingMethod: DenseHead}


def is_dense(layer: Any) -> bool:
    return type(layer.quant_method) in _DENSE


def take_linear(layer: Any, engine: Engine) -> None:
    check_parameters(LinearMethodBase.apply, "self", "layer", "x", "bias")
    if getattr(layer, "_use_min_latency_gemm", False):
        raise NotEquivalent("it has a kernel of its own")
    method: Projection
    if is_dense(layer):
        if layer.weight.ndim != 2 or layer.weight.dtype is not engine.dtype:
            raise NotEquivalent(f"its weight is not a matrix of {engine.dtype}")
        check_weight(layer.weight, tuple(layer.weight.shape))
        method = _DENSE[type(layer.quant_method)]()
        method.options = engine.options(quantize_x=False)
    else:
        method = PackedLinear(layer, engine)
    method.apply(layer, engine.no_tokens(method.weight_of(layer).shape[1]), getattr(layer, "bias", None))

    layer.quant_method = method
    for name in ("input_quant_key", "_input_quant_key"):  # which invite the layer before to hand over x in FP8
        layer.__dict__.pop(name, None)
