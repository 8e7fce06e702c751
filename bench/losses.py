"""The cases in which ffnkit is known to lose, as eager PyTorch's time over ffnkit's. Usage: losses.py [cpu | cuda]"""

import sys
from collections.abc import Iterator

import ffnkit
import torch
import torch.nn.functional as F
from measure import COLD_BYTES, Call, microseconds
from torch import Tensor

Case = tuple[Call, Call, int]  # ffnkit's call, PyTorch's, and how many calls use every copy of the weights
BFLOAT16, FLOAT32 = torch.bfloat16, torch.float32


def matrix(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(rows, columns).mul_(columns**-0.5).to(dtype)


def copies(*weights: Tensor) -> list[list[Tensor]]:
    count = int(COLD_BYTES / sum(weight.nbytes for weight in weights)) + 1
    return [[weight.clone() for weight in weights] for _ in range(count)]


def linear(m: int, n: int, k: int, dtype: torch.dtype = BFLOAT16, biased: bool = False) -> Case:
    x, layers = matrix(m, k, dtype), copies(matrix(n, k, dtype))
    bias = matrix(1, n, dtype)[0] if biased else None
    return (
        lambda call: ffnkit.linear(x, layers[call % len(layers)][0], bias),
        lambda call: F.linear(x, layers[call % len(layers)][0], bias),
        len(layers),
    )


def mlp(m: int, n: int, k: int, dtype: torch.dtype = BFLOAT16) -> Case:
    x, layers = matrix(m, k, dtype), copies(matrix(n, k, dtype), matrix(n, k, dtype), matrix(k, n, dtype))

    def ours(call: int) -> Tensor:
        gate, up, down = layers[call % len(layers)]
        return ffnkit.mlp(x, gate, up, down)

    def theirs(call: int) -> Tensor:
        gate, up, down = layers[call % len(layers)]
        return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T

    return ours, theirs, len(layers)


def gpu_cases() -> Iterator[tuple[str, Case]]:
    yield "mlp 2048 x 8192, float32, 128 tokens", mlp(128, 8192, 2048, FLOAT32)
    yield "linear 256 x 7168, float32, 64 tokens", linear(64, 256, 7168, FLOAT32)
    yield "linear 64 x 262144, 8 tokens", linear(8, 64, 262144)
    yield "linear 4096 x 4096 with a bias, 400 tokens", linear(400, 4096, 4096, biased=True)
    yield "mlp 2048 x 5460, 64 tokens", mlp(64, 5460, 2048)


def cpu_cases() -> Iterator[tuple[str, Case]]:
    yield "linear 1049 x 4, 1864 tokens", linear(1864, 1049, 4)


def main(device: str) -> None:
    with torch.device(device):
        cases = list(cpu_cases() if device == "cpu" else gpu_cases())
    for name, (our_call, their_call, calls) in cases:
        ours, theirs = (microseconds(call, calls, device, seconds=0.5) for call in (our_call, their_call))
        print(f"{name}: {ours:.1f} us, {theirs / ours:.2f} against PyTorch", flush=True)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cpu")
