"""Times ffnkit beside PyTorch's best over a range of token counts, and checks each result.

    python bench/sweep.py --device cuda --csv sweep.csv
    python bench/sweep.py --models llama-3.2-1b --tokens 1 8 256
    python bench/sweep.py gemm --device cuda --dtype float16 --tokens 2048 4096

PyTorch's best is one product over stacked gate and up weights, then the activation (compiled, on a GPU), then the down
product. On a CPU it is the faster of the given type and float32. gemm is square unless --side is given.
"""

import argparse
import csv
from collections.abc import Iterator
from functools import partial

import ffnkit
import torch
import torch.nn.functional as F
from measure import ACTIVATIONS, MODELS, Call, cold_layers, microseconds, torch_gate
from torch import Tensor

TOKENS = [1, 3, 8, 16, 17, 33, 64, 100, 129, 200, 256, 300, 512, 777, 1024, 1500, 2048, 4099, 8192]
Case = tuple[str, int, Call, list[Call], Tensor, int]  # shape, tokens, ours, PyTorch's, expected rows, calls in a graph


def dense_cases(options: argparse.Namespace, dtype: torch.dtype, name: str) -> Iterator[Case]:
    model, whole = MODELS[name], options.operation == "mlp"
    layers = cold_layers(model, dtype, options.device)
    wide = [
        (packed.float(), down.float())
        for packed, down in layers[: len(layers) // 2 + 1 if options.device == "cpu" else 1]
    ]
    operands = [(*packed.chunk(2), down)[: 3 if whole else 2] for packed, down in layers]

    def ours(x: Tensor, i: int) -> Tensor:
        operation = ffnkit.mlp if whole else ffnkit.gated_linear
        return operation(x, *operands[i % len(layers)], activation=model.activation, constant_weights=True)

    def theirs(x: Tensor, weights: list[tuple[Tensor, Tensor]], i: int) -> Tensor:
        packed, down = weights[i % len(weights)]
        hidden = gate(F.linear(x, packed))
        return F.linear(hidden, down) if whole else hidden

    for tokens in options.tokens:
        x = torch.randn(tokens, model.hidden, device=options.device, dtype=dtype)
        gate = torch_gate(model.activation, options.device)
        g, u = F.linear(x[-8:].float(), wide[0][0]).chunk(2, -1)
        hidden = ACTIVATIONS[model.activation](g) * u
        peers: list[Call] = [partial(theirs, x, layers)] + (
            [partial(theirs, x.float(), wide)] if options.device == "cpu" else []
        )
        calls = len(layers) * max(1, 24 // len(layers)) if tokens <= 128 else max(len(layers), 2)
        yield name, tokens, partial(ours, x), peers, F.linear(hidden, wide[0][1]) if whole else hidden, calls


def gemm_case(options: argparse.Namespace, dtype: torch.dtype, tokens: int) -> Case:
    side = options.side or tokens
    wide_a, wide_b = (
        torch.randn(tokens, side, device=options.device),
        torch.randn(side, side, device=options.device) / side**0.5,
    )
    a, b = wide_a.to(dtype), wide_b.to(dtype)
    peers: list[Call] = [lambda _: wide_a @ wide_b] if options.device == "cpu" else []
    if options.device != "cpu" or ffnkit.info().cpu.tier != "avx2":  # there a 16-bit product takes PyTorch minutes
        peers.append(lambda _: a @ b)
    return f"{side}x{side}", tokens, lambda _: ffnkit.gemm(a, b), peers, a[-8:].float() @ b.float(), 4


def cases(options: argparse.Namespace, dtype: torch.dtype) -> Iterator[Case]:
    if options.operation == "gemm":
        yield from (gemm_case(options, dtype, tokens) for tokens in options.tokens)
    else:
        for name in options.models:
            yield from dense_cases(options, dtype, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("operation", nargs="?", choices=["mlp", "gated_linear", "gemm"], default="mlp")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--side", type=int, help="N and K of gemm")
    parser.add_argument("--seconds", type=float, default=1, help="scales the time spent on each measurement")
    parser.add_argument("--csv", help="also write the results here")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)

    rows = []
    for shape, tokens, ours, peers, expected, calls in cases(options, dtype):
        error = (ours(0)[-8:] - expected).norm() / expected.norm()
        if not error < max(torch.finfo(dtype).eps, 1e-5):
            raise SystemExit(f"{shape}, {tokens} tokens: wrong result, relative error {error:.1e}")
        our_time, *times = (microseconds(call, calls, options.device, options.seconds) for call in (ours, *peers))
        rows.append((shape, tokens, round(our_time, 2), round(min(times), 2)))
        best = min(times)
        print(f"{shape:14} {tokens:5}  ffnkit {our_time:10.1f} us  torch {best:10.1f} us  {best / our_time:5.2f}")
    if options.csv:
        with open(options.csv, "w", newline="") as file:
            csv.writer(file).writerows([("shape", "tokens", "ffnkit_us", "torch_us"), *rows])


if __name__ == "__main__":
    main()
