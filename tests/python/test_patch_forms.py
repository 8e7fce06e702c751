"""patch on the many ways in which models write their feed-forward layers."""

import copy
import random
import sys
from pathlib import Path

import ffnkit
import peft
import pytest
import torch
import transformers
from test_patch import IDS, assert_close, logits, tiny, tiny_t5
from test_patch_experts import IS_RECENT, eager
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))
import architectures
import tiny_models

# One model for each form, and what must run it.
FORMS = {
    "gpt2": "GPT2MLP by ffnkit.mlp with gelu_tanh and no gate",
    "falcon": "FalconLinear by ffnkit.linear",
    "bloom": "BloomMLP by ffnkit.mlp with gelu_tanh and no gate, a residual",
    "bert": "BertIntermediate by ffnkit.linear with gelu",
    "xlm": "TransformerFFN by ffnkit.mlp",
    "llama4_text": "Llama4TextMoe by ffnkit.moe",
    "qwen2_moe": "by ffnkit.moe_block with silu, a shared expert",
    "glm4_moe": "by ffnkit.moe_block with silu, a shared expert",
    "ernie4_5_moe": "Router by ffnkit.linear, within its own forward",
    "jetmoe": "JetMoeParallelExperts by ffnkit.linear, within its own forward",
}


@pytest.mark.skipif(not IS_RECENT, reason="older versions of transformers spell some of them otherwise")
@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_taken_and_as_accurate_in_bfloat16(device, name):
    model, inputs = tiny_models.build(name)
    model, inputs = (
        model.to(device),
        {key: value.to(device) if key != "use_cache" else value for key, value in inputs.items()},
    )
    exact = tiny_models.first_output(model, inputs)
    narrow = copy.deepcopy(model).bfloat16()
    stock = tiny_models.first_output(narrow, inputs)

    report = ffnkit.patch(model)
    assert FORMS[name] in str(report)
    assert_close(tiny_models.first_output(model, inputs), exact)
    ours = tiny_models.first_output(model.bfloat16(), inputs)
    assert not report.fallbacks
    assert (ours - exact).norm(dim=-1).median() < 1.3 * (stock - exact).norm(dim=-1).median()


@pytest.mark.filterwarnings("ignore")
def test_a_sample_of_all_architectures():
    outcomes = [architectures.examine(name, 0) for name in random.Random(1).sample(tiny_models.CAUSAL, 8)]
    assert not [str(outcome) for outcome in outcomes if outcome.fault]
    assert any(outcome.is_fused and not outcome.left for outcome in outcomes)


def test_the_survey_sees_products_that_stay_in_torch():
    model, inputs = tiny_models.build("llama")
    report = ffnkit.patch(model)
    model.model.layers[0].mlp.train()
    left = architectures.products_left(model, architectures.profiled(model, inputs)[1], report)
    assert sorted(left) == [f"model.layers.0.mlp.{name}_proj" for name in ("down", "gate", "up")]


@torch.no_grad()
@pytest.mark.parametrize("norm", [nn.Identity, nn.LayerNorm, lambda width: nn.RMSNorm(width, 1e-3)])
def test_a_sequential_and_changes_to_it(norm):
    model = nn.Sequential(norm(8), nn.Linear(8, 24), nn.GELU(), nn.Dropout(), nn.Linear(24, 5)).eval()
    for parameter in model.parameters():
        parameter.normal_()
    report = ffnkit.patch(model)
    for shape in ((8,), (3, 8), (2, 3, 4, 8)):
        x = torch.randn(shape)
        assert_close(model(x), nn.Sequential.forward(model, x))
    assert report.calls == {"": 3}
    assert_close(model.append(nn.Tanh())(x), nn.Sequential.forward(model, x))
    assert report.calls == {"": 3}


def test_a_lora_is_fused_only_while_it_is_merged():
    model = peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)).eval()
    expected = logits(model)
    with model.disable_adapter():
        base = logits(model)
    model.merge_adapter()
    report, name = ffnkit.patch(model), "base_model.model.model.layers.0.mlp"
    assert_close(logits(model), expected)
    model.unmerge_adapter()
    assert_close(logits(model), expected)
    assert report.calls[name] == 1 and len(report.fallbacks[name]) == 1
    model.merge_adapter()
    with model.disable_adapter():
        assert_close(logits(model), base)


@torch.no_grad()
def test_t5_keeps_its_float32_stream(device):
    block = tiny_t5().encoder.block[0].layer[1].to(device, torch.float16)
    block.DenseReluDense.wo.float().weight.mul_(1e5)
    report = ffnkit.patch(block)
    for dtype in (torch.float16, torch.float32):
        x = torch.randn(2, 5, 32, device=device, dtype=dtype)
        expected = type(block).forward.__wrapped__(block, x)
        assert expected.abs().max() > 65504
        torch.testing.assert_close(block(x), expected, rtol=0, atol=300)
    assert report.calls[""] >= 1


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.down(torch.relu(self.up(x) * 1e-4) ** 2)


@torch.no_grad()
def test_a_multiplier_that_keeps_float16_in_range_stays():
    module, x = Scaled().half().eval(), torch.full((1, 8), 3e3).half()
    expected = module(x)
    assert list(ffnkit.patch(module).replaced) == ["up", "down"]
    torch.testing.assert_close(module(x), expected)


def test_idle_hooks_of_transformers_leave_a_block_fused():
    model = eager("qwen3_moe")
    report = ffnkit.patch(model)
    with torch.no_grad():
        model(IDS, output_hidden_states=True)
    logits(model)
    assert report.calls["model.layers.0.mlp"] == 2 and not report.fallbacks


@torch.no_grad()
def test_conv1d_keeps_its_layout():
    layer, x = transformers.Conv1D(5, 8).eval(), torch.randn(2, 3, 8)
    expected = layer(x)
    assert ffnkit.patch(layer).replaced == {"": "Conv1D by ffnkit.linear"}
    assert_close(layer(x), expected)
