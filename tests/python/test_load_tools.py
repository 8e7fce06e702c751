"""A model with packed layers is an ordinary one, whether it was loaded, quantised by patch, or loaded by its owner."""

import copy
import io
import sys
from unittest import mock

import checkpoints as make
import ffnkit
import peft
import pytest
import torch
import transformers
from checkpoints import IDS, assert_same_logits, logits, read_tensors, scheme, tiny
from ffnkit._models import dense, packed
from ffnkit._models.packed import QuantizedLinear, weights_of
from torch import nn

MAKERS = {
    "gptq": lambda folder: make.gptq(tiny("qwen2", num_hidden_layers=2), folder, shuffled=lambda name: True),
    "experts": lambda folder: make.gptq(
        tiny("mixtral", num_local_experts=8), folder, is_chosen=lambda n: "layers" in n
    ),
    "fp8": lambda folder: make.compressed_tensors(tiny(tie_word_embeddings=True), folder, scheme("FP8")),
    "int4": lambda folder: make.compressed_tensors(tiny(), folder, scheme("W4A16_ASYM", group_size=32)),
    "nf4": lambda folder: make.nf4(tiny(), folder),
    "gpt_oss": make.gpt_oss,
}


def loaded_with_reference(kind, folder, **keywords):
    reference = MAKERS[kind](folder)
    return ffnkit.load(folder, dtype=torch.float32, **keywords), reference


def as_bytes(tensors):
    return {
        name: (value.dtype, value.shape, value.cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, value in tensors.items()
    }


def packed_state(model):
    return as_bytes({name: value for name, value in model.state_dict().items() if "packed_" in name})


@pytest.mark.parametrize("kind", ["gptq", "experts", "gpt_oss"])
@pytest.mark.parametrize("is_training", [False, True])
def test_gradients_pass_through(tmp_path, kind, is_training):
    gradients = []
    for model in loaded_with_reference(kind, tmp_path):
        model.train(is_training)(IDS, labels=IDS).loss.backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_a_lora_trains_as_on_the_decoded_model(tmp_path):
    trained = []
    for base in loaded_with_reference("gptq", tmp_path):
        torch.manual_seed(1)
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj", "down_proj"]))
        optimizer, before = torch.optim.SGD(model.train().parameters(), lr=0.05), logits(model)
        for _ in range(2):
            optimizer.zero_grad()
            model(IDS, labels=IDS).loss.backward()
            optimizer.step()
        assert (logits(model.eval()) - before).abs().max() > 0.01
        trained.append(model)
    assert_same_logits(*trained)

    trained[0].save_pretrained(tmp_path / "adapter")
    assert_same_logits(peft.PeftModel.from_pretrained(ffnkit.load(tmp_path), tmp_path / "adapter"), trained[1])
    with pytest.raises(ValueError, match="_proj has an adapter"):
        trained[0].get_base_model().save_pretrained(tmp_path / "whole")
    with pytest.raises(TypeError, match="packed as int4, so it cannot be changed in place"):
        trained[0].merge_and_unload()


@pytest.mark.parametrize("kind", ["fp8", "nf4", "gpt_oss"])
def test_casts_leave_packed_arrays_alone(tmp_path, device, kind):
    model, reference = loaded_with_reference(kind, tmp_path)
    before, exact = packed_state(model), logits(reference)
    for cast, dtype in (
        (lambda: model.half(), torch.float16),
        (lambda: model.to(device, torch.bfloat16), torch.bfloat16),
    ):
        assert cast().dtype is dtype and model.model.layers[0].self_attn.q_proj.weight.dtype is dtype
        assert packed_state(model) == before
        assert (logits(model) - exact).norm() < 0.05 * exact.norm()


def test_autocast(tmp_path):
    model, _ = loaded_with_reference("gptq", tmp_path)
    mlp, x = model.model.layers[0].mlp, torch.randn(3, 64)
    with torch.autocast("cpu", torch.bfloat16):
        assert mlp(x).dtype is torch.bfloat16
        assert model.model.layers[0].self_attn.q_proj(x).dtype is torch.bfloat16


def test_copies_and_states(tmp_path):
    model, reference = loaded_with_reference("gptq", tmp_path / "first")
    other, other_reference = loaded_with_reference("gptq", tmp_path / "second")
    file = io.BytesIO()
    torch.save(model, file)
    twin, unpickled = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.load_state_dict(other.state_dict())
    assert_same_logits(model, other_reference)
    assert_same_logits(twin, reference)
    assert_same_logits(unpickled, reference)
    with pytest.raises(ValueError, match="no longer holds the checkpoint's quantised weight"):
        model.save_pretrained(tmp_path / "changed")
    assert not list((tmp_path / "changed").iterdir())


def test_a_device_map_that_offloads_to_disk(tmp_path):
    places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "lm_head": "cpu"}
    assert_same_logits(*loaded_with_reference("gptq", tmp_path, device_map=places, offload_folder=tmp_path / "disk"))


def compiled(function, operators):
    """Adds the names of ffnkit's operators in its graphs to a set."""

    def record(graph, _):
        operators.update(str(node.target) for node in graph.graph.nodes if "ffnkit" in str(node.target))
        return graph

    torch.compiler.reset()
    return torch.compile(function, backend=record, fullgraph=True, dynamic=False)


def test_generating_eagerly_and_compiled(tmp_path):
    reference = make.gptq(tiny(), tmp_path)
    model, operators, prompt = ffnkit.load(tmp_path), set(), IDS[:, :1]
    options = {"max_new_tokens": 3, "do_sample": False, "attention_mask": torch.ones_like(prompt)}
    expected = reference.generate(prompt, **options)
    assert torch.equal(model.generate(prompt, **options), expected)
    model.forward = compiled(model.forward, operators)
    assert torch.equal(model.generate(prompt, **options, cache_implementation="static"), expected)
    assert {"ffnkit.quantized_mlp", "ffnkit.quantized_linear"} <= operators


@torch.no_grad()
def test_packed_experts_compile(tmp_path):
    block, x, operators = (
        loaded_with_reference("gpt_oss", tmp_path)[0].model.layers[0].mlp,
        torch.randn(1, 3, 64),
        set(),
    )
    assert torch.equal(compiled(block, operators)(x)[0], block(x)[0])
    assert operators == {"ffnkit.linear", "ffnkit.route", "ffnkit.quantized_moe"}


@pytest.mark.parametrize("kind", MAKERS)
def test_saving_gives_the_owners_checkpoint(tmp_path, kind):
    model, reference = loaded_with_reference(kind, tmp_path)
    tensors, settings = as_bytes(read_tensors(tmp_path)), transformers.AutoConfig.from_pretrained(tmp_path)
    model.save_pretrained(tmp_path)  # over the files that it has mapped
    assert as_bytes(read_tensors(tmp_path)) == tensors
    assert transformers.AutoConfig.from_pretrained(tmp_path).quantization_config == settings.quantization_config
    assert_same_logits(model, reference)


def test_stock_transformers_loads_what_was_trained_and_saved(tmp_path):
    model, _ = loaded_with_reference("int4", tmp_path)
    model.model.norm.weight.data *= 2
    model.save_pretrained(tmp_path / "saved")
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), model)


def test_what_cannot_be_saved_or_unpatched_is_refused(tmp_path):
    model, reference = loaded_with_reference("gptq", tmp_path)
    with pytest.raises(ValueError, match=r"q_proj is packed, in int4, and has no 16-bit weight"):
        ffnkit.unpatch(model)
    assert_same_logits(model, reference)
    with pytest.raises(ValueError, match="save the whole model"):
        model.model.save_pretrained(tmp_path / "part")
    make.gguf_file(tiny(), tmp_path / "model.gguf")
    with pytest.raises(ValueError, match="a model from a GGUF file"):
        ffnkit.load(tmp_path / "model.gguf").save_pretrained(tmp_path / "gguf")


def test_the_owners_packages_are_not_needed(tmp_path):
    references = {kind: MAKERS[kind](tmp_path / kind) for kind in ("int4", "nf4")}
    owners = [name for name in sys.modules if name.startswith(("compressed_tensors", "bitsandbytes"))]
    with mock.patch.dict(sys.modules, dict.fromkeys(owners)):
        for kind, reference in references.items():
            assert_same_logits(ffnkit.load(tmp_path / kind), reference)


def test_quantize_x_reaches_every_packed_product(tmp_path):
    model, _ = loaded_with_reference("gptq", tmp_path, quantize_x=True)
    report = ffnkit.patch(model.model.layers[1])
    with (
        mock.patch.object(dense, "mlp", wraps=dense.mlp) as mlp,
        mock.patch.object(packed, "packed_linear", wraps=packed.packed_linear) as linear,
    ):
        logits(model)
    assert [call.kwargs["quantize_x"] for call in mlp.call_args_list] == [True, False] and not report.fallbacks
    assert [call.args[-1].quantize_x for call in linear.call_args_list] == [True] * 4 + [False] * 4


# ---- patch(quantize=...) ----


@pytest.mark.parametrize(
    ("kind", "format"), [("llama", "int4"), ("phi3", "q4_0"), ("mixtral", "fp8"), ("gpt_oss", "mxfp4")]
)
def test_patch_quantises(tmp_path, device, kind, format):
    model = tiny(kind).to(device)
    reference = copy.deepcopy(model)
    for name, parameter in reference.named_parameters():
        if name.endswith(("_proj", "_proj.weight")):
            weight = parameter.data.mT if kind == "gpt_oss" and parameter.ndim == 3 else parameter.data
            weight.copy_(ffnkit.quantize(weight, format).dequantize())
    report = ffnkit.patch(model, quantize=format)
    assert not report.skipped and {weight.format for weight in weights_of(model)} == {format}
    assert_same_logits(model, reference)
    assert not report.fallbacks
    with pytest.raises(ValueError, match=f"is packed, in {format}"):
        ffnkit.unpatch(model)
    with pytest.raises(ValueError, match=f"quantize='{format}'.* has no format on disk"):
        model.save_pretrained(tmp_path)


def test_patch_quantises_only_what_it_can_replace():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 40), nn.Linear(40, 8))
    model[1].weight = model[0].weight
    model[2].register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"quantize: expected one of .* got 'int3'"):
        ffnkit.patch(model, quantize="int3")
    skipped = ffnkit.patch(model, quantize="q8_0").skipped
    assert [isinstance(layer, QuantizedLinear) for layer in model] == [False, False, False, True, False]
    assert "shares its weight" in skipped["1"] and "hooks" in skipped["2"] and "multiple of 32" in skipped["4"]


def test_a_layer_that_the_model_keeps_in_float32_is_not_quantised():
    model = nn.Sequential(nn.Linear(32, 32).half(), nn.Linear(32, 32))
    assert list(ffnkit.patch(model, quantize="int4").skipped) == ["1"] and isinstance(model[0], QuantizedLinear)


def test_code_that_reads_a_layers_weight_gets_its_values():
    model, x = nn.Sequential(nn.Linear(32, 8, bias=False)), torch.randn(3, 32)
    ffnkit.patch(model, quantize="int4")
    weight = model[0].weight
    for product in (nn.functional.linear(x, weight), x @ weight.T, (weight @ x.T).T, ffnkit.linear(x, weight)):
        torch.testing.assert_close(product, model(x))
    with pytest.raises(TypeError, match="cannot be changed in place"):
        nn.init.normal_(weight)
    with pytest.raises(TypeError, match="cannot be changed in place"):
        weight.data = torch.zeros(8, 32)
    assert torch.equal(weight.to(torch.float16), weight.dequantize().half())
    assert weight.to("meta").format == "int4" and weight.to("meta").dtype is torch.float32


# ---- Layers that their owners have loaded ----


def loaded_by_its_owner(kind, folder):
    reference = MAKERS[kind](folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cpu"), reference


@pytest.mark.parametrize("kind", ["int4", "nf4"])
def test_patch_takes_loaded_layers_and_gives_them_back(tmp_path, kind):
    model, reference = loaded_by_its_owner(kind, tmp_path)
    state = as_bytes(model.state_dict())
    report = ffnkit.patch(model)
    assert len(report.replaced) == 6 and not report.skipped
    assert_same_logits(model, reference)
    assert report.calls["model.layers.0.mlp"] == 1 and not report.fallbacks
    assert as_bytes(model.state_dict()) == state  # the owner has neither expanded nor repacked it
    ffnkit.unpatch(model)
    exact = logits(reference)
    assert (logits(model) - exact).norm() < 0.02 * exact.norm()  # bitsandbytes may use bfloat16


@pytest.mark.parametrize("write", [make.awq, lambda *given: make.gptq(*given, shuffled=lambda name: True)])
def test_patch_takes_gptqmodels_layers_until_it_repacks_them(tmp_path, write):
    pytest.importorskip("gptqmodel")
    exact = logits(write(tiny(), tmp_path))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16, device_map="cpu")
    report = ffnkit.patch(model)
    assert (logits(model) - exact).norm() < 0.01 * exact.norm() and sum(report.calls.values()) == 6
    ffnkit.unpatch(model)
    assert (logits(model) - exact).norm() < 0.01 * exact.norm()
    assert "repacked" in ffnkit.patch(model).skipped["model.layers.0.mlp"]


def test_patch_asks_the_layer_on_every_call(tmp_path):
    model, _ = loaded_by_its_owner("nf4", tmp_path)
    layer, x = model.model.layers[0].self_attn.q_proj, torch.randn(2, 64)
    report, state = ffnkit.patch(layer), layer.weight.quant_state
    before = layer(x)
    with torch.no_grad():
        layer.weight.bitwise_not_()
    assert not torch.allclose(layer(x), before) and report.calls == {"": 2}
    with mock.patch.object(state, "packing_format_for_cpu", True, create=True):
        assert "repacked" in ffnkit.patch(layer).skipped[""]


def test_unpatching_a_part_does_not_strand_compressed_layers(tmp_path):
    model, reference = loaded_by_its_owner("int4", tmp_path)
    ffnkit.patch(model)
    ffnkit.unpatch(model.model.layers[0])
    assert_same_logits(model, reference)


def test_patch_leaves_layers_that_it_reads_unlike_their_owner(tmp_path):
    model, reference = loaded_by_its_owner("int4", tmp_path)
    library = sys.modules["compressed_tensors.compressors.pack_quantized.base"]
    with mock.patch.object(library, "dequantize", lambda x_q, **_: x_q.float()):
        report = ffnkit.patch(model)
    assert "is not what its owner decodes" in report.skipped[""] and list(report.replaced) == ["lm_head"]
    assert_same_logits(model, reference)


def test_patch_leaves_layers_that_round_their_inputs(tmp_path):
    model, _ = loaded_by_its_owner("fp8", tmp_path)
    report = ffnkit.patch(model)
    assert "rounds activations too" in report.skipped[""] and list(report.replaced) == ["lm_head"]
