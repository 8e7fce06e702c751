"""Draws shapes, types, layouts and options at random, times each beside eager PyTorch, and lists the worst."""

import argparse
import math
import random
import statistics
from collections.abc import Callable
from typing import Any

import ffnkit
import torch
import torch.nn.functional as F
from measure import microseconds
from torch import Tensor

Calls = tuple[Callable[[], Any], Callable[[], Any]]  # ffnkit's and PyTorch's
MOST_WORK = {"cpu": 2e8, "cuda": 2e11}  # multiply-adds in one product
MOST_ELEMENTS = {"cpu": 8e6, "cuda": 2e8}  # of one operand
LONG_MICROSECONDS = 200
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "relu": F.relu}


class Draw:
    """One case. Whatever it draws, it notes in `words`."""

    def __init__(self, seed: int, device: str) -> None:
        self.random, self.device = random.Random(seed), device
        self.words: list[str] = []
        self.dtype = getattr(torch, self.choose("", "bfloat16", "bfloat16", "float16", "float32"))
        self.layout = self.choose("", "dense", "dense", "dense", "transposed", "offset")

    def choose(self, name: str, *options: Any) -> Any:
        choice = self.random.choice(options)
        self.words.append(f"{name}={choice}" if name else choice)
        return choice

    def _size(self, most: int) -> int:
        size = round(math.exp(self.random.uniform(0, math.log(most))))
        multiple = self.random.choice((1, 8, 64, 64))
        return size if size < multiple else size // multiple * multiple

    def sizes(self, most_n: int = 32768, most_k: int = 32768) -> tuple[int, int, int]:
        while True:
            m, n, k = self._size(8192), self._size(most_n), self._size(most_k)
            if m * n * k <= MOST_WORK[self.device] and max(m * n, m * k, n * k) <= MOST_ELEMENTS[self.device]:
                self.words.append(f"m={m} n={n} k={k}")
                return m, n, k

    def x(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device).to(self.dtype)

    def weight(self, rows: int, columns: int) -> Tensor:
        offset = int(self.layout == "offset")
        elements = (self.x(offset + rows * columns) * columns**-0.5)[offset:]
        return elements.view(columns, rows).T if self.layout == "transposed" else elements.view(rows, columns)


def linear(draw: Draw) -> Calls:
    m, n, k = draw.sizes()
    x, weight, bias = draw.x(m, k), draw.weight(n, k), draw.x(n) if draw.choose("bias", False, True) else None
    return lambda: ffnkit.linear(x, weight, bias), lambda: F.linear(x, weight, bias)


def mlp(draw: Draw) -> Calls:
    m, n, k = draw.sizes()
    name = draw.choose("", *ACTIVATIONS)
    x, up, down, activate = draw.x(m, k), draw.weight(n, k), draw.weight(k, n), ACTIVATIONS[name]
    if not draw.choose("gate", True, True, False):
        return lambda: ffnkit.mlp(x, None, up, down, activation=name), lambda: activate(x @ up.T) @ down.T
    gate = draw.weight(n, k)
    return lambda: ffnkit.mlp(x, gate, up, down, activation=name), lambda: (activate(x @ gate.T) * (x @ up.T)) @ down.T


def gemm(draw: Draw) -> Calls:
    m, n, k = draw.sizes()
    a, b = draw.x(m, k), draw.weight(k, n)
    return lambda: ffnkit.gemm(a, b), lambda: a @ b


def act_and_mul(draw: Draw) -> Calls:
    m, n, _ = draw.sizes(most_k=1)
    x, name = draw.x(m, 2 * n), draw.choose("", *ACTIVATIONS)
    return lambda: ffnkit.act_and_mul(x, activation=name), lambda: ACTIVATIONS[name](x[:, :n]) * x[:, n:]


def route(draw: Draw) -> Calls:
    m, experts, top_k = draw.sizes(most_n=4096, most_k=64)
    logits, top_k = draw.x(m, experts), min(top_k, experts)
    return lambda: ffnkit.route(logits, top_k), lambda: logits.softmax(-1, dtype=torch.float32).topk(top_k)


OPERATIONS = (linear, linear, mlp, mlp, mlp, gemm, act_and_mul, route)


def time(call: Callable[[], Any], device: str, seconds: float) -> float:
    """On a GPU, a short call is repeated until the launch of its graph no longer counts."""
    rough = microseconds(lambda _: call(), 2, device, seconds=seconds)
    if device == "cpu" or rough > LONG_MICROSECONDS:
        return rough
    return microseconds(lambda _: call(), 32, device, seconds=max(seconds, 0.03))


def run(seed: int, device: str, seconds: float) -> tuple[float, str]:
    """PyTorch's time over ffnkit's, and a description."""
    draw = Draw(seed, device)
    operation = draw.random.choice(OPERATIONS)
    ours, theirs = (time(call, device, seconds) for call in operation(draw))
    torch.cuda.empty_cache()  # of the graphs' memory, which a later capture could not take back
    return theirs / ours, f"--seed {seed}: {operation.__name__} {' '.join(draw.words)}, {ours:.1f} us"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=MOST_WORK, default="cpu")
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="of the first case; the others follow it")
    parser.add_argument("--seconds", type=float, default=0.03, help="to time each call for")
    parser.add_argument("--worst", type=int, default=20, help="how many to list")
    options = parser.parse_args()

    run(options.seed, options.device, seconds=0.5)  # new threads may share a core until the system has spread them
    seeds = range(options.seed, options.seed + options.cases)
    results = sorted(run(seed, options.device, options.seconds) for seed in seeds)
    for ratio, description in results[: options.worst]:
        print(f"{ratio:.2f} {description}")
    ratios = [ratio for ratio, _ in results]
    above = sum(ratio > 0.9 for ratio in ratios) / len(ratios)
    print(f"Against PyTorch, the median is {statistics.median(ratios):.2f}, and {above:.1%} are above 0.9")


if __name__ == "__main__":
    main()
