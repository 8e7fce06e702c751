"""Known losses on a GPU that are larger than any case of draw.py, as eager PyTorch's time over ffnkit's."""

import ffnkit
import torch
import torch.nn.functional as F
from measure import COLD_BYTES, Call, microseconds
from torch import Tensor

Case = tuple[Call, Call, int]  # ffnkit's call, PyTorch's, and how many calls use every copy of the weights


def matrix(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(rows, columns).mul_(columns**-0.5).to(dtype)


def linear(m: int, n: int, k: int, dtype: torch.dtype = torch.bfloat16) -> Case:
    x, weight = matrix(m, k, dtype), matrix(n, k, dtype)
    copies = [weight.clone() for _ in range(int(COLD_BYTES / weight.nbytes) + 1)]
    return (
        lambda call: ffnkit.linear(x, copies[call % len(copies)]),
        lambda call: F.linear(x, copies[call % len(copies)]),
        len(copies),
    )


def main() -> None:
    with torch.device("cuda"):
        cases = {"linear 64 x 262144, 256 tokens": linear(256, 64, 262144)}
    for name, (our_call, their_call, calls) in cases.items():
        ours, theirs = (microseconds(call, calls, "cuda", seconds=0.5) for call in (our_call, their_call))
        print(f"{name}: {ours:.1f} us, {theirs / ours:.2f} against PyTorch", flush=True)


if __name__ == "__main__":
    main()
