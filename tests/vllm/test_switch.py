"""The switch, the key of the compile cache, and a vLLM whose hooks differ."""

import os
import subprocess
import sys

import _ffnkit_vllm
import pytest
from checkpoints import tiny
from engines import assert_generates_like, logged, start
from ffnkit._vllm.onlookers import onlooker
from torch import nn
from vllm import envs
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.model_loader import base_loader
from writers import WIDE, WIDE_EXPERTS, written


@pytest.mark.parametrize("switch", ["", "0"])
def test_without_the_switch_nothing_is_imported(switch):
    program = """
import importlib.metadata, sys
(entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="ffnkit")
entry.load()()
assert not {"ffnkit", "torch", "vllm"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"FFNKIT_VLLM": switch}, check=True)


def test_another_value_is_named(monkeypatch):
    monkeypatch.setenv("FFNKIT_VLLM", "off")
    with logged() as lines:
        _ffnkit_vllm.register()
    assert "FFNKIT_VLLM: expected 0 or 1, got 'off'" in lines[0]


def test_another_hook_is_left_alone(monkeypatch):
    def process(model, config):
        raise AssertionError("nothing loads a model")

    monkeypatch.setattr(base_loader, "process_weights_after_loading", process)
    with logged() as lines:
        _ffnkit_vllm.register()
    assert base_loader.process_weights_after_loading is process
    assert "takes nothing" in lines[0] and "takes model, config" in lines[0]


def test_another_signature_of_a_method_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(LinearMethodBase, "apply", lambda self, layer, x, bias=None, scale=None: None)
    reference = written("16 bits", tiny("qwen3"), tmp_path)
    engine, line = start(tmp_path)
    assert "nothing. Left to vLLM" in line and "takes self, layer, x, bias, scale" in line
    assert_generates_like(engine, reference)


@pytest.mark.parametrize(("model", "kind"), [("llama", "16 bits"), ("llama", "awq"), ("qwen3_moe", "int4")])
def test_compiled(model, kind, tmp_path):
    sizes = WIDE | {"num_hidden_layers": 2} if model == "llama" else WIDE_EXPERTS  # with a norm between the layers
    reference = written(kind, tiny(model, **sizes), tmp_path)
    before = envs.compile_factors().get("FFNKIT_VLLM")
    engine, _ = start(tmp_path, enforce_eager=False)
    assert engine.llm_engine.vllm_config.compilation_config.mode
    assert envs.compile_factors()["FFNKIT_VLLM"] != before
    assert_generates_like(engine, reference)


class Curious(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.asked, self.read, self.passed, self.aliased = (nn.Linear(2, 2) for _ in range(5))
        self.called.weight.data.zero_()

    def forward(self, x):
        alias = self.aliased
        if self.asked is not None:
            x = self.called(x).to(self.asked.weight.dtype)
        return x @ self.read.weight + repr(self.passed) + alias.weight


def test_layers_that_a_model_looks_into_are_found():
    model = nn.Sequential(Curious())
    watched = {name for name, _ in model[0].named_children() if onlooker(model, [f"0.{name}"])}
    assert watched == {"read", "passed", "aliased"}
