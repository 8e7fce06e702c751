"""load reads each kind of checkpoint as its owner does, or refuses it by name."""

import json
from unittest import mock

import checkpoints as make
import ffnkit
import numpy as np
import pytest
import torch
import transformers
from checkpoints import assert_same_logits, edit_config, edit_tensors, read_tensors, scheme, tiny
from ffnkit._models import rotations
from ffnkit._models.packed import QuantizedExperts, QuantizedLinear, weights_of
from ffnkit._transformers.loading import load_model

Q = "model.layers.0.self_attn.q_proj"


def formats(model):
    return {weight.format for weight in weights_of(model)}


def assert_loads(path, reference, *expected_formats, **keywords):
    model, findings = ffnkit.load(path, dtype=torch.float32, output_loading_info=True, **keywords)
    assert formats(model) == set(expected_formats) and not any(findings.values())
    assert_same_logits(model, reference)
    return model


def drop_from_config(folder, setting=None):
    """One setting of the quantization_config, or all of it."""
    config = json.loads((folder / "config.json").read_text())
    del (config["quantization_config"] if setting else config)[setting or "quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))


def assert_refused(path, message, **keywords):
    with pytest.raises(ValueError, match=message):
        ffnkit.load(path, **keywords)


def test_a_plain_checkpoint_is_patched(tmp_path):
    reference = tiny()
    reference.save_pretrained(tmp_path)
    model = assert_loads(tmp_path, reference, attn_implementation="eager", rms_norm_eps=reference.config.rms_norm_eps)
    assert model.config._attn_implementation == "eager"
    assert ffnkit.unpatch(model) == 6


@pytest.mark.parametrize(
    ("preset", "weights", "format"),
    [
        ("W4A16", {"group_size": 32}, "int4"),
        ("W4A16_ASYM", {"group_size": 32}, "int4"),
        ("W4A16", {"strategy": "tensor", "group_size": None}, "int4"),
        ("W8A16", {"strategy": "group", "group_size": 32, "symmetric": False}, "int8"),
        ("W8A8", {}, "int8"),
        ("FP8", {}, "fp8"),
        ("FP8_DYNAMIC", {}, "fp8"),
        ("MXFP8A16", {}, "fp8"),
        ("MXFP4A16", {}, "mxfp4"),
        ("NVFP4", {}, "nvfp4"),
    ],
)
def test_compressed_tensors(tmp_path, preset, weights, format):
    reference = make.compressed_tensors(tiny(), tmp_path, scheme(preset, **weights))
    assert_loads(tmp_path, reference, format)


def test_each_layer_has_its_own_group_in_any_shard(tmp_path, device):
    by_class, by_pattern = scheme("W4A16", group_size=32), scheme("W8A16", ["re:.*(up|q)_proj"], group_size=64)
    by_name = scheme("FP8_DYNAMIC", [Q])
    original = tiny("qwen2", num_hidden_layers=2, tie_word_embeddings=True)
    ignore = ["lm_head", "re:.*o_proj"]
    reference = make.compressed_tensors(
        original, tmp_path, by_pattern, by_name, by_class, ignore=ignore, max_shard_size="10KB"
    )
    assert len(list(tmp_path.glob("*.safetensors"))) > 5
    model = assert_loads(tmp_path, reference, "int4", "int8", "fp8", device_map=device)
    assert model.get_submodule(Q).weight.format == "fp8" and model.lm_head.weight is model.model.embed_tokens.weight
    assert ffnkit.patch(model).replaced["model.layers.1.mlp"] == "Qwen2MLP by ffnkit.mlp with silu, in int4 and int8"


def test_an_activation_order_in_compressed_tensors(tmp_path):
    def pack(name, weight):
        codes, _, scales, order, decoded = make.random_groups(weight, 32, symmetric=True, shuffled=True)
        return {"weight_packed": make.words(codes.T, 1), "weight_scale": scales.T, "weight_g_idx": order}, decoded

    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32, "actorder": "group"}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"all": group}}
    assert_loads(tmp_path, make.rewritten(tiny(), tmp_path, pack, settings), "int4")
    edit_tensors(tmp_path, {f"{Q}.weight_g_idx": None})
    assert_refused(tmp_path, f"{Q}: expected a tensor weight_g_idx")


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptq_with_zeros_of_zero_an_order_and_a_short_group(tmp_path, version):
    reference = make.gptq(tiny(attention_bias=True), tmp_path, version, shuffled=lambda name: "mlp" in name, size=128)
    model = assert_loads(tmp_path, reference, "int4")
    assert all(weight.order is None for weight in weights_of(model))


def test_gate_and_up_share_one_permutation(tmp_path):
    make.gptq(tiny(num_hidden_layers=2), tmp_path, shuffled=lambda name: True)
    order = read_tensors(tmp_path)["model.layers.0.mlp.gate_proj.g_idx"]
    edit_tensors(tmp_path, {"model.layers.0.mlp.up_proj.g_idx": order})
    alike, unlike = (layer.mlp for layer in ffnkit.load(tmp_path).model.layers)
    assert alike.gate_proj.weight.permutation is alike.up_proj.weight.permutation
    assert not torch.equal(unlike.gate_proj.weight.permutation, unlike.up_proj.weight.permutation)


@pytest.mark.parametrize(("version", "label"), [("gptq_v2", "gptq"), ("gptq", "gptq_v2")])
def test_symmetric_gptq_under_the_wrong_label(tmp_path, version, label):
    reference = make.gptq(tiny(), tmp_path, version, sym=True)
    edit_config(tmp_path, checkpoint_format=label)
    assert_loads(tmp_path, reference, "int4")


@pytest.mark.parametrize(("packing", "version"), [("auto_round", "gptq_v2"), ("auto_round:auto_gptq", "gptq")])
def test_auto_rounds_own_export(tmp_path, packing, version):
    reference = make.gptq(tiny(), tmp_path, version)
    edit_config(tmp_path, quant_method="auto-round", packing_format=packing, checkpoint_format=None)
    assert_loads(tmp_path, reference, "int4")


def test_a_group_size_of_a_layers_own_with_a_short_last_group(tmp_path):
    reference = make.gptq(tiny(), tmp_path, size=128)  # 192 columns under two scales are not 96 + 96
    edit_tensors(tmp_path, {name: None for name in read_tensors(tmp_path) if name.endswith("g_idx")})
    edit_config(tmp_path, group_size=64, dynamic={"+:.*_proj": {"group_size": 128}, "-:lm_head": {}})
    assert_loads(tmp_path, reference, "int4")
    edit_config(tmp_path, group_size=96)
    assert_refused(tmp_path, r"down_proj: group_size: .* to give 2 groups, got \[96, 128\]")


def test_a_bias_that_only_the_checkpoint_has(tmp_path):
    reference = make.gptq(tiny(), tmp_path)
    reference.get_submodule(Q).bias = bias = torch.nn.Parameter(torch.randn(128))
    edit_tensors(tmp_path, {f"{Q}.bias": bias.data})
    assert_loads(tmp_path, reference, "int4")


def test_a_subclass_of_linear_is_decoded_with_a_warning(tmp_path):
    config = transformers.FalconConfig(vocab_size=96, hidden_size=64, num_hidden_layers=1, num_attention_heads=2)
    reference = make.gptq(transformers.FalconForCausalLM(config), tmp_path, is_chosen=lambda name: ".h." in name)
    with pytest.warns(UserWarning, match="decodes each FalconLinear"):
        assert_loads(tmp_path, reference)


def test_a_quantised_head_is_untied(tmp_path):
    reference = make.gptq(tiny(), tmp_path, is_chosen=lambda name: "embed" not in name)
    model = assert_loads(tmp_path, reference, "int4", tie_word_embeddings=True)
    model.tie_weights()
    assert isinstance(model.lm_head, QuantizedLinear)


@pytest.mark.parametrize("kind", ["llama", "phi3", "gemma2"])
def test_awq_with_the_mlp_fused(tmp_path, kind):
    reference = make.awq(tiny(kind), tmp_path)
    model = assert_loads(tmp_path, reference, "int4")
    report = ffnkit.patch(model, linears=False)
    assert_same_logits(model, reference)
    assert list(report.calls.values()) == [1] and not report.fallbacks and not report.skipped


def test_fp8_with_ragged_blocks(tmp_path):
    assert_loads(tmp_path, make.fp8(tiny(), tmp_path), "fp8")
    edit_config(tmp_path, weight_block_size=None)
    assert_refused(tmp_path, "need a weight_block_size")


@pytest.mark.parametrize("scale_type", [torch.uint8, torch.float8_e8m0fnu], ids=str)
def test_fp8_with_exponents_for_scales_and_packed_e2m1(tmp_path, scale_type):
    packers = {
        False: make.packer(scheme("MXFP8A16"), "mxfp8-quantized"),
        True: make.packer(scheme("MXFP4A16"), "mxfp4-pack-quantized"),
    }

    def pack(name, weight):
        tensors, decoded = packers["mlp" in name](name, weight)
        data = tensors["weight_packed"].view(torch.int8) if "mlp" in name else tensors["weight"]
        return {"weight": data, "weight_scale_inv": tensors["weight_scale"].view(scale_type)}, decoded

    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [1, 32]}
    assert_loads(tmp_path, make.rewritten(tiny(), tmp_path, pack, settings), "fp8", "mxfp4")


@pytest.mark.parametrize(
    "options", [{"nested": True}, {"nested": False, "storage": torch.bfloat16}, {"blocksize": 128}], ids=str
)
def test_nf4(tmp_path, options):
    assert_loads(tmp_path, make.nf4(tiny(intermediate_size=320), tmp_path, **options), "nf4")


def test_nf4_from_before_configs_named_their_method(tmp_path):
    reference = make.nf4(tiny(), tmp_path)
    drop_from_config(tmp_path, "quant_method")
    assert_loads(tmp_path, reference, "nf4")


def test_nf4_with_another_table(tmp_path):
    make.nf4(tiny(), tmp_path)
    edit_tensors(tmp_path, {f"{Q}.weight.quant_map": torch.linspace(-1, 1, 16)})
    assert_refused(tmp_path, f"{Q}: weight.quant_map")


# ---- Experts ----


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_experts_keep_their_own_tensor_scales(tmp_path, kind):
    reference = make.compressed_layers(tiny(kind), tmp_path, scheme("NVFP4A16"), "nvfp4-pack-quantized")
    model = assert_loads(tmp_path, reference, "nvfp4")
    assert isinstance(model.model.layers[0].mlp.experts, QuantizedExperts)


def test_experts_keep_their_own_orders_beside_a_quantised_router(tmp_path):
    original = tiny("mixtral", num_local_experts=8)
    reference = make.gptq(original, tmp_path, shuffled=lambda n: ".1." not in n, is_chosen=lambda n: "layers" in n)
    assert_loads(tmp_path, reference, "int4")


def test_experts_of_which_only_some_are_quantised(tmp_path):
    make.gptq(tiny("mixtral"), tmp_path, is_chosen=lambda name: "experts.0" in name)
    assert_refused(tmp_path, "mlp.experts: expected all of its 3 experts to be quantised")


def test_gpt_oss(tmp_path):
    reference = make.gpt_oss(tmp_path)
    assert_loads(tmp_path, reference, "mxfp4")
    expanded = load_model(tmp_path, {}, decode=True)[0]
    assert not formats(expanded)
    assert_same_logits(expanded, reference)


# ---- Rotations ----


def rotation(kind, side="input", **options):
    uses = [{"location": side}, {"location": f"weight_{side}", "inverse": True}]
    if side == "output":
        uses = [{"location": "weight_output"}, {"location": "output", "inverse": True}]
    return {"type": kind, "apply": [use | {"targets": ["Linear"], "ignore": ["lm_head"]} for use in uses], **options}


@pytest.mark.parametrize(
    "transforms",
    [
        {"blocks": rotation("hadamard", head_dim=32)},
        {"v": rotation("random-hadamard"), "u": rotation("random-hadamard", "output")},
        {"first": rotation("hadamard", head_dim=64, randomize=True), "second": rotation("random-hadamard")},
    ],
    ids=["sylvester", "both sides", "permuted and twice"],
)
def test_rotations_run_through_hadamard(tmp_path, transforms):
    original = tiny(intermediate_size=320, num_hidden_layers=2)
    reference = make.compressed_tensors(original, tmp_path, scheme("W4A16", group_size=32), transforms=transforms)
    with mock.patch.object(rotations, "linear", side_effect=AssertionError):
        model = assert_loads(tmp_path, reference, "int4")
    model.save_pretrained(tmp_path / "again")
    assert read_tensors(tmp_path / "again").keys() == read_tensors(tmp_path).keys()

    edit_tensors(tmp_path, {name: None for name in read_tensors(tmp_path) if "_input." in name})
    assert_refused(tmp_path, "transform_config: the checkpoint has no")


@pytest.mark.parametrize("inverse", [False, True])
def test_a_rotation_that_was_learned(inverse):
    matrix, x = torch.randn(320, 320), torch.randn(3, 640)
    expected = x.view(3, 2, 320) @ (matrix.T if inverse else matrix) / 320**0.5
    actual = rotations.Rotation(rotations.factorize(matrix), None, inverse)(x)
    torch.testing.assert_close(actual, expected.flatten(1), rtol=1e-5, atol=1e-5)


# ---- Refusals ----


def transform(*locations, kind="hadamard"):
    uses = [{"targets": ["Linear"], "location": location} for location in locations]
    return {"config_groups": {"R": {"type": kind, "apply": uses}}}


def group(**weights):
    return {"all": {"targets": ["Linear"], "format": "pack-quantized", "weights": weights}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "modelopt"}, "quant_method: expected .* got 'modelopt'"),
        ({"bits": 8}, "bits: expected 4, got 8"),
        ({"checkpoint_format": "marlin"}, "checkpoint_format: .* got 'marlin'"),
        ({"checkpoint_format": "gptq_p"}, "checkpoint_format: .* got 'gptq_p'"),
        ({"group_size": 16}, r"scales: expected shape"),
        ({"quant_method": "awq", "version": "GEMV"}, "version: expected 'gemm', got 'gemv'"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:llm_compressor"}, "packing_format"),
        ({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "fp4"}, "bnb_4bit_quant_type: .* got 'fp4'"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt: .* got 'e5m2'"),
        ({"quant_method": "fp8"}, "weights are missing"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ({"quant_method": "compressed-tensors", "transform_config": transform("q_attn")}, "q_attn and k_cache alike"),
        ({"quant_method": "compressed-tensors", "transform_config": transform("input", kind="other")}, "type of R"),
    ],
)
def test_configs_that_are_refused(tmp_path, settings, message):
    make.gptq(tiny(), tmp_path)
    edit_config(tmp_path, **settings)
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{Q}.qweight": torch.zeros(16, 128, dtype=torch.int32)}, f"{Q}: qweight: expected 4 bits .* got 8"),
        ({f"{Q}.g_idx": torch.full((64,), 2, dtype=torch.int32)}, f"{Q}: order: expected values from 0 to 1, got 2"),
        ({f"{Q}.qzeros": None}, f"{Q}: expected a tensor qzeros"),
        ({f"{Q}.qweight": torch.tensor(0, dtype=torch.int32)}, f"{Q}: "),
        ({f"{Q}.pre_quant_scale": torch.ones(64)}, f"{Q}: it has a tensor pre_quant_scale"),
        ({"model.layers.0.mlp.act_fn.scales": torch.ones(192)}, "act_fn.scales: it belongs to a way of quantising"),
    ],
)
def test_tensors_that_are_refused(tmp_path, changes, message):
    make.gptq(tiny(), tmp_path)
    edit_tensors(tmp_path, changes)
    assert_refused(tmp_path, message)


def test_compressed_tensors_that_are_refused(tmp_path):
    make.compressed_layers(tiny("mixtral"), tmp_path, scheme("W4A16", group_size=32), "pack-quantized")
    edit_config(tmp_path, transform_config=transform("input"))
    assert_refused(tmp_path, "ffnkit rotates no experts")
    edit_config(tmp_path, transform_config=None, config_groups=group(num_bits=3, group_size=32))
    assert_refused(tmp_path, "num_bits: expected 4 or 8, got 3")
    edit_config(tmp_path, config_groups=group(num_bits=8, group_size=32))
    assert_refused(tmp_path, "columns: expected")
    edit_config(tmp_path, config_groups=group(num_bits=4, group_size=32, symmetric=False))
    assert_refused(tmp_path, "expected a tensor weight_zero_point")
    edit_config(tmp_path, config_groups={})
    assert_refused(tmp_path, "none of config_groups says how")


def test_a_quantised_checkpoint_whose_config_does_not_say_so(tmp_path):
    make.fp8(tiny(), tmp_path)
    drop_from_config(tmp_path)
    assert_refused(tmp_path, "weight_scale_inv: it belongs to a way of quantising")
    (tmp_path / "hf_quant_config.json").write_text("{}")
    assert_refused(tmp_path, "ModelOpt")


@pytest.mark.parametrize(("kind", "layers", "scale"), [("llama", "up_proj", "SCB"), ("qwen3_moe", "experts", "scale")])
def test_codes_are_never_taken_for_values(tmp_path, kind, layers, scale):
    def pack(name, weight):
        return {"weight": weight.to(torch.float8_e4m3fn), scale: torch.tensor(2.0)}, weight

    make.rewritten(tiny(kind), tmp_path, pack, {"quant_method": "fp8"}, is_chosen=lambda name: layers in name)
    assert_refused(tmp_path, "_proj.weight: it is stored as F8_E4M3, but has no scales")
    drop_from_config(tmp_path)
    assert_refused(tmp_path, f"_proj.{scale}: it belongs to a way of quantising")


def test_a_truncated_safetensors_file(tmp_path):
    make.gptq(tiny(), tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    assert_refused(tmp_path, r"model\.safetensors: it is truncated")


@pytest.mark.parametrize("keywords", [{"quantization_config": {}}, {"tp_plan": "auto"}, {"offload_buffers": True}])
def test_keywords_that_are_refused(tmp_path, keywords):
    make.gptq(tiny(), tmp_path)
    assert_refused(tmp_path, f"^{next(iter(keywords))}: ", **keywords)


# ---- GGUF ----

LINEAR_ROPE = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
LOCAL_ROPE = {"rope_type": "default", "rope_theta": 1e4}
GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 4}


@pytest.mark.parametrize(
    ("kind", "architecture", "options", "fields"),
    [
        ("llama", "llama", {"tie_word_embeddings": True, "attention_bias": True}, {}),
        ("qwen2", "qwen2", {"rope_parameters": LINEAR_ROPE}, {"rope.scaling.factor": 8.0}),
        ("qwen3", "qwen3", {}, {}),
        ("qwen3_moe", "qwen3moe", {}, {}),
        ("gemma2", "gemma2", GEMMA | {"num_hidden_layers": 2}, {}),
        (
            "gemma3_text",
            "gemma3",
            GEMMA
            | {
                "num_hidden_layers": 6,
                "rope_parameters": {"full_attention": LINEAR_ROPE, "sliding_attention": LOCAL_ROPE},
            },
            {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
        ),
    ],
)
def test_gguf(tmp_path, kind, architecture, options, fields):
    reference = make.gguf_file(tiny(kind, **options), tmp_path / "model.gguf", architecture, fields)
    model = assert_loads(tmp_path / "model.gguf", reference, "q4_0", "q8_0", "q5_1")
    assert isinstance(model.lm_head, QuantizedLinear)


def test_gguf_in_parts_with_floats_and_llama_3s_frequencies(tmp_path):
    factors = np.linspace(1, 8, 16, dtype=np.float32)
    tensors = {"rope_freqs.weight": (factors, "F32")}
    reference = make.gguf_file(tiny(), tmp_path / "m.gguf", tensors=tensors, types=("F16", "BF16"), split_max_tensors=8)
    reference.model.rotary_emb.inv_freq /= torch.from_numpy(factors)
    assert_loads(tmp_path, reference, gguf_file="m-00001-of-00002.gguf")
    assert_refused(tmp_path / "m-00002-of-00002.gguf", "expected the first of its 2 parts")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "granite"}, "general.architecture: expected .* got 'granite'"),
        ({"fields": {"rope.scaling.type": "yarn"}}, "rope.scaling.type"),
        ({"fields": {"rope.dimension_count": 16}}, "rope.dimension_count"),
        ({"fields": {"expert_count": 8}}, "expert_count"),
        ({"fields": {"block_count": 2}}, "expected a tensor blk.1"),
        ({"fields": {"feed_forward_length": 128}}, r"blk.0.ffn_gate.weight: expected shape \(128, 64\)"),
        (
            {"tensors": {"blk.0.attn_q_norm.weight": (np.ones(32, np.float32), "F32")}},
            "attn_q_norm.weight: .* no place",
        ),
        ({"tensors": {"blk.0.ffn_down.weight": (np.zeros((64, 66), np.uint8), "IQ2_XXS")}}, "its type is IQ2_XXS"),
    ],
)
def test_gguf_files_that_are_refused(tmp_path, options, message):
    make.gguf_file(tiny(intermediate_size=256), tmp_path / "model.gguf", **options)
    assert_refused(tmp_path / "model.gguf", message)


def test_gguf_takes_keywords_as_a_folder_does(tmp_path):
    path = tmp_path / "model.gguf"
    model = assert_loads(path, make.gguf_file(tiny(), path, types=["Q8_0"]), "q8_0", use_cache=False)
    assert model.config.use_cache is False and model.name_or_path == model.config.name_or_path == str(tmp_path)
    assert_refused(path, "dtype: expected a torch dtype or its name, got 'bf16'", dtype="bf16")


def test_a_truncated_gguf_file(tmp_path):
    path = tmp_path / "model.gguf"
    make.gguf_file(tiny(), path)
    path.write_bytes(path.read_bytes()[:-1000])
    assert_refused(path, "model.gguf: it is truncated")


def misalign(folder):
    """As safetensors wrote its files before it padded their headers."""
    path = folder / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])


@pytest.mark.parametrize(
    "write", [make.gptq, make.awq, make.fp8, lambda model, folder: model.save_pretrained(folder) or model]
)
def test_a_file_whose_tensors_are_not_aligned(tmp_path, write):
    reference = write(tiny(), tmp_path)
    misalign(tmp_path)
    model = ffnkit.load(tmp_path, dtype=torch.float32)
    report = ffnkit.patch(model)
    assert_same_logits(model, reference)
    assert report.calls["model.layers.0.mlp"] == report.calls["lm_head"] == 1 and not report.fallbacks
