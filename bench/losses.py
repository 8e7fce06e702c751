"""The cases in which ffnkit is known to lose, as eager PyTorch's time over ffnkit's. Usage: losses.py [cpu | cuda]"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import ffnkit
import torch
import torch.nn.functional as F
from measure import microseconds
from torch import Tensor

Case = tuple[Callable[[], Any], Callable[[], Any]]  # ffnkit's call and PyTorch's
BFLOAT16, FLOAT32 = torch.bfloat16, torch.float32


def matrix(rows: int, columns: int, dtype: torch.dtype = BFLOAT16, offset: int = 0) -> Tensor:
    elements = torch.randn(offset + rows * columns).mul_(columns**-0.5).to(dtype)
    return elements[offset:].view(rows, columns)


def linear(m: int, n: int, k: int, dtype: torch.dtype = BFLOAT16, biased: bool = False, offset: int = 0) -> Case:
    x, weight = matrix(m, k, dtype), matrix(n, k, dtype, offset)
    bias = matrix(1, n, dtype)[0] if biased else None
    return lambda: ffnkit.linear(x, weight, bias), lambda: F.linear(x, weight, bias)


def mlp(m: int, n: int, k: int, dtype: torch.dtype = BFLOAT16) -> Case:
    x, gate, up, down = matrix(m, k, dtype), matrix(n, k, dtype), matrix(n, k, dtype), matrix(k, n, dtype)
    return lambda: ffnkit.mlp(x, gate, up, down), lambda: (F.silu(x @ gate.T) * (x @ up.T)) @ down.T


def route(m: int, experts: int, top_k: int) -> Case:
    logits = matrix(m, experts, FLOAT32)
    return lambda: ffnkit.route(logits, top_k), lambda: logits.softmax(-1).topk(top_k)


def gpu_cases() -> Iterator[tuple[str, Case]]:
    yield "linear 4096 x 4096 with a bias, 400 tokens", linear(400, 4096, 4096, biased=True)
    yield "mlp 2048 x 8192, float32, 33 tokens", mlp(33, 8192, 2048, FLOAT32)
    yield "linear 256 x 7168, float32, 64 tokens", linear(64, 256, 7168, FLOAT32)
    yield "mlp 2048 x 5460, 64 tokens", mlp(64, 5460, 2048)
    yield "linear 4096 x 4096, 2 bytes off alignment, 64 tokens", linear(64, 4096, 4096, offset=1)
    yield "linear 64 x 262144, 64 tokens", linear(64, 64, 262144)
    yield "linear 512 x 2048, 129 tokens", linear(129, 512, 2048)
    yield "route, 4096 experts, top 64, 64 tokens", route(64, 4096, 64)


def cpu_cases() -> Iterator[tuple[str, Case]]:
    yield "linear 65536 x 16, float32, 1 token", linear(1, 65536, 16, FLOAT32)


def main(device: str) -> None:
    def time(call: Callable[[], Any]) -> float:
        return microseconds(lambda _: call(), 8, device, seconds=0.5)

    with torch.device(device):
        cases = list(cpu_cases() if device == "cpu" else gpu_cases())
    for name, calls in cases:
        ours, theirs = map(time, calls)
        print(f"{name}: {ours:.1f} us, {theirs / ours:.2f} against PyTorch", flush=True)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cpu")
