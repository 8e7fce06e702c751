"""Splits a dense MLP by its intermediate width, and an expert layer by expert, across the ranks of torch.distributed.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py [--backend nccl]

Each rank computes a partial result from its own share of the weights, and an all-reduce adds them up. This has been run
on gloo only; with --backend nccl the same code puts each rank on a GPU of its own.
"""

import argparse
import os

import ffnkit
import torch
import torch.distributed as dist
from torch import Tensor


def own_share(size: int) -> slice:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    return slice(size * rank // ranks, size * (rank + 1) // ranks)


def split_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Takes this rank's rows of gate and up, and the same columns of down."""
    hidden = ffnkit.gated_linear(x, gate, up)
    partial = ffnkit.linear(hidden, down, out_dtype=torch.float32)  # rounded once, after the sum
    dist.all_reduce(partial)
    return partial.to(x.dtype)


def split_moe(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, first: int) -> Tensor:
    """Takes this rank's experts, which start at number `first`. All other ids fall out of range, and are skipped."""
    partial = ffnkit.moe(x, gate, up, down, ids - first, weights).float()
    dist.all_reduce(partial)
    return partial.to(x.dtype)


def report(name: str, split: Tensor, whole: Tensor) -> None:
    torch.testing.assert_close(split, whole, rtol=1e-5, atol=1e-5)
    if dist.get_rank() == 0:
        print(f"{name} on {dist.get_world_size()} ranks matches the single-process result")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    backend = parser.parse_args().backend
    device = torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group(backend)

    # Every rank makes the same layers, so that it can check the result. A real one would load only its share.
    torch.manual_seed(0)
    tokens, hidden, intermediate, experts = 9, 128, 200, 8
    x = torch.randn(tokens, hidden).to(device)
    gate, up = (torch.randn(2, experts, intermediate, hidden) / hidden**0.5).to(device)
    down = (torch.randn(experts, hidden, intermediate) / intermediate**0.5).to(device)
    weights, ids = ffnkit.route(torch.randn(tokens, experts).to(device), 2, renormalize=True)

    mine = own_share(intermediate)
    report("mlp", split_mlp(x, gate[0, mine], up[0, mine], down[0, :, mine]), ffnkit.mlp(x, gate[0], up[0], down[0]))
    mine = own_share(experts)
    report(
        "moe",
        split_moe(x, gate[mine], up[mine], down[mine], ids, weights, mine.start),
        ffnkit.moe(x, gate, up, down, ids, weights),
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
