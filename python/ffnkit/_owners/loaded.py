"""Layers that their owners have loaded. They change their tensors as they load and as they run, so each is asked what
it holds now, and ffnkit's reading of it is checked against the owner's own decoder."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ffnkit._owners.bitsandbytes import Bitsandbytes
from ffnkit._owners.compressed_tensors import CompressedTensors
from ffnkit._owners.gptq import Awq, Gptq
from ffnkit._owners.reader import Layer, expect
from ffnkit._quantized import Quantized


class Owner(NamedTuple):
    state: Callable[[Any], tuple[Any, ...]]  # the tensors and flags that the weight depends on; asked on every call
    read: Callable[[Any], Quantized]
    decode: Callable[[Any], Tensor]  # by the owner's code, as [N, K]


def _layer(module: Any, tensors: dict[str, Tensor]) -> Layer:
    detached = {name: tensor.detach() for name, tensor in tensors.items()}
    return Layer("its weight", detached, (module.out_features, module.in_features))


def _bitsandbytes_state(module: Any) -> tuple[Any, ...]:
    state = module.weight.quant_state
    return module.weight, getattr(state, "absmax", None), getattr(state, "packing_format_for_cpu", False)


def _read_bitsandbytes(module: Any) -> Quantized:
    state = module.weight.quant_state
    if state is None or getattr(state, "packing_format_for_cpu", False):
        raise ValueError("bitsandbytes has not quantised it yet, or has repacked it for a kernel of its own")
    tensors = {f"weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
    reader = Bitsandbytes({"bnb_4bit_quant_type": state.quant_type})
    return reader.read(_layer(module, tensors | {"weight": module.weight.data}))


def _decode_bitsandbytes(module: Any) -> Any:
    return sys.modules["bitsandbytes"].functional.dequantize_4bit(module.weight.data, module.weight.quant_state)


def _gptqmodel_state(module: Any) -> tuple[Any, ...]:
    flags = ("linear_mode", "adapter", "_qzeros_format")
    return *module._buffers.values(), *(module.__dict__.get(name) for name in flags)


def _read_gptqmodel(module: Any) -> Quantized:
    if getattr(module, "linear_mode", None) == "inference":
        raise ValueError("GPTQModel has repacked it for a kernel of its own, in its first forward")
    for option in ("adapter", "online_full_had", "online_partial_had"):
        expect(option, getattr(module, option, None) or None, None)
    is_gptq = hasattr(module, "qzero_format")  # whose forward takes the zero points as they are
    config = {"bits": module.bits, "group_size": module.group_size, "sym": False}
    reader = Gptq(config | {"checkpoint_format": "gptq_v2"}) if is_gptq else Awq(config)
    return reader.read(_layer(module, {name: getattr(module, name) for name in (*reader.marks, *reader.parts)}))


def _decode_gptqmodel(module: Any) -> Any:
    if hasattr(module, "qzero_format"):
        return type(module).dequantize_weight(module).T  # the layer's own attribute may be compiled
    packing = sys.modules["gptqmodel.quantization.awq.utils.packing_utils"]
    return packing.dequantize_gemm(module.qweight, module.qzeros, module.scales, module.bits, module.group_size).T


def _compressed_tensors(module: Any) -> dict[str, Tensor]:
    return {name: tensor.data for name, tensor in module._parameters.items() if tensor is not None}


def _read_compressed(module: Any) -> Quantized:
    scheme = module.quantization_scheme
    if scheme.input_activations or scheme.output_activations:
        raise ValueError("its forward rounds activations too")
    group = scheme.model_dump(mode="json") | {"targets": ["Linear"]}
    return CompressedTensors({"config_groups": {"": group}}).read(_layer(module, _compressed_tensors(module)))


def _decode_compressed(module: Any) -> Any:
    scheme, compressors = module.quantization_scheme, sys.modules["compressed_tensors.compressors"].BaseCompressor
    compressor = compressors.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
    return compressor.decompress(_compressed_tensors(module), scheme)["weight"]


COMPRESSED_TENSORS = Owner(lambda module: tuple(module._parameters.values()), _read_compressed, _decode_compressed)
_GPTQMODEL = Owner(_gptqmodel_state, _read_gptqmodel, _decode_gptqmodel)

# By class. GPTQModel's other layers repack as they load.
OWNERS = {
    "bitsandbytes.nn.modules.Linear4bit": Owner(_bitsandbytes_state, _read_bitsandbytes, _decode_bitsandbytes),
    "gptqmodel.nn_modules.qlinear.torch.TorchLinear": _GPTQMODEL,
    "gptqmodel.nn_modules.qlinear.torch_aten_kernel.TorchAtenLinear": _GPTQMODEL,
    "gptqmodel.nn_modules.qlinear.torch_aten_kernel_awq.TorchAtenAwqLinear": _GPTQMODEL,
    "gptqmodel.nn_modules.qlinear.torch_awq.AwqTorchLinear": _GPTQMODEL,
}


def checked_weight(owner: Owner, module: Any) -> Quantized | str:
    """The weight in a tuned layout, or why ffnkit cannot show that it reads it rightly."""
    try:
        weight = owner.read(module)
        ours, theirs = weight.dequantize(), owner.decode(module).float()
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:  # as from another version
        return f"cannot be read: {error}"
    # The owners round to 16 bits, once or twice.
    if not torch.allclose(ours, theirs, rtol=2**-7, atol=2**-24):
        return "is not what its owner decodes"
    return weight.contiguous()
