"""These tests need an environment with vLLM, which pins its own torch: `make test-vllm` makes one."""

import os
import sys
from pathlib import Path

import pytest
import torch

_HERE = Path(__file__).parent
sys.path.append(str(_HERE.parent / "python"))

os.environ.update(FFNKIT_VLLM="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_ALLOW_INSECURE_SERIALIZATION="1")
if not torch.cuda.is_available():
    sys.path.append(str(_HERE / "stand_ins"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), sys.path[-1]]))
    os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_CPU_CI_ENV="1")
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")  # for the kernels that prepare a step


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
