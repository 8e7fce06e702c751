"""The forms of MLP and of expert layer that are taken, and what is left to vLLM."""

from types import SimpleNamespace

import pytest
import torch
import vllm
from checkpoints import tiny
from engines import assert_generates_like, model_of, operations_of, start
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from writers import WIDE, WIDE_EXPERTS, written

EXACT = "float16" if torch.cuda.is_available() else "float32"  # which a GPU leaves to vLLM
SCALE = 1.0 if EXACT == "float16" else 2.5  # in float16, vLLM's own GLM leaves its output divided by this
GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
SIGMOID = {"scoring_func": "sigmoid", "use_routing_bias": True}
SHARED = {"num_experts": 4, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 64}

# Each with its options, and the operations that must run.
MODELS = {
    "gemma": ({}, {"mlp"}),
    "gpt_neox": ({"num_key_value_heads": 4}, {"mlp"}),
    "qwen3": ({"tie_word_embeddings": True}, {"mlp"}),
    "mixtral": ({}, {"moe"}),
    "gpt_oss": ({}, {"moe"}),
    "qwen3_moe": ({}, {"moe_block"}),
    "qwen2_moe": ({**SHARED, "moe_intermediate_size": 32}, {"moe"}),
    "minimax_m2": ({"num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 32, **SIGMOID}, {"moe"}),
    "glm4_moe": (
        {**GROUPED, "routed_scaling_factor": SCALE, "first_k_dense_replace": 0, "moe_intermediate_size": 32},
        {"mlp", "moe"},
    ),
}


@pytest.mark.parametrize("kind", MODELS)
def test_architectures(kind, tmp_path):
    options, expected = MODELS[kind]
    if kind == "gpt_oss" and vllm.__version_tuple__[:2] == (0, 24):
        pytest.skip("this vLLM cannot load gpt-oss in 16 bits")
    reference = tiny(kind, hidden_size=128, **options)
    for name, buffer in reference.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2)
    reference.save_pretrained(tmp_path)
    engine, line = start(tmp_path, dtype=EXACT)
    assert_generates_like(engine, reference)
    operations = operations_of(engine)
    operations |= {"moe"} if "moe_block" in operations else set()  # whether the runner has the gate varies by version
    assert ("1 × router" in line) == ("moe" in operations), line
    assert operations >= expected | {"linear"}, line


@pytest.mark.parametrize("kind", ["qwen3_moe", "minimax_m2", "glm4_moe"])
def test_the_routers_of_a_gpu(kind, tmp_path, monkeypatch):
    """Later versions of vLLM give a CPU a router of its own."""
    monkeypatch.setattr(router_factory, "current_platform", SimpleNamespace(is_cpu=bool), raising=False)
    test_architectures(kind, tmp_path)


def test_an_unknown_activation_stays_between_projections_that_are_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(SiluAndMul, "__module__", "someone.else")
    reference = written("int4", tiny("qwen3", **WIDE), tmp_path)
    engine, line = start(tmp_path)
    assert "4 × projection in int4" in line and "Left to vLLM: 1 × model.layers.*.mlp (" in line
    assert "SiluAndMul" in line
    assert_generates_like(engine, reference)


def test_an_unknown_router_stays_before_experts_that_are_taken(tmp_path, monkeypatch):
    def choose_the_first_two(self, hidden_states, router_logits, *_, **__):
        weights = router_logits[:, :2].float().softmax(-1)
        return weights, torch.arange(2, dtype=torch.int32).expand_as(weights).to(weights.device).contiguous()

    def become_unknown(self, *arguments, **keywords):
        initialize(self, *arguments, **keywords)
        self.__class__ = type("Unknown", (type(self),), {"_compute_routing": choose_the_first_two})

    initialize = BaseRouter.__init__
    monkeypatch.setattr(BaseRouter, "__init__", become_unknown)
    reference = written("16 bits", tiny("qwen3_moe", **WIDE_EXPERTS), tmp_path)
    engine, line = start(tmp_path)
    assert "1 × layer of experts" in line and "experts.router (it is a Unknown)" in line

    def first_two(module, inputs, outputs):
        logits, _, ids = outputs
        return logits, logits[:, :2].softmax(-1), torch.arange(2).expand_as(ids)

    reference.model.layers[0].mlp.gate.register_forward_hook(first_two)
    assert_generates_like(engine, reference)


def test_with_lora_nothing_is_taken(tmp_path):
    written("16 bits", tiny("qwen3"), tmp_path)
    engine, line = start(tmp_path, enable_lora=True)
    assert line.startswith("ffnkit takes nothing") and "LoRA" in line
    methods = [getattr(module, "quant_method", None) for module in model_of(engine).modules()]
    assert any(methods) and not any("ffnkit" in type(method).__module__ for method in methods)


def test_a_hook_on_a_fused_projection_is_called(tmp_path):
    reference = written("int4", tiny("qwen3", **WIDE), tmp_path)
    engine, _ = start(tmp_path)
    for model in (reference, model_of(engine)):
        model.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, inputs: (-inputs[0],))
    assert_generates_like(engine, reference)


@pytest.mark.parametrize("kind", ["16 bits", "int4", "fp8 rows"])
@pytest.mark.parametrize("model", ["qwen3", "qwen3_moe"])
@torch.inference_mode()
def test_padding_rows_do_not_reach_the_real_ones(model, kind, tmp_path):
    with torch.inference_mode(False):
        written(kind, tiny(model, **WIDE | (WIDE_EXPERTS if "moe" in model else {})), tmp_path)
        engine, _ = start(tmp_path)
    layer = model_of(engine).model.layers[0].mlp
    for rows in (4, 64):
        x = torch.randn(rows, 128, dtype=torch.float16, device=next(layer.parameters()).device)
        padded = x.clone()
        padded[rows - 2], padded[rows - 1] = torch.nan, torch.inf
        results = []
        for each in (x, padded):
            with set_forward_context(None, engine.llm_engine.vllm_config):
                results.append(layer(each)[:-2])
        assert torch.equal(*results)


@pytest.mark.parametrize("model", ["qwen3", "qwen3_moe"])
def test_batch_invariance_is_passed_on(model, tmp_path, monkeypatch):
    # vLLM's own attention and experts have no such mode on a CPU, so only the plug-in is told.
    monkeypatch.setattr("ffnkit._vllm.engine.envs", SimpleNamespace(VLLM_BATCH_INVARIANT=True))
    written("16 bits", tiny(model, hidden_size=512), tmp_path)
    engine, _ = start(tmp_path, dtype=EXACT)
    layer = model_of(engine).model.layers[0].mlp
    weight = next(layer.parameters())
    x, results = torch.randn(100, 512, dtype=weight.dtype, device=weight.device), []
    for rows in (1, 100):
        with torch.inference_mode(), set_forward_context(None, engine.llm_engine.vllm_config):
            results.append(layer(x[:rows])[0])
    assert torch.equal(*results)
