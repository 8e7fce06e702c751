"""A patched model under other tools, which must find it as they would the stock one."""

import copy
import functools
import gc
import inspect
import pickle
import weakref
from unittest import mock

import accelerate
import ffnkit
import pytest
import torch
import torch.nn.functional as F
from test_patch import IDS, assert_close, logits, tiny, tiny_t5
from test_patch_experts import eager
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaMLP

MODELS = pytest.mark.parametrize("make", [tiny, lambda: eager("qwen3_moe")], ids=["dense", "experts"])


def layer_and_input():
    return tiny().requires_grad_(False).model.layers[0].mlp, torch.randn(3, 64)


def doubled(function):
    return functools.wraps(function)(lambda *arguments, **keywords: 2 * function(*arguments, **keywords))


OWNERS = {
    "layer's class": lambda layer: (LlamaMLP, "forward"),
    "layer's type": lambda layer: (type(layer), "forward"),
    "layer": lambda layer: (layer, "forward"),
    "nn.Linear": lambda layer: (nn.Linear, "forward"),
    "child": lambda layer: (layer.up_proj, "forward"),
    "activation's class": lambda layer: (type(layer.act_fn), "forward"),
    "activation": lambda layer: (layer.act_fn, "forward"),
    "F.linear": lambda layer: (F, "linear"),
    "F.silu": lambda layer: (F, "silu"),
}


@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize("owner", OWNERS)
def test_a_forward_that_another_library_replaces_is_run(owner, patched_first):
    def replacing():
        target, name = OWNERS[owner](layer)
        return mock.patch.object(target, name, doubled(getattr(target, name)))

    layer, x = layer_and_input()
    stock = layer(x)
    with replacing():
        expected = layer(x)
    if patched_first:
        ffnkit.patch(layer)
    with replacing():
        if not patched_first:
            ffnkit.patch(layer)
        assert_close(layer(x), expected)
    assert_close(layer(x), stock)


class DoublingFunctions(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        return (doubled(function) if function is F.linear else function)(*arguments, **keywords or {})


class DoublingOperators(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        return 2 * result if function is torch.ops.aten.silu.default else result


@pytest.mark.parametrize(
    ("mode", "compiled"), [(DoublingFunctions, False), (DoublingFunctions, True), (DoublingOperators, False)]
)
def test_modes_see_the_original_operations(mode, compiled):
    layer, x = layer_and_input()
    stock = copy.deepcopy(layer)
    report = ffnkit.patch(layer)
    torch.compiler.reset()
    stock, function = (torch.compile(m, backend="eager", fullgraph=True) if compiled else m for m in (stock, layer))
    with mode():
        expected = stock(x)
    assert not torch.allclose(function(x), expected)
    with mode():
        assert_close(function(x), expected)
    assert mode.__name__ in str(report)


@MODELS
def test_a_default_device_and_the_profiler_leave_it_on_ffnkit_and_flops_are_stocks(make):
    def count_flops():
        with FlopCounterMode(display=False) as counter:
            logits(model)
        return counter.get_flop_counts()

    model = make().requires_grad_(False)
    flops, report = count_flops(), ffnkit.patch(model)
    with torch.device("cpu"), torch.profiler.profile() as profile:
        logits(model)
    assert not report.fallbacks and any(event.name.startswith("ffnkit::m") for event in profile.events())
    assert count_flops() == flops


@pytest.mark.parametrize("child", ["gate_proj", "act_fn", "down_proj", None])
def test_a_hook_that_only_watches_is_called_once_and_changes_no_bit(device, child):
    layer, x = (each.to(device, torch.bfloat16) for each in layer_and_input())
    x[0] = torch.nan
    stock, seen = layer(x)[1:], []
    ffnkit.patch(layer)
    expected = layer(x)[1:]
    register = getattr(layer, child).register_forward_hook if child else nn.modules.module.register_module_forward_hook
    with register(lambda module, *_: seen.append(module)):
        assert torch.equal(layer(x)[1:], expected) and not torch.equal(expected, stock)
    assert len(seen) == (1 if child else 5)


def test_a_hook_that_edits_in_place_takes_effect():
    layer, x = layer_and_input()
    ffnkit.patch(layer)
    layer.up_proj.register_forward_hook(lambda _, __, result: result.data.mul_(2) is None or None)
    assert torch.equal(layer(x), LlamaMLP.forward(layer, x))


@pytest.mark.parametrize("make_copy", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_a_shallow_copy_runs_its_own_weights(make_copy):
    layer, x = layer_and_input()
    report = ffnkit.patch(layer)
    replica, down = make_copy(layer), layer.down_proj._replicate_for_data_parallel()
    down.weight, down.bias = 2 * layer.down_proj.weight, None
    replica._modules = layer._modules | {"down_proj": down}
    assert_close(replica(x), 2 * layer(x))
    assert not report.fallbacks


@MODELS
def test_no_other_model_changes_and_a_deleted_one_is_freed_at_once(make):
    model = make().bfloat16()
    other = type(model)(model.config).bfloat16().eval()
    expected = logits(other)
    report = ffnkit.patch(model, linears=True)
    assert torch.equal(logits(other), expected) and not any(report.calls.values())
    logits(model)
    weights = [weakref.ref(parameter) for parameter in model.parameters()]
    gc.collect()
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def traces_of_ffnkit(model):
    values = [value for module in model.modules() for value in (*vars(module).values(), type(module).forward)]
    functions = [getattr(value, "__func__", value) for value in values]
    return [f for f in functions if "ffnkit" in getattr(f, "__globals__", {}).get("__name__", type(f).__module__)]


@MODELS
@pytest.mark.parametrize("patched_first", [False, True])
def test_under_accelerates_hooks(device, make, patched_first):
    model = make().to(device, torch.bfloat16)
    stock, place = logits(model), 0 if device == "cuda" else "cpu"
    report = ffnkit.patch(model) if patched_first else None
    accelerate.dispatch_model(model, {"model": place, "lm_head": place}, force_hooks=True)
    report = report or ffnkit.patch(model)
    assert not torch.equal(logits(model), stock)
    assert set(report.calls.values()) == {1} and not report.fallbacks and not report.skipped
    ffnkit.unpatch(model)
    assert torch.equal(logits(model), stock) and not traces_of_ffnkit(model)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert ffnkit.patch(model).replaced == report.replaced


def test_offloaded_layers_are_left_to_accelerate():
    model = tiny()
    stock, report = logits(model), ffnkit.patch(model, linears=False)
    accelerate.cpu_offload(model, execution_device="cpu")
    with torch.no_grad():
        assert torch.equal(model(IDS).logits, stock) and "as offloading does" in str(report)
    assert not ffnkit.patch(model, linears=False).replaced


@MODELS
def test_training_agrees_with_and_without_gradients(make):
    model = make().bfloat16().train()
    stock = logits(model)
    ffnkit.patch(model, linears=True)
    assert torch.equal(logits(model), stock) and torch.equal(model(IDS).logits.float(), stock)


def test_signature_names_and_exact_classes_are_stocks():
    model = tiny()
    layer, text = model.model.layers[0].mlp, repr(model)
    signature = inspect.signature(layer.forward)
    ffnkit.patch(model, linears=True)
    assert inspect.signature(layer.forward) == signature and repr(model) == text
    assert isinstance(layer, LlamaMLP) and type(model.lm_head) in {nn.Linear}
    assert pickle.loads(pickle.dumps(type(layer))) is type(layer)
    ffnkit.unpatch(model)
    assert type(layer) is LlamaMLP and type(model.lm_head) is nn.Linear


def test_fx_and_vmap_get_the_original_forward():
    layer, x = layer_and_input()
    code, expected = torch.fx.symbolic_trace(nn.Sequential(layer)).code, torch.vmap(layer)(x)
    ffnkit.patch(layer)
    assert torch.fx.symbolic_trace(nn.Sequential(layer)).code == code
    assert torch.equal(torch.vmap(layer)(x), expected)


@pytest.mark.parametrize("make", [tiny, lambda: eager("qwen3_moe"), lambda: eager("gpt_oss")])
@pytest.mark.parametrize("training", [False, True])
def test_layers_compiled_one_by_one_share_a_graph(make, training):
    model, graphs = make().requires_grad_(False).train(training), []
    report = ffnkit.patch(model)
    torch.compiler.reset()

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    for layer in model.model.layers:
        layer.mlp.compile(backend=backend, fullgraph=not training)
    logits(model)
    compiled = len(graphs)
    logits(model)
    assert len(graphs) == compiled and ("training mode" in str(report)) == training
    assert training or (compiled == 1 and "ops.ffnkit.m" in graphs[0])


def test_a_compiled_copy_runs_on_ffnkit_and_notices_a_replaced_forward():
    layer, x = layer_and_input()
    expected, graphs = layer(x), []
    ffnkit.patch(layer)
    torch.compiler.reset()
    function = torch.compile(copy.deepcopy(layer), fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)
    assert_close(function(x), expected)
    with mock.patch.object(type(layer.act_fn), "forward", lambda self, x: x.tanh()):
        assert_close(function(x), LlamaMLP.forward(layer, x))
    assert ["ffnkit" in graph for graph in graphs] == [True, False]


def test_an_exported_layer_has_a_dynamic_length_and_gradients():
    layer, x = tiny().model.layers[0].mlp, torch.randn(4, 64)
    gradient = torch.autograd.grad(layer(x).sum(), layer.up_proj.weight)
    ffnkit.patch(layer)
    with torch.no_grad():
        program = torch.export.export(layer, (x,), dynamic_shapes={"x": {0: torch.export.Dim("rows")}})
    module = program.module()
    assert "ops.ffnkit.mlp" in program.run_decompositions().graph_module.code
    assert_close(module(x[:3]), layer(x[:3]))
    assert_close(torch.autograd.grad(module(x).sum(), module.up_proj.weight), gradient)


def as_buffer(layer):
    bias = layer.bias.detach() + 1
    del layer.bias
    layer.register_buffer("bias", bias)


@torch.no_grad()
@pytest.mark.parametrize(
    "move", [as_buffer, lambda layer: parametrize.register_parametrization(layer, "bias", nn.Tanh())]
)
def test_a_bias_that_is_no_parameter_is_not_dropped(move):
    layer, x = nn.Linear(8, 4).eval(), torch.randn(2, 8)
    ffnkit.patch(layer, linears=True)
    move(layer)
    assert_close(layer(x), F.linear(x, layer.weight, layer.bias))
    ffnkit.unpatch(layer)
    if parametrize.is_parametrized(layer):
        parametrize.remove_parametrizations(layer, "bias")
    assert b"ffnkit" not in pickle.dumps(layer)


@torch.no_grad()
@pytest.mark.parametrize("replaced", ["experts' type", "router's type", "implementation", "F.linear"])
def test_what_another_library_replaces_in_an_expert_block_is_run(replaced):
    def replacing():
        if replaced == "implementation":
            block.experts.config._experts_implementation = "batched_mm"
            return mock.patch.dict(
                ALL_EXPERTS_FUNCTIONS._local_mapping, batched_mm=doubled(ALL_EXPERTS_FUNCTIONS["batched_mm"])
            )
        if replaced == "F.linear":
            return mock.patch.object(F, "linear", doubled(F.linear))
        cls = type(block.experts if replaced == "experts' type" else block.gate)
        forward = cls.forward
        return mock.patch.object(cls, "forward", lambda self, x, *others: forward(self, 2 * x, *others))

    block, x = eager("qwen3_moe").model.layers[0].mlp, torch.randn(1, 5, 64)
    with replacing():
        expected = block(x)
    ffnkit.patch(block)
    block(x)
    with replacing():
        assert_close(block(x), expected)


def test_a_model_with_dropout_can_be_patched_before_it_leaves_training():
    model = tiny_t5().train()
    report = ffnkit.patch(model, linears=False)
    logits(model.eval())
    assert list(report.calls.values()) == [1] * 4 and not report.fallbacks


@torch.no_grad()
def test_a_class_with_a_registry_and_its_own_reduce_and_a_later_subclass():
    registry = []

    class Registered(LlamaMLP):
        def __init_subclass__(cls):
            registry.append(cls)

        def __reduce__(self):
            return LlamaMLP, (self.config,)

    layer, x = Registered(tiny().config).eval(), torch.randn(2, 64)
    report = ffnkit.patch(layer)
    assert not registry and type(copy.copy(layer)) is LlamaMLP
    layer.__class__ = type("Sharded", (type(layer),), {})  # as FSDP does
    layer.act_fn = nn.GELU()
    assert_close(layer(x), LlamaMLP.forward(layer, x))
    assert report.calls == {"": 1}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no JIT")
def test_torchscript():
    layer, x = tiny().model.layers[0].mlp, torch.randn(2, 64)
    model = nn.Sequential(layer, nn.Linear(64, 64), torch.jit.script(nn.LayerNorm(64))).eval()
    expected = model(x)
    assert list(ffnkit.patch(model, linears=True).replaced) == ["0", "1"]
    assert_close(torch.jit.trace(model, x)(x), expected)
    assert_close(torch.jit.script(model[1])(x), model[1](x))


def test_exported_experts_compile_with_gradients_on():
    block, x = eager("qwen3_moe").model.layers[0].mlp, torch.randn(1, 5, 64)
    ffnkit.patch(block)
    with torch.no_grad():
        program = torch.export.export(block, (x,))
    torch.compiler.reset()
    assert_close(torch.compile(program.module(), fullgraph=True, backend="aot_eager")(x), block(x))
