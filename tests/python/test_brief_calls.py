"""Calls so small that the extension makes their outputs itself, keeps the GIL and lends them one workspace."""

from concurrent.futures import ThreadPoolExecutor

import ffnkit
import pytest
import torch
from helpers import integers


@pytest.mark.parametrize("tokens", [(), (1,), (2, 1, 3)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_output_is_like_any_new_tensor(dtype, tokens, mode):
    x, weight = torch.nn.Parameter(integers(*tokens, 4, dtype=dtype)), integers(5, 4, dtype=dtype)
    with mode():
        ours, theirs = ffnkit.linear(x, weight), torch.empty(*tokens, 5, dtype=dtype)
        assert torch.equal(ours, x @ weight.T)
        assert type(ours) is torch.Tensor
        assert (ours.dtype, ours.stride(), ours.is_inference()) == (dtype, theirs.stride(), theirs.is_inference())
        assert ours.resize_(1000).numel() == 1000


def test_a_call_may_outgrow_the_shared_workspace():
    x, up, down = integers(250, 1), integers(520, 1), integers(1, 520)
    assert torch.equal(ffnkit.mlp(x, None, up, down, activation="relu"), (x @ up.T).relu() @ down.T)


def test_threads_do_not_disturb_each_other():
    def repeat(operands):
        x, up, down = operands
        expected = (x @ up.T).relu() @ down.T
        return all(torch.equal(ffnkit.mlp(x, None, up, down, activation="relu"), expected) for _ in range(500))

    layers = [(integers(9, 20), integers(30, 20), integers(20, 30)) for _ in range(4)]
    with ThreadPoolExecutor(len(layers)) as pool:
        assert all(pool.map(repeat, layers))
