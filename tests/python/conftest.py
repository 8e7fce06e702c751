import ffnkit
import pytest
import torch

HAS_GPU = torch.cuda.is_available() and bool(ffnkit.info().gpus)
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
