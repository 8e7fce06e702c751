"""Makes quantised checkpoints with their owners' libraries.

Each function writes one to a folder, and returns a float32 model of the same weights as the owner decodes them.
"""

import copy
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
    "initializer_range": 0.1,
}
EXPERTS = {
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2},
}
IDS = torch.arange(3, 15).view(2, 6)


def tiny(kind="llama", **options):
    config = transformers.AutoConfig.for_model(kind, **SIZES | EXPERTS.get(kind, {}) | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device)).logits.float().cpu()


def assert_same_logits(model, reference):
    torch.testing.assert_close(logits(model), logits(reference), rtol=1e-4, atol=1e-4)


def edit_config(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config))


def read_tensors(folder):
    return {name: value.clone() for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = {
        name: value.contiguous() for name, value in (read_tensors(folder) | changes).items() if value is not None
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def rewritten(model, folder, pack, settings, is_chosen=lambda name: "layers" in name and name[-5:] != ".gate"):
    """Saves the model, and rewrites each chosen matrix as `pack(name, weight) -> (tensors, decoded weight)` says.

    Experts are saved one by one, under the names that their checkpoints have always had.
    """
    model.save_pretrained(folder)
    packed, decoded = {}, {}
    for key, weight in read_tensors(folder).items():
        name = key.removesuffix(".weight")
        if name != key and weight.ndim == 2 and is_chosen(name):
            tensors, decoded[key] = pack(name, weight.float())
            packed |= {key: None} | {f"{name}.{part}": tensor for part, tensor in tensors.items()}
    edit_tensors(folder, decoded)
    reference = copy.deepcopy(type(model).from_pretrained(folder, dtype=torch.float32))
    edit_tensors(folder, packed)
    edit_config(folder, **settings)
    return reference


# ---- compressed-tensors ----


def scheme(preset, targets=("Linear",), **weights):
    library = pytest.importorskip("compressed_tensors.quantization")
    result = library.preset_name_to_scheme(preset, list(targets))
    result.weights = library.QuantizationArgs(**result.weights.model_dump(exclude={"zp_dtype"}) | weights)
    return result


def _blocks(weight, args):
    """As [scales along N, scales along K, the values under one]."""
    rows, columns = weight.shape
    down, across = {"tensor": (rows, columns), "channel": (1, columns), "block": args.block_structure}.get(
        args.strategy, (1, args.group_size)
    )
    padded = nn.functional.pad(weight, (0, -columns % across, 0, -rows % down))
    return padded.unflatten(1, (-1, across)).unflatten(0, (-1, down)).transpose(1, 2).flatten(2)


def calibrated(weight, args):
    """The scales and zero points that the library chooses for the weight's range."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    found = {}
    if args.strategy == "tensor_group":
        found["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    low, high = _blocks(weight, args).aminmax(dim=-1)
    scales, zeros = calculate_qparams(low, high, args, global_scale=found.get("weight_global_scale"))
    if args.strategy == "tensor":
        scales, zeros = scales.reshape(1), zeros.reshape(1)
    return found | {"weight_scale": scales, "weight_zero_point": zeros}


def compressed_tensors(model, folder, *schemes, ignore=("lm_head",), transforms=None, **saving):
    """The whole way that llm-compressor takes."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.transform import TransformConfig, apply_transform_config

    if transforms:
        apply_transform_config(model, TransformConfig(config_groups=transforms))
    groups = {f"group_{number}": each for number, each in enumerate(schemes)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    layers = [module for module in model.modules() if hasattr(module, "weight_scale")]
    for layer in layers:
        for name, value in calibrated(layer.weight.data, layer.quantization_scheme.weights).items():
            getattr(layer, name).data = value
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)

    compressor.remove_decompression_hook(model)
    for layer in layers:
        layer.weight = nn.Parameter(_decompressed(layer.state_dict(), layer.quantization_scheme))
        layer.quantization_enabled = False  # or it would imitate the rounding of activations
    return model.float()


def _decompressed(state, scheme):
    """Its own decompress gives bfloat16 for 4-bit floats, and for exponents as scales."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    scales = state["weight_scale"]
    scales = scales.view(torch.float8_e8m0fnu).float() if scales.dtype is torch.uint8 else scales.float()
    if scheme.weights.type == "int":
        compressor = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
        return compressor.decompress(dict(state, weight_scale=scales), scheme)["weight"].float()
    values = state.get("weight_packed", state.get("weight"))
    if "weight_packed" in state:
        values = unpack_fp4_from_uint8(values, len(values), 2 * values.shape[1])
    global_scale = state.get("weight_global_scale")
    return dequantize(values.float(), scales, args=scheme.weights, global_scale=global_scale, dtype=torch.float32)


def packer(scheme, format):
    """For `rewritten`, since the library itself sees no layers in transformers' experts."""
    from compressed_tensors.compressors import BaseCompressor

    scheme.format = format

    @torch.compiler.set_stance("force_eager")  # the library would spend many seconds compiling its rounding
    def pack(name, weight):
        state = {"weight": weight} | calibrated(weight, scheme.weights)
        tensors = BaseCompressor.get_value_from_registry(format).compress(state, scheme)
        return tensors, _decompressed(tensors, scheme)

    return pack


def compressed_layers(model, folder, scheme, format, **keywords):
    pack = packer(scheme, format)
    settings = {"quant_method": "compressed-tensors", "config_groups": {"all": scheme.model_dump(mode="json")}}
    return rewritten(model, folder, pack, settings | {"quantization_status": "compressed"}, **keywords)


def fp8(model, folder, block=(128, 128)):
    pack_block = packer(scheme("FP8_BLOCK", block_structure=list(block)), "float-quantized")

    def pack(name, weight):
        tensors, decoded = pack_block(name, weight)
        return {"weight": tensors["weight"], "weight_scale_inv": tensors["weight_scale"]}, decoded

    return rewritten(model, folder, pack, {"quant_method": "fp8", "weight_block_size": block})


def gpt_oss(folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, pack, changes = tiny("gpt_oss"), packer(scheme("MXFP4A16"), "mxfp4-pack-quantized"), {}
    model.save_pretrained(folder)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj"):
            experts = [pack(name, weight.T)[0] for weight in parameter.data]
            blocks = torch.stack([each["weight_packed"] for each in experts]).unflatten(-1, (-1, 16))
            scales = torch.stack([each["weight_scale"] for each in experts])
            parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    edit_tensors(folder, changes)
    edit_config(folder, quant_method="mxfp4")
    return model


# ---- GPTQ and AWQ, by their definitions: GPTQModel changes how peft behaves, so the tests do without it ----


def words(fields, dim, places=range(8)):
    """Eight fields in each int32, along a dimension."""
    fields = fields.movedim(dim, -1).unflatten(-1, (-1, 8))[..., list(places)].long()
    return (fields << 4 * torch.arange(8)).sum(-1).int().movedim(-1, dim)


def random_groups(weight, size, symmetric, shuffled):
    """Codes [K, N], zero points and scales [G, N], each column's group, and the weight that they stand for."""
    rows, columns = weight.shape
    order = torch.arange(columns, dtype=torch.int32) // size
    order, groups = order[torch.randperm(columns)] if shuffled else order, -(-columns // size)
    codes, scales = torch.randint(16, (columns, rows)), (0.01 + 0.01 * torch.rand(groups, rows)).half()
    zeros = torch.full((groups, rows), 8) if symmetric else torch.randint(16, (groups, rows))  # 0 among them
    return codes, zeros, scales, order, ((codes - zeros[order]) * scales[order].float()).T


def gptq(model, folder, version="gptq", sym=False, shuffled=lambda name: False, size=32, **keywords):
    def pack(name, weight):
        codes, zeros, scales, order, decoded = random_groups(weight, size, sym, shuffled(name))
        zeros = words(zeros, 1) - (0x11111111 if version == "gptq" else 0)
        return {"qweight": words(codes, 0), "qzeros": zeros, "scales": scales, "g_idx": order}, decoded

    settings = {"quant_method": "gptq", "bits": 4, "group_size": size, "sym": sym, "checkpoint_format": version}
    return rewritten(model, folder, pack, settings, **keywords)


def awq(model, folder):
    def pack(name, weight):
        codes, zeros, scales, _, decoded = random_groups(weight, 32, False, False)
        places = (0, 2, 4, 6, 1, 3, 5, 7)
        return {"qweight": words(codes, 1, places), "qzeros": words(zeros, 1, places), "scales": scales}, decoded

    return rewritten(model, folder, pack, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"})


# ---- bitsandbytes ----


def nf4(model, folder, nested=True, blocksize=64, storage=torch.uint8):
    library = pytest.importorskip("bitsandbytes.functional")

    def pack(name, weight):
        data, state = library.quantize_4bit(
            weight, blocksize=blocksize, compress_statistics=nested, quant_type="nf4", quant_storage=storage
        )
        tensors = {f"weight.{part}": tensor.clone() for part, tensor in state.as_dict(packed=True).items()}
        return tensors | {"weight": data}, library.dequantize_4bit(data, state)

    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    return rewritten(model, folder, pack, settings | {"bnb_4bit_use_double_quant": nested})


# ---- GGUF ----

_GGUF_FIELDS = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


def gguf_file(model, path, architecture="llama", fields=(), tensors=(), types=("Q4_0", "Q8_0", "Q5_1"), **writing):
    """Matrices take the types in turn. `tensors` replaces or adds some, each as its array and its type."""
    gguf = pytest.importorskip("gguf")
    config, writer = model.config, gguf.GGUFWriter(path, architecture, **writing)
    own = {theirs: getattr(config, ours, None) for theirs, ours in _GGUF_FIELDS.items()}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    for name, value in (own | {"rope.freq_base": rope["rope_theta"]} | dict(fields)).items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}.get(type(value))
        if add:
            add(f"{architecture}.{name}", value)

    matrices = {}
    for name, parameter in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate_proj", "up_proj"), parameter.data.chunk(2, 1), strict=True):
                matrices[name.replace("gate_up_proj", f"{part}.weight")] = half
        else:
            matrices[name + ".weight" * name.endswith("_proj")] = parameter.data
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, stored = gguf.get_tensor_name_map(code, config.num_hidden_layers), {}
    for number, (name, weight) in enumerate(matrices.items()):
        is_matrix = weight.ndim > 1 and not name.endswith("gate.weight")
        kind = gguf.GGMLQuantizationType[types[number % len(types)] if is_matrix else "F32"]
        offset = float("gemma" in architecture and "norm" in name)
        data = gguf.quantize((weight + offset).numpy(), kind)
        weight.copy_(torch.from_numpy(gguf.dequantize(data, kind)) - offset)
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        stored[names.get_name(name, try_suffixes=(".weight", ".bias"))] = data, kind.name
    for name, (data, kind) in (stored | dict(tensors)).items():
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model
