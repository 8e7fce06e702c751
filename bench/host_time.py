"""The time that the host spends in one call, on a layer so small that its arithmetic does not count."""

import time
from collections.abc import Callable

import ffnkit
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP


def microseconds(call: Callable[[], object], device: str) -> float:
    samples = []
    for _ in range(200):
        if device == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(50):  # too few to fill the GPU's queue
            call()
        samples.append((time.perf_counter() - start) / 50 * 1e6)
    return sorted(samples)[len(samples) // 2]


def measure(device: str, size: int, tokens: int) -> None:
    config = LlamaConfig(hidden_size=size, intermediate_size=size, num_attention_heads=1)
    module = LlamaMLP(config).to(device, torch.bfloat16).eval()
    weights = (module.gate_proj.weight, module.up_proj.weight, module.down_proj.weight)
    x, out = torch.randn(2, tokens, size, device=device, dtype=torch.bfloat16)
    times = {
        "mlp with out=": microseconds(lambda: ffnkit.mlp(x, *weights, out=out), device),
        "mlp": microseconds(lambda: ffnkit.mlp(x, *weights), device),
        "LlamaMLP": microseconds(lambda: module(x), device),
    }
    ffnkit.patch(module)
    times["patched LlamaMLP"] = microseconds(lambda: module(x), device)
    print(f"{device}, {tokens} x {size}: " + ", ".join(f"{name} {value:.1f} us" for name, value in times.items()))


with torch.no_grad():
    measure("cpu", 16, 1)
    if torch.cuda.is_available():
        measure("cuda", 256, 1)
        measure("cuda", 256, 64)
