"""Tiny checkpoints in each format, with the settings that vLLM requires."""

import checkpoints
import pytest
import torch
import vllm
from checkpoints import compressed_layers, edit_config, rewritten, scheme

WIDE = {"hidden_size": 128, "intermediate_size": 256}
WIDE_EXPERTS = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 4}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ["model.layers.0.mlp.gate"]}


def plain(model, folder):
    model.save_pretrained(folder)
    return model


def compressed(preset, format, **weights):
    def write(model, folder):
        reference = compressed_layers(model, folder, scheme(preset, **weights), format)
        edit_config(folder, format=format, ignore=["lm_head", r"re:.*\.gate$"])
        return reference

    return write


def gptq(shuffled):
    def write(model, folder):
        orders = {}  # matrices that vLLM merges have one input, and so one order

        def pack(name, weight):
            codes, zeros, scales, order, _ = checkpoints.random_groups(weight, 32, True, shuffled)
            order = orders.setdefault(len(order), order)
            tensors = {"qweight": checkpoints.words(codes, 0), "qzeros": checkpoints.words(zeros - 1, 1)}
            return tensors | {"scales": scales, "g_idx": order.clone()}, ((codes - 8) * scales[order].float()).T

        settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": shuffled}
        return rewritten(model, folder, pack, settings)

    return write


def awq(model, folder):
    reference = checkpoints.awq(model, folder)
    edit_config(folder, zero_point=True)
    return reference


def fp8_blocks(model, folder):
    reference = checkpoints.fp8(model, folder, block=(64, 128))
    edit_config(folder, **FP8)
    return reference


def fp8_tensors(model, folder):
    def pack(name, weight):
        scale = weight.abs().max() / (448 if "up_proj" in name else 100)  # merged matrices have different scales
        codes = (weight / scale).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scale}, codes.float() * scale

    return rewritten(model, folder, pack, FP8)


WRITERS = {
    "16 bits": (plain, ""),
    "int4": (compressed("W4A16", "pack-quantized", group_size=32), " in int4"),
    "int4 with zero points": (compressed("W4A16_ASYM", "pack-quantized", group_size=64), " in int4"),
    "int8 rows": (compressed("W8A16", "pack-quantized", strategy="channel", group_size=-1), " in int8"),
    "fp8 rows": (compressed("FP8_DYNAMIC", "float-quantized"), " in fp8"),
    "fp8 blocks": (fp8_blocks, " in fp8"),
    "fp8 tensors": (fp8_tensors, " in fp8"),
    "mxfp4": (compressed("MXFP4A16", "mxfp4-pack-quantized"), " in mxfp4"),
    "gptq": (gptq(shuffled=False), " in int4"),
    "gptq with act-order": (gptq(shuffled=True), " in int4"),
    "awq": (awq, " in int4"),
}


def written(kind, model, folder):
    if "act-order" in kind and vllm.__version_tuple__[:2] > (0, 24):
        pytest.skip("later versions of vLLM refuse act-order")
    return WRITERS[kind][0](model, folder)
