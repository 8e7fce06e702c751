"""patch and unpatch, on tiny random models."""

import copy
import pickle
from unittest import mock

import ffnkit
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from conftest import needs_gpu
from ffnkit._models import conditions, dense
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP

SIZES = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 2,
    "initializer_range": 0.2,
}
IDS = torch.arange(3, 15).view(2, 6)


def tiny(kind="llama", **options):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **options))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter)
    return model.eval()


@torch.no_grad()
def logits(model):
    ids = IDS.to(model.device)
    return model(ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})).logits.float()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def mlp_calls():
    with mock.patch.object(dense, "mlp", wraps=dense.mlp) as spy:
        yield spy


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"mlp_bias": True, "hidden_act": "gelu"}),
        ("llama", {"hidden_act": "relu"}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("mistral", {}),
        ("gemma", {}),
        ("gemma2", {}),
        ("phi3", {}),
    ],
)
def test_dense_families(device, kind, options, mlp_calls):
    model = tiny(kind, **options).to(device)
    stock = logits(model)
    report = ffnkit.patch(model, linears=False)
    assert list(report.replaced) == ["model.layers.0.mlp", "model.layers.1.mlp"] and not report.skipped
    assert "2 × model.layers.*.mlp" in str(report)
    assert_close(logits(model), stock)
    assert ffnkit.unpatch(model) == 2
    assert torch.equal(logits(model), stock)
    assert mlp_calls.call_count == 2


def tiny_t5(feed_forward="gated-gelu"):
    config = transformers.T5Config(
        vocab_size=99, d_model=32, d_ff=72, d_kv=16, num_layers=1, num_heads=2, feed_forward_proj=feed_forward
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def test_t5_with_float32_wo_and_dropout(device):
    block = tiny_t5().encoder.block[0].layer[1].DenseReluDense.to(device, torch.float16).requires_grad_(False)
    block.wo.float()
    x = torch.randn(5, 32, device=device, dtype=torch.float16)
    stock = block(x)
    assert ffnkit.patch(block).replaced
    patched = block(x)
    assert patched.dtype == torch.float32 and not torch.equal(patched, stock)
    torch.testing.assert_close(patched, stock, rtol=0, atol=1e-2)
    block.train()
    assert not torch.equal(block(x), block(x))


def test_linears(device):
    model = tiny("qwen2").to(device)
    stock = logits(model)
    report = ffnkit.patch(model)
    assert len(report.replaced) == 2 + 2 * 4 + 1 and "lm_head" in report.replaced
    with mock.patch.object(dense, "linear", wraps=dense.linear) as spy:
        assert_close(logits(model), stock)
    assert spy.call_count == 9
    assert ffnkit.unpatch(model) == 11


@pytest.mark.parametrize("linears", [False, True])
@pytest.mark.parametrize("patched_first", [False, True])
def test_lora_is_never_bypassed(device, patched_first, linears):
    def wrap(model):
        torch.manual_seed(1)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["up_proj"], layers_to_transform=[0], init_lora_weights=False)
        )

    model = tiny().to(device)
    base, expected = logits(model), logits(wrap(copy.deepcopy(model)))
    assert (base - expected).abs().max() > 0.1
    if patched_first:
        ffnkit.patch(model, linears=linears)
    model = wrap(model)
    if not patched_first:
        report = ffnkit.patch(model, linears=linears)
        assert "up_proj is a peft" in report.skipped["base_model.model.model.layers.0.mlp"]
        assert "base_model.model.model.layers.1.mlp" in report.replaced
    assert_close(logits(model), expected)


def double(module, inputs, output):
    return 2 * output


class Packed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.register_buffer("qweight", layer.weight.detach().half())

    def forward(self, x):
        return x @ (self.qweight.float() / 2).T


CHANGES = {
    "down_proj has hooks": lambda m: m.down_proj.register_forward_hook(double),
    "act_fn has hooks": lambda m: m.act_fn.register_forward_hook(double),
    "gate_proj has had its forward replaced": lambda m: setattr(m.gate_proj, "forward", m.up_proj.forward),
    "not a plain nn.Linear": lambda m: nn.utils.parametrize.register_parametrization(m.up_proj, "weight", nn.Tanh()),
    "no activation of ffnkit's": lambda m: setattr(m, "act_fn", nn.Mish()),
    "Packed whose forward": lambda m: setattr(m, "up_proj", Packed(m.up_proj)),
    "differ in shape": lambda m: setattr(m, "gate_proj", nn.Linear(64, 1, bias=True)),
    "has dtype torch.float64": lambda m: m.double(),
}


@pytest.mark.parametrize("reason", CHANGES)
@torch.no_grad()
def test_changed_children_are_respected_before_and_after_patching(reason):
    module = tiny().model.layers[0].mlp
    report = ffnkit.patch(module)
    CHANGES[reason](module)
    x = torch.randn(2, 64, dtype=module.down_proj.weight.dtype)
    assert torch.equal(module(x), LlamaMLP.forward(module, x))
    assert report.calls == {"": 0} and reason in next(iter(report.fallbacks[""]))
    assert reason in ffnkit.patch(module).skipped[""]


def count_calls(self, x):
    global CALLS
    CALLS = 1
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def forgiving(self, x):
    try:
        return x.cos()
    except Exception:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


SCALE = 2
LOOKALIKES = {
    "up(x))": lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) + 2 * x,
    "uses LlamaMLP": lambda self, x: LlamaMLP.forward(self, x) if self.hidden_size > 9 else x,
    "'<' not supported": lambda self, x: (
        self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) if x.shape[0] < 99 else x
    ),
    "is not down(": lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x * SCALE)),
    "is not activation(gate) * up": lambda self, x: self.down_proj(self.gate_proj(x) * self.up_proj(x)),
    "changes its input": lambda self, x: self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(F.relu(x, True))),
    "branches on something": lambda self, x: self.down_proj(self.act_fn(self.up_proj(x))) if x.shape[0] == 1 else x,
    "across its tokens": lambda self, x: self.down_proj(self.act_fn(self.up_proj(x))).reshape(-1, 32),
    "another dimension": lambda self, x: self.down_proj(self.act_fn(self.up_proj(x.softmax(0)))),
    "sets a variable": count_calls,
    "catches exceptions": forgiving,
}


@pytest.mark.parametrize("reason", LOOKALIKES)
def test_same_names_with_another_forward(reason):
    module = type("OtherMLP", (LlamaMLP,), {"forward": LOOKALIKES[reason]})(tiny().config)
    report = ffnkit.patch(module)
    assert "" not in report.replaced and reason in report.skipped[""]


@torch.no_grad()
def test_roles_come_from_the_forward_not_from_names(mlp_calls):
    class Swapped(LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.gate_proj(x) * self.act_fn(self.up_proj(x)))

    module, x = Swapped(tiny().config).eval(), torch.randn(2, 64)
    stock = module(x)
    ffnkit.patch(module)
    assert_close(module(x), stock)
    assert mlp_calls.called


class SwiGLU(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.w1, self.w3, self.w2, self.both = nn.Linear(8, 24), nn.Linear(8, 24), nn.Linear(24, 8), nn.Linear(8, 48)
        self.config, self.act = transformers.PretrainedConfig(limit=0.5, slow=False), nn.SiLU(inplace=True)
        self.__class__ = type("SwiGLU", (SwiGLU,), {"forward": formula})


def multiplying_in_place(self, x):
    hidden = self.act(self.w1(x))
    hidden *= self.w3(x)
    return self.w2(hidden)


def with_halves_swapped(self, x):
    up, gate = torch.chunk(self.both(x), 2, dim=-1)
    return self.w2(up * gate * torch.sigmoid(gate)) if self.config.slow else self.w2(up * (gate * gate.sigmoid()))


SPELLINGS = {
    "F.silu": lambda self, x: self.w2(F.silu(self.w1(x)) * self.w3(x)),
    "tanh": lambda self, x: self.w2(self.w3(x) * torch.nn.functional.gelu(self.w1(x), approximate="tanh")),
    "float32": lambda self, x: self.w2(F.silu(self.w1(x).float()).type_as(x) * self.w3(x)),
    "config": lambda self, x: self.w2(F.relu(self.w1(x).clamp(max=self.config.limit)) * self.w3(x)),
    "no bias": lambda self, x: (self.w2(F.silu(self.w1(x)) * self.w3(x)), None),
    "in place": multiplying_in_place,
    "halves": with_halves_swapped,
    "no gate": lambda self, x: self.w2(torch.square(F.relu(self.w1(x)))),
    "multipliers": lambda self, x: self.w2(3 * self.w3(x) * F.silu(self.w1(x) * self.config.limit)) / 4,
    "squared multiplier": lambda self, x: self.w2(F.relu(self.w1(x) * self.config.limit) ** 2),
    "residual": lambda self, x: x + 0.5 * self.w2(F.gelu(self.w1(x))),
    "norm": lambda self, x: self.w2(F.gelu(self.w1(x * (x.pow(2).mean(-1, keepdim=True) + 0.5).rsqrt()))),
    "inline weights": lambda self, x: F.gelu(x @ self.w1.weight.T + self.w1.bias).matmul(self.w2.weight.t()),
}


@torch.no_grad()
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_of_the_gate(spelling):
    module, x = SwiGLU(SPELLINGS[spelling]).eval(), 3 * torch.randn(5, 8)
    report = ffnkit.patch(module, linears=False)
    for module.config.limit in (0.5, 0.25):
        assert_close(module(x=x), SPELLINGS[spelling](module, x))
    assert report.calls == {"": 2} and not report.fallbacks


def test_report_counts_calls_and_fallbacks():
    model = tiny().train()
    report = ffnkit.patch(model, linears=False)
    assert "call eval()" in str(report)
    logits(model)
    model.eval()(IDS)
    logits(model)
    assert report.calls == {"model.layers.0.mlp": 1, "model.layers.1.mlp": 1}
    assert report.fallbacks["model.layers.1.mlp"] == {"it is in training mode": 1, "it needs a gradient": 1}
    assert "2 calls ran on ffnkit, and 4 fell back" in str(report)
    assert "2 in model.layers.*.mlp: it needs a gradient" in str(report)


@needs_gpu
def test_a_gpu_that_ffnkit_cannot_use_is_left_to_torch():
    model = tiny().cuda()
    stock, report = logits(model), ffnkit.patch(model)
    with (
        mock.patch.object(conditions, "_cached_gpu_problem", return_value="it was built without CUDA"),
        mock.patch.object(dense, "mlp", side_effect=RuntimeError("GPU 0 is not available")),
        mock.patch.object(dense, "linear", side_effect=RuntimeError("GPU 0 is not available")),
    ):
        assert torch.equal(logits(model), stock) and "without CUDA" in str(report)
        assert not ffnkit.patch(model).replaced


def test_report_on_a_model_without_gates():
    report = str(ffnkit.patch(tiny_t5("relu")))
    assert "T5LayerFF by ffnkit.mlp with relu and no gate, a norm, a residual" in report
    assert "replaced nothing" in str(ffnkit.patch(nn.Conv1d(1, 1, 1)))


def test_follows_the_model(tmp_path, mlp_calls):
    model, other = tiny(), tiny()
    keys, stock = list(model.state_dict()), logits(model)
    ffnkit.patch(model, linears=False)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.load_state_dict(other.state_dict())
    assert list(model.state_dict()) == keys
    assert_close(logits(model), logits(other))
    for duplicate in copies:
        assert_close(logits(duplicate), stock)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(other))
    logits(model.to(torch.bfloat16))
    assert mlp_calls.call_count == 8 and mlp_calls.call_args.args[1].dtype == torch.bfloat16


def test_gradients_and_autocast_use_the_original_forward():
    model = tiny()
    stock = copy.deepcopy(model)
    report = ffnkit.patch(model, linears=True)
    for each in (model, stock):
        each(IDS, labels=IDS).loss.backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(logits(model), logits(stock))
    assert not any(report.calls.values())


@torch.no_grad()
def test_patched_model_compiles_as_one_graph(device):
    model, graphs = tiny("phi3").to(device), []
    stock = logits(model)
    ffnkit.patch(model, linears=True)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_close(compiled(IDS.to(device), use_cache=False).logits, stock)
    assert graphs[0].count("ops.ffnkit.mlp") == 2 and graphs[0].count("ops.ffnkit.linear") == 5


@torch.no_grad()
@pytest.mark.parametrize("strict", [False, True])
def test_a_patched_layer_exports_with_ffnkit_in_it(strict):
    layer, x = tiny().model.layers[0].mlp, torch.randn(3, 64)
    expected = layer(x)
    ffnkit.patch(layer)
    program = torch.export.export(layer, (x,), strict=strict)
    assert program.graph_module.code.count("ops.ffnkit.mlp") == 1
    assert_close(program.module()(x), expected)
