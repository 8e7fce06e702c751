"""vLLM as it is deployed: with two ranks, and as a server."""

import contextlib
import copy
import os
import socket
import subprocess
import sys
import time

import httpx
import pytest
import torch
import transformers
from checkpoints import tiny
from engines import assert_generates_like, start
from writers import WIDE, WIDE_EXPERTS, written

pytestmark = pytest.mark.processes


def count_fused(model):
    return sum(bool({"_ffnkit_takeover", "_forward_impl"} & vars(module).keys()) for module in model.modules())


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="one GPU")
@pytest.mark.parametrize(
    ("model", "kind", "whole_experts"),
    [("llama", "awq", False), ("qwen3_moe", "int4", False), ("qwen3_moe", "fp8 tensors", True)],
)
def test_two_ranks(model, kind, whole_experts, tmp_path):
    sizes = {**WIDE, "mlp_bias": True, "attention_bias": True} if model == "llama" else WIDE_EXPERTS
    reference = written(kind, tiny(model, **sizes), tmp_path)
    engine, _ = start(tmp_path, tensor_parallel_size=2, enable_expert_parallel=whole_experts)
    try:
        assert_generates_like(engine, reference)
        assert engine.apply_model(count_fused) == [1, 1]
    finally:
        engine.llm_engine.engine_core.shutdown()


COMPILING = """
import sys, transformers
from engines import assert_generates_like, operations_dispatched_by, operations_of, runs_a_norm, start
engine, _ = start(sys.argv[1], enforce_eager=False)
assert_generates_like(engine, transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]))
print("It ran", sorted(operations_of(engine)), "with a norm:", runs_a_norm(engine))
print("It dispatched", operations_dispatched_by(engine))
"""


def test_the_compile_cache_follows_the_switch(tmp_path):
    tiny("qwen3", **WIDE).save_pretrained(tmp_path / "model")
    settings = {"VLLM_CACHE_ROOT": str(tmp_path), "VLLM_USE_AOT_COMPILE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    settings |= {"VLLM_CPU_CI_ENV": "0", "COMPILE_AS_ON_A_GPU": "1"}
    for switch, is_cached in (("0", False), ("1", False), ("0", True), ("1", True)):
        command = [sys.executable, "-c", COMPILING, tmp_path / "model"]
        run = subprocess.run(
            command, env=os.environ | settings | {"FFNKIT_VLLM": switch}, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stderr
        assert f"It ran {['linear', 'mlp'] if switch == '1' else []} with a norm: {switch == '1'}" in run.stdout
        assert "It dispatched []" in run.stdout
        assert ("Directly load AOT compilation" in run.stdout) == is_cached


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The river rises in the mountains, and flows north for a thousand miles. The capital of France is"


@contextlib.contextmanager
def serving(folder, log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --dtype bfloat16 --max-model-len 64 --max-num-seqs 2 --enforce-eager"
    options += " --kv-cache-memory-bytes 67108864 --gpu-memory-utilization 0.05 --max-num-batched-tokens 64"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, *options.split()]
    with (
        log.open("w") as output,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=200) as client,
    ):
        server = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + 400
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield client
        finally:
            server.terminate()
            server.wait()


@torch.no_grad()
def scores_of(model, tokens):
    scores = model(torch.tensor([tokens[:-1]])).logits[0].float().log_softmax(-1)
    return scores[range(len(scores)), tokens[1:]]


def served_error(folder, reference, tokens):
    """Of the log-probabilities of the prompt, and of one more token."""
    with serving(folder, folder / "log") as client:
        request = {"prompt": tokens, "max_tokens": 1, "temperature": 0, "echo": True, "logprobs": 0}
        answer = client.post("/v1/completions", json=request | {"return_tokens_as_token_ids": True})
    (choice,) = answer.raise_for_status().json()["choices"]
    last = int(choice["logprobs"]["tokens"][-1].removeprefix("token_id:"))
    return error_of(torch.tensor(choice["logprobs"]["token_logprobs"][1:]), reference, [*tokens, last])


def error_of(scores, reference, tokens):
    return float((scores - scores_of(reference, tokens)).square().mean().sqrt())


@pytest.mark.checkpoint
@pytest.mark.parametrize(("kind", "words"), [("16 bits", "MLP"), ("int4", "MLP in int4"), ("fp8 rows", "MLP in fp8")])
def test_smollm2_over_http(kind, words, tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    reference = written(kind, transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32), tmp_path)
    tokenizer.save_pretrained(tmp_path)
    tokens = tokenizer(TEXT).input_ids
    ours = served_error(tmp_path, reference, tokens)
    assert f"30 × {words}" in (tmp_path / "log").read_text()

    if torch.cuda.is_available():
        monkeypatch.setenv("FFNKIT_VLLM", "0")
        stock = served_error(tmp_path, reference, tokens)
    else:  # where vLLM has no quantised kernels
        stock = error_of(scores_of(copy.deepcopy(reference).bfloat16(), tokens), reference, tokens)
    print(f"error: {ours:.4f}, and {stock:.4f} without ffnkit")
    assert ours < 1.5 * stock
