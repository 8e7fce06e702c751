"""experts_implementation="ffnkit" and patch, on tiny random models with experts."""

import copy
import inspect
from unittest import mock

import ffnkit
import pytest
import torch
import transformers
from ffnkit._models import blocks, routers
from ffnkit._models import experts as plans
from ffnkit._models.install import TAKEOVER
from ffnkit._transformers import experts
from helpers import run_program
from packaging.version import Version
from test_patch import IDS, assert_close, logits, tiny
from torch import nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

CHOICES = {"num_experts_per_tok": 2}
MODELS = {
    "mixtral": {"num_local_experts": 6},
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 24, "norm_topk_prob": True},
    "olmoe": {"num_experts": 6},
    "granitemoe": {"num_local_experts": 6},
    "deepseek_v3": {
        "n_routed_experts": 12, "n_group": 3, "topk_group": 2, "moe_intermediate_size": 24, "first_k_dense_replace": 0,
        "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 32, "qk_nope_head_dim": 16, "v_head_dim": 16,
    },
    "gpt_oss": {"num_local_experts": 6, "swiglu_limit": 1.5},
}  # fmt: skip
IS_RECENT = Version(transformers.__version__) >= Version("5.27")  # older ones spell their routers in other ways
SOFTMAX_ROUTERS = ("mixtral", "qwen3_moe", "olmoe")


def eager(kind):
    model = tiny(kind, **MODELS[kind], **CHOICES)
    if not any(map(experts.are_experts, model.modules())):
        pytest.skip(f"this transformers gives {kind} experts of its own kind")
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(std=0.2)
    model.set_experts_implementation("eager")
    return model


def first(model, suffix):
    return next(module for module in model.modules() if type(module).__name__.lower().endswith(suffix))


@pytest.fixture
def moe_calls():
    with mock.patch.object(plans, "moe", wraps=plans.moe) as spy:
        yield spy


@pytest.fixture
def block_calls():
    with mock.patch.object(blocks, "moe_block", wraps=blocks.moe_block) as spy:
        yield spy


@pytest.mark.parametrize("kind", MODELS)
def test_models_match_eager(device, kind, moe_calls):
    model = eager(kind).to(device)
    expected = logits(model)
    model.set_experts_implementation("ffnkit")
    assert_close(logits(model), expected)
    assert moe_calls.call_count == 2
    assert moe_calls.call_args.args[1].data_ptr() == model.get_submodule(last_experts(model)).gate_up_proj.data_ptr()


def last_experts(model):
    return [name for name, module in model.named_modules() if hasattr(module, "gate_up_proj")][-1]


@pytest.mark.parametrize("kind", MODELS)
def test_patch_takes_them_and_leaves_the_config_alone(kind, moe_calls, block_calls):
    model = eager(kind)
    expected = logits(model)
    report = ffnkit.patch(model, linears=False)
    assert model.config._experts_implementation == "eager"
    assert_close(logits(copy.deepcopy(model)), expected)
    is_whole = "ffnkit.moe_block" in str(report)
    assert (block_calls.call_count, moe_calls.call_count) == ((2, 0) if is_whole else (0, 2))
    assert is_whole == (kind != "gpt_oss") or not IS_RECENT  # gpt-oss's block returns its scores too
    assert ffnkit.unpatch(model) == len(report.replaced)
    assert model.config._experts_implementation == "eager" and torch.equal(logits(model), expected)


def test_batch_invariant_reports_routers_that_stay_in_torch():
    block = first(eager("mixtral"), "moeblock")
    block.gate.__class__ = type("Overridden", (type(block.gate),), {"forward": lambda self, x: x @ self.weight.T.cos()})
    assert "not batch invariant" in ffnkit.patch(block, batch_invariant=True).skipped["gate"]


@torch.no_grad()
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_patched_experts_export(kind):
    model = eager(kind)
    model.config.use_cache = False
    expected = logits(model)
    ffnkit.patch(model)
    program = torch.export.export(model, (IDS,))
    assert program.graph_module.code.count("ops.ffnkit.moe") == 2
    assert_close(program.module()(IDS).logits, expected)


@pytest.mark.parametrize("kind", MODELS)
def test_route_matches_each_router(device, kind):
    router = first(eager(kind).to(device), "router")
    with torch.no_grad():
        outputs = router(torch.randn(50, 64, device=device))
    if not isinstance(outputs, tuple):
        pytest.skip("in this transformers, the router only gives logits")
    (ids,) = (t for t in outputs if not t.is_floating_point())
    weights, router_logits = sorted((t for t in outputs if t.is_floating_point()), key=lambda t: t.shape[-1])
    options = {"renormalize": getattr(router, "norm_topk_prob", True)}
    if kind == "deepseek_v3":
        bias, scale = router.e_score_correction_bias, router.routed_scaling_factor
        options |= {"scoring": "sigmoid", "bias": bias, "groups": 3, "top_groups": 2, "scale": scale}
    if kind in SOFTMAX_ROUTERS and (router_logits >= 0).all():  # some versions return the softmax
        router_logits = router_logits.log()
    our_weights, our_ids = ffnkit.route(router_logits, 2, **options)
    (ids, order), (our_ids, our_order) = ids.sort(), our_ids.sort()
    assert torch.equal(our_ids, ids)
    torch.testing.assert_close(our_weights.gather(1, our_order), weights.gather(1, order))


@pytest.fixture
def route_calls():
    with mock.patch.object(routers, "route", wraps=routers.route) as spy:
        yield spy


def assert_routes_as_before(router, x):
    torch.testing.assert_close(
        router(x), type(router).forward.__wrapped__(router, x) if TAKEOVER in vars(router) else router(x)
    )


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", SOFTMAX_ROUTERS)
def test_patch_takes_softmax_routers(device, kind, dtype, route_calls):
    router = first(eager(kind), "router")
    router.weight.copy_(torch.eye(6, 64))
    x = torch.rand(50, 64).argsort().to(device, dtype) / 16  # without ties, whose order torch leaves open
    assert "ffnkit.route" in ffnkit.patch(router.to(device, dtype)).replaced[""]
    assert_routes_as_before(router, x)
    assert_routes_as_before(router, x.view(5, 10, 64))
    router.top_k = 3
    assert_routes_as_before(router, x)
    assert route_calls.call_count == 3


def sharpened(self, x):
    scores = torch.nn.functional.linear(x.reshape(-1, self.hidden_dim), self.weight)
    return scores, *torch.topk(scores.float().softmax(-1).softmax(-1), self.top_k)


def over_tokens(self, x):
    scores = torch.nn.functional.linear(x.reshape(-1, self.hidden_dim), self.weight)
    return scores, *torch.topk(scores.float().softmax(0), self.top_k)


def divided_by_all(self, x):
    scores = torch.nn.functional.linear(x.reshape(-1, self.hidden_dim), self.weight)
    weights, ids = torch.topk(scores.float().softmax(-1), self.top_k)
    weights /= scores.sum(-1, keepdim=True)
    return scores, weights, ids


def usual(self, x):
    scores = torch.nn.functional.linear(x.reshape(-1, self.hidden_dim), self.weight)
    return scores, *torch.topk(scores.float().softmax(-1), self.top_k)


@torch.no_grad()
@pytest.mark.parametrize("forward", [usual, sharpened, over_tokens, divided_by_all])
def test_any_other_router_is_left_alone(forward, route_calls):
    router = first(eager("mixtral"), "router")
    router.__class__ = type("Overridden", (type(router),), {"forward": forward})
    ffnkit.patch(router)
    assert_routes_as_before(router, torch.randn(9, 64))
    assert route_calls.called == (forward is usual)


@torch.no_grad()
def test_a_patched_model_still_reports_its_router_logits():
    model = eager("qwen3_moe")
    expected = model(IDS, output_router_logits=True).router_logits
    ffnkit.patch(model)
    torch.testing.assert_close(model(IDS, output_router_logits=True).router_logits, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def children_called():
    with mock.patch.object(routers.Router, "run", autospec=True, side_effect=routers.Router.run) as spy:
        yield spy


@torch.no_grad()
def assert_like_its_class(block):
    x = torch.randn(3, 5, 64, device=block.gate.weight.device)
    torch.manual_seed(0)
    result = block(x.clone())
    torch.manual_seed(0)
    assert_close(result, inspect.unwrap(type(block).forward)(block, x))


@pytest.mark.parametrize("kind", SOFTMAX_ROUTERS)
def test_patch_joins_a_router_and_its_experts(device, kind, children_called, moe_calls, block_calls):
    block = first(eager(kind), "moeblock").to(device)
    assert list(ffnkit.patch(block).replaced) == ["", *(name for name, _ in block.named_children())]
    assert_like_its_class(block)
    assert (children_called.call_count, moe_calls.call_count, block_calls.call_count) == (1, 1, 1)
    assert ffnkit.unpatch(block) == 3 and TAKEOVER not in vars(block)


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.gate.register_forward_hook(lambda _, __, out: (out[0], 2 * out[1], out[2])),
        lambda block: block.experts.register_forward_hook(lambda _, __, out: out + 1),
        lambda block: setattr(block.experts, "forward", lambda x, ids, weights: x),
        lambda block: setattr(block.experts, "__class__", type("Other", (nn.Module,), {"forward": lambda _, x, *r: x})),
        lambda block: setattr(block.experts, "act_fn", nn.Tanh()),
        lambda block: setattr(block.train(), "jitter_noise", 0.5),
    ],
    ids=["router's hook", "experts' hook", "experts' forward", "experts' class", "activation", "training"],
)
def test_a_joined_block_respects_later_changes(change):
    block = first(eager("mixtral"), "moeblock")
    report = ffnkit.patch(block)
    change(block)
    assert_like_its_class(block)
    assert not report.calls[""] and sum(report.fallbacks[""].values()) == 1


def with_residual(self, x):
    rows = x.view(-1, x.shape[-1])
    _, weights, ids = self.gate(rows)
    return (self.experts(rows, ids, weights) + rows).reshape(*x.shape)


def with_logits_as_weights(self, x):
    rows = x.view(-1, x.shape[-1])
    weights, _, ids = self.gate(rows)
    return self.experts(rows, ids, weights).reshape(*x.shape)


def other_for_one_token(self, x):
    rows = x.view(-1, x.shape[-1])
    _, weights, ids = self.gate(rows)
    return x if x.shape[1] == 1 else self.experts(rows, ids, weights).reshape(*x.shape)


def plain(self, x):
    rows = x.view(-1, x.shape[-1])
    _, weights, ids = self.gate(rows)
    return self.experts(rows, ids, weights).reshape(*x.shape)


@pytest.mark.parametrize("forward", [plain, with_residual, with_logits_as_weights, other_for_one_token])
def test_other_blocks_are_taken_only_if_they_match(forward):
    block = first(eager("mixtral"), "moeblock")
    block.__class__ = type("Overridden", (type(block),), {"forward": forward})
    ffnkit.patch(block)
    assert (TAKEOVER in vars(block)) == (forward in (plain, with_residual))
    if forward is not with_logits_as_weights:
        assert_like_its_class(block.eval())


def inputs(count=6):
    weights, ids = torch.rand(9, count).topk(2)
    return 3 * torch.randn(9, 64), ids, weights


def with_gate(gate, **settings):
    module = first(eager("mixtral"), "experts")
    module.__class__ = type("Overridden", (type(module),), {"_apply_gate": gate})
    module.config._experts_implementation = "ffnkit"
    for name, value in settings.items():
        setattr(module, name, value)
    return module


def gate_of(model_type):
    source = pytest.importorskip(f"transformers.models.{model_type}.modeling_{model_type}")
    return next(
        vars(c)["_apply_gate"] for name, c in vars(source).items() if name.endswith("Experts") and isinstance(c, type)
    )


@torch.no_grad()
def assert_like_transformers(module):
    arguments = inputs()
    assert_close(module(*arguments), ALL_EXPERTS_FUNCTIONS["batched_mm"](module, *arguments))


@pytest.mark.parametrize(
    "model_type", ["gpt_oss", "openai_privacy_filter", "minimax_m3_vl", "deepseek_v4", "glm5_next", "hy_v4", "step3p7"]
)
def test_overridden_gates_are_understood(model_type, moe_calls):
    module = with_gate(gate_of(model_type), limit=0.7, swiglu_limit=0.7, alpha=1.3, swiglu_alpha=1.3)
    assert_like_transformers(module)
    module.limit = module.swiglu_limit = 1.9
    assert_like_transformers(module)
    assert moe_calls.call_count == 2


def doubled(self, both):
    gate, up = both.chunk(2, dim=-1)
    return self.act_fn(gate) * up * 2


def swapped(self, both):
    up, gate = both.chunk(2, dim=-1)
    return self.act_fn(gate) * up


def lopsided(self, both):
    gate, up = both.chunk(2, dim=-1)
    return self.act_fn(gate) * up.clamp(min=-1, max=2)


def normalised(self, both):
    gate, up = both.chunk(2, dim=-1)
    return self.act_fn(gate) * up / up.norm(dim=-1, keepdim=True)


def test_a_gate_with_its_halves_swapped(moe_calls):
    assert_like_transformers(with_gate(swapped))
    assert moe_calls.called


@pytest.mark.parametrize("gate", [doubled, lopsided, normalised])
def test_an_unknown_gate_falls_back(gate, moe_calls):
    module = with_gate(gate)
    with pytest.warns(UserWarning, match="ffnkit leaves Overridden to transformers: its gate"):
        assert_like_transformers(module)
    assert "its gate" in ffnkit.patch(module).skipped[""]
    assert not moe_calls.called


@pytest.mark.filterwarnings("ignore:ffnkit leaves")
@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "act_fn", nn.Tanh()),
        lambda module: module.act_fn.register_forward_hook(lambda _, __, out: out + 1),
        lambda module: setattr(module, "_apply_gate", lambda both: both.chunk(2, -1)[0]),
        lambda module: nn.utils.parametrize.register_parametrization(module, "down_proj", nn.Tanh()),
    ],
    ids=["activation", "hook", "instance's gate", "parametrized"],
)
def test_later_changes_are_respected(change):
    module = first(eager("mixtral"), "experts")
    module.config._experts_implementation = "batched_mm"  # Mixtral's eager forward does not call _apply_gate
    report = ffnkit.patch(module)
    assert_like_transformers(module)
    change(module)
    assert_like_transformers(module)
    assert report.calls == {"": 1} and sum(report.fallbacks[""].values()) == 1


def test_an_eager_model_falls_back_to_its_own_forward():
    model = eager("mixtral").double()  # which grouped_mm would refuse
    expected = logits(model)
    ffnkit.patch(model.float())
    assert_close(logits(model.double()), expected)


def test_gradients_come_from_transformers():
    model = eager("mixtral")
    gradients, reports = [], []
    for _ in range(2):
        model.zero_grad()
        model(IDS, labels=IDS).loss.backward()
        gradients.append(first(model, "experts").down_proj.grad)
        reports.append(ffnkit.patch(model))
    assert_close(*gradients)
    assert not any(reports[0].calls.values()) and "it needs a gradient" in str(reports[0])


@torch.no_grad()
def test_another_ranks_slots_are_skipped(device):
    module = first(eager("mixtral"), "experts").to(device)
    x, ids, weights = (t.to(device) for t in inputs())
    ids[0], ids[1, 0], weights[0], weights[1, 0] = 6, 6, 0, 0
    expected = module(x, ids.clamp(max=5), weights)
    ffnkit.patch(module)
    assert_close(module(x, ids, weights), expected)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_compiles_whole_and_notices_a_new_limit(kind):
    module, arguments = first(eager(kind), "experts"), inputs()
    module.config._experts_implementation = "ffnkit"
    graphs = []
    torch.compiler.reset()
    function = torch.compile(module, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    with torch.no_grad():
        for module.limit in (1.5, 0.5, 0.25):
            assert_close(function(*arguments), ALL_EXPERTS_FUNCTIONS["batched_mm"](module, *arguments))
    assert all("ffnkit.moe" in graph for graph in graphs)


def test_generate_with_a_static_cache_under_compile(device):
    model, prompt = eager("qwen3_moe").to(device), IDS[:1].to(device)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    expected = model.generate(prompt, **options)
    ffnkit.patch(model)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert torch.equal(model.generate(prompt, cache_implementation="static", disable_compile=True, **options), expected)


@pytest.mark.parametrize("imports", ["ffnkit, transformers", "transformers.integrations.moe, ffnkit"])
def test_from_pretrained_in_either_order_of_import(tmp_path, imports):
    model = eager("mixtral")
    ffnkit.patch(model)
    model.save_pretrained(tmp_path)
    assert "ffnkit" not in (tmp_path / "config.json").read_text()
    program = f"""import {imports}
model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r}, experts_implementation="ffnkit")
print(model.config._experts_implementation)"""
    assert run_program(program) == ["ffnkit"]


def test_a_patched_model_unpickles_and_its_exported_program_loads_in_a_new_process(tmp_path):
    model = eager("gpt_oss").requires_grad_(False)
    model.config.use_cache = False
    ffnkit.patch(model)
    torch.save((model, IDS, logits(model)), tmp_path / "model.pt")
    program = """import sys, torch
model, ids, expected = torch.load(sys.argv[1], weights_only=False)
print(torch.equal(model(ids).logits, expected))"""
    assert run_program(program, tmp_path / "model.pt") == ["True"]

    torch.export.save(torch.export.export(first(model, "experts"), inputs()), tmp_path / "experts.pt2")
    program = "import ffnkit, sys, torch; print('ffnkit.moe' in torch.export.load(sys.argv[1]).graph_module.code)"
    assert run_program(program, tmp_path / "experts.pt2") == ["True"]


@pytest.mark.parametrize("kind", MODELS)
def test_hooks_that_only_watch_change_no_bit(device, kind):
    model, seen = eager(kind).to(device, torch.bfloat16), []
    ffnkit.patch(model)
    expected = logits(model)
    for name, module in model.named_modules():
        if "mlp." in name or "moe." in name:
            module.register_forward_hook(lambda module, *_: seen.append(module))
            assert torch.equal(logits(model), expected), name
    assert seen


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:ffnkit leaves")
def test_experts_that_ask_for_float32_arithmetic_keep_it():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_local_experts": 6, "num_hidden_layers": 1}
    config = transformers.OpenAIPrivacyFilterConfig(vocab_size=50, pad_token_id=0, eos_token_id=1, **sizes)
    module = first(transformers.AutoModel.from_config(config).eval(), "experts")
    x, ids, weights = inputs()
    report = ffnkit.patch(module)
    module(x, ids, weights)
    assert report.calls == {"": 1}
    arguments = x.bfloat16(), ids, weights
    expected = type(module).forward.__wrapped__(module.bfloat16(), *arguments)
    assert torch.equal(module(*arguments), expected) and "float32 arithmetic" in str(report)
    assert "float32 arithmetic" in ffnkit.patch(module).skipped[""]
    module.config._experts_implementation = "ffnkit"
    assert torch.equal(module(*arguments), expected)


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("float8", lambda module: module.to(torch.float8_e4m3fn)),
        ("5000 experts", lambda module: setattr(module.down_proj, "data", torch.ones(5000, 64, 1))),
        ("another library implements", lambda module: setattr(module.config, "_experts_implementation", "theirs")),
    ],
)
def test_experts_that_ffnkit_cannot_run_are_not_reported_as_replaced(reason, change):
    module = first(eager("mixtral"), "experts")
    change(module)
    report = ffnkit.patch(module)
    assert not report.replaced and reason in report.skipped[""]


def test_patching_takes_linear_time():
    block, visits = first(eager("mixtral"), "moeblock"), []
    for count in (10, 40):
        model = nn.ModuleList(copy.deepcopy(block) for _ in range(count))
        with mock.patch.object(nn.Module, "named_modules", autospec=True, side_effect=nn.Module.named_modules) as spy:
            ffnkit.patch(model)
        visits.append(spy.call_count)
    assert visits[1] <= 4 * visits[0]
