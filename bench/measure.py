"""What the Python benchmarks share: the models' shapes, timing, and PyTorch's best form of each operation."""

import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

COLD_BYTES = 600e6  # weights rotate through this much, so that no cache holds them
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}
Call = Callable[[int], Tensor]  # takes the call's number, which selects a copy of the weights


@dataclass(frozen=True)
class Model:
    hidden: int
    intermediate: int
    activation: str


def _dense_models() -> dict[str, Model]:
    dense = Path(__file__).with_name("models.inc").read_text().split("// A dense operation")[0]
    rows = re.findall(r'MODEL\("(.+)", (\d+), (\d+), FFN_(\w+),', dense)
    return {name: Model(int(hidden), int(inner), activation.lower()) for name, hidden, inner, activation in rows}


MODELS = _dense_models()


def microseconds(call: Call, calls: int, device: str, seconds: float = 1) -> float:
    """The median time of a call: on a GPU from replays of a graph of `calls`, on a CPU from `seconds` of them."""
    call(0)
    samples: list[float] = []
    if device == "cpu":
        deadline = time.perf_counter() + seconds
        while len(samples) < 3 or time.perf_counter() < deadline:
            start = time.perf_counter()
            call(len(samples) + 1)
            samples.append((time.perf_counter() - start) * 1e6)
        return statistics.median(samples)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_side_stream()):  # torch.cuda.graph would also collect garbage, which takes far longer
        torch.cuda.synchronize()
        graph.capture_begin()
        for i in range(calls):
            call(i)
        graph.capture_end()
    time.sleep(0.2 * seconds)  # the previous candidate's power draw must not throttle this one
    while len(samples) < 9 and (len(samples) < 3 or sum(samples) * calls < 3e4 * seconds):
        begin, end = torch.cuda.Event(True), torch.cuda.Event(True)
        begin.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(begin.elapsed_time(end) * 1e3 / calls)
    return statistics.median(samples)


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def torch_gate(activation: str, device: str) -> Callable[[Tensor], Tensor]:
    """PyTorch's best activation and product: compiled for one shape on a GPU, eager on a CPU."""

    def gate(packed: Tensor) -> Tensor:
        first, second = packed.chunk(2, -1)
        return ACTIVATIONS[activation](first) * second

    torch.compiler.reset()
    return gate if device == "cpu" else torch.compile(gate, dynamic=False)


def cold_layers(model: Model, dtype: torch.dtype, device: str) -> list[tuple[Tensor, Tensor]]:
    """Copies of one layer: gate and up stacked, as PyTorch likes them best, and down."""
    h, n = model.hidden, model.intermediate
    packed, down = (torch.randn(rows, k, device=device).mul_(k**-0.5).to(dtype) for rows, k in [(2 * n, h), (h, n)])
    return [(packed.clone(), down.clone()) for _ in range(int(COLD_BYTES / (packed.nbytes + down.nbytes)) + 1)]
